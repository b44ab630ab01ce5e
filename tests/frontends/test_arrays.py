"""Arrays as users have them, and arguments that are wrong."""

import mmap
import weakref

import numpy as np
import pytest
import torch

import tvmpatch
from tvmpatch.frontends import recycling
from tvmpatch.frontends.torch import private

X = np.random.default_rng(0).integers(-9, 9, (2, 4, 9, 20)).astype(np.float32)


def at_address(x, offset):
    memory = np.zeros(x.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    view = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


def mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", "r")


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


FORMS = {
    "slice": lambda x, _: np.repeat(x, 2, 1)[:, ::2],
    "negative strides": lambda x, _: x[..., ::-1].copy()[..., ::-1],
    "Fortran": lambda x, _: np.asfortranarray(x),
    "read-only": lambda x, _: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "memory-mapped": mapped,
    "big-endian": lambda x, _: x.astype(">f4"),
    "off a cache line": lambda x, _: at_address(x, 4),
    "odd address": lambda x, _: at_address(x, 1),
    "DLPack": lambda x, _: OnlyDLPack(x),
    "nothing masked": lambda x, _: np.ma.array(x),
}
CALLS = {
    "unfold": lambda x, **out: tvmpatch.unfold(x, 3, padding=1, **out),
    "combine": lambda x, **out: tvmpatch.combine(x, 28, **out),
    "correlation": lambda x, **out: tvmpatch.correlation(x, x, **out),
    "ragged": lambda x, **out: tvmpatch.im2sequence(x, 2, real_sizes=[[5, 6], [9, 20]], **out)[0],
    "im2sequence": lambda x, **out: tvmpatch.im2sequence(x, 2, **out)[0],
    "map_tiles": lambda x, **out: tvmpatch.map_tiles(lambda tiles: tiles, x, 8, 6, **out),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("call", CALLS)
def test_every_form_gives_the_same(call, form, tmp_path):
    np.testing.assert_array_equal(CALLS[call](FORMS[form](X, tmp_path)), CALLS[call](X), strict=True)


def test_broadcast():
    x = np.broadcast_to(X[:1, :1], X.shape)
    np.testing.assert_array_equal(CALLS["unfold"](x), CALLS["unfold"](x.copy()))


def test_a_dense_input_is_not_copied_and_the_result_is_new():
    import tracemalloc

    x = at_address(np.ones((1, 1, 1000, 1000), np.float32), 4)
    assert not np.shares_memory(tvmpatch.extract(x, 1), x)
    tvmpatch.extract(x, 1, 500)
    tracemalloc.start()
    tvmpatch.extract(x, 1, 500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


def test_memory_is_recycled_only_when_no_view_is_left(monkeypatch):
    x = np.ones((1, 1, 600, 600), np.float32)
    monkeypatch.setattr(recycling, "_blocks", {})
    address = (first := tvmpatch.extract(x, 1)).ctypes.data
    views = [first[0, 0, 0, 0, 5], memoryview(first.ravel()), torch.from_numpy(first)]
    del first
    while views:
        assert tvmpatch.extract(x * 2, 1).ctypes.data != address and np.all(np.asarray(views.pop()) == 1)
    assert address in [result.ctypes.data for result in [tvmpatch.extract(x, 1) for _ in range(2)]]
    monkeypatch.setattr(recycling, "LIMIT", 3 * x.nbytes)
    assert len([tvmpatch.extract(x, 1) for _ in range(9)]) == 9
    assert len(recycling._blocks) == 3


HOLDS = {
    "a view": (lambda y: y[0, 0], lambda held: held),
    "an array": (torch.Tensor.numpy, torch.from_numpy),
    "a capsule": (torch.to_dlpack, torch.from_dlpack),
    "its storage": (torch.Tensor.untyped_storage, lambda held: torch.empty(0).set_(held)),
    "a lazy copy": (torch._lazy_clone, lambda held: held),
    "a graph": (lambda y: torch.ones((), requires_grad=True) * y, lambda held: held.grad_fn._saved_other),
    "shared memory": (
        lambda y: mmap.mmap(*y.untyped_storage()._share_fd_cpu_()),
        lambda held: torch.frombuffer(held, dtype=torch.float32),
    ),
}


@pytest.mark.parametrize("what", HOLDS)
def test_a_tensors_memory_is_not_recycled_under(what, monkeypatch):
    monkeypatch.setattr(recycling, "_blocks", {})
    x, (hold, read) = torch.ones(1, 1, 1024, 1024), HOLDS[what]
    held = hold(tvmpatch.extract(x, 1))
    others = [tvmpatch.extract(x + i, 1) for i in (1, 2)]
    assert (read(held) == 1).all() and [each.mean() for each in others] == [2, 3]


@pytest.mark.parametrize(
    "use", [torch.Tensor.numpy, torch.Tensor.share_memory_, lambda y: y.untyped_storage().resize_(0), torch.Tensor.sum]
)
def test_a_recycled_tensor_is_an_ordinary_one(use, monkeypatch):
    monkeypatch.setattr(recycling, "_blocks", {})
    x = torch.ones(1, 1, 1024, 1024)
    for _ in range(2):
        use(tvmpatch.extract(x, 1))
        storage = (y := tvmpatch.extract(x * 2, 1)).untyped_storage()
        assert storage.resizable() and not storage.is_shared() and storage.nbytes() == y.nbytes and (y == 2).all()
        del y, storage
    assert len(recycling._blocks) == private.counts_storage_users


def test_a_storage_that_has_grown_is_let_go_while_another_is_reused(monkeypatch):
    monkeypatch.setattr(recycling, "_blocks", {})
    x = torch.ones(1, 1, 1024, 1024)
    grown = tvmpatch.extract(x, 1)
    tvmpatch.extract(x, 1)
    storage = weakref.ref(grown.resize_(4 * x.numel()).untyped_storage())
    del grown
    tvmpatch.extract(x, 1)
    assert storage() is None


@pytest.mark.parametrize("call", CALLS)
def test_out(call):
    expected = CALLS[call](X)
    out = at_address(np.full_like(expected, np.nan), 4)
    assert CALLS[call](X, out=out) is out
    np.testing.assert_array_equal(out, expected)

    sevens = np.full_like(expected, 7)
    shared = np.full(X.size + sevens.size - 1, 7, np.float32)
    refused = {
        "shape": (X, sevens.ravel()),
        "type": (X, sevens.astype(np.float64)),
        "writable": (X, FORMS["read-only"](sevens, None)),
        "contiguous": (X, FORMS["slice"](sevens, None)),
        "byte order": (X, sevens.astype(">f4")),
        "overlap": (shared[: X.size].reshape(X.shape), shared[X.size - 1 :].reshape(sevens.shape)),
    }
    if call == "map_tiles":  # it writes by slices
        del refused["contiguous"], refused["byte order"]
    for why, (x, out) in refused.items():
        with pytest.raises((ValueError, TypeError), match=f"out must.*{why}"):
            CALLS[call](x, out=out)
        assert np.all(out == 7)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("call", CALLS)
def test_out_in_the_file_that_holds_the_input(call, wrap, tmp_path):
    expected = CALLS[call](X)
    (tmp_path / "data").write_bytes(before := X.tobytes() + bytes(expected.nbytes))
    (tmp_path / "link").hardlink_to(tmp_path / "data")
    x = wrap(np.memmap(tmp_path / "data", X.dtype, "c", shape=X.shape))
    over, after = (
        wrap(np.memmap(tmp_path / "link", X.dtype, "r+", at, expected.shape)) for at in (X.nbytes - 4, X.nbytes)
    )
    with pytest.raises(ValueError, match=r"out must not overlap.*mapped file"):
        CALLS[call](x, out=over)
    assert (tmp_path / "data").read_bytes() == before
    np.testing.assert_array_equal(CALLS[call](x, out=after), expected)


def test_parameters_of_any_integer_type():
    expected = tvmpatch.unfold(X, (2, 3), padding=((1, 1), (1, 1)))
    for kernel in ([2, 3], np.array([2, 3]), (np.int8(2), np.uint64(3))):
        np.testing.assert_array_equal(tvmpatch.unfold(input=X, kernel_size=kernel, padding=np.int32(1)), expected)
    np.testing.assert_array_equal(tvmpatch.unfold(X[0], (2, 3), padding=1), expected[0])


SHIFTS = [range(2)] * 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: tvmpatch.unfold(X, 2) is tvmpatch.unfold(X, 2.0),
            TypeError,
            "unfold: kernel_size must be an integer, got 2.0",
        ),
        (lambda: tvmpatch.unfold(X, True), TypeError, "unfold: kernel_size"),
        (lambda: tvmpatch.unfold(X), TypeError, "unfold: .*kernel_size"),
        (lambda: tvmpatch.unfold(X, 2, strides=1), TypeError, "unfold: .*strides"),
        (lambda: tvmpatch.unfold(X, 2, kernel_size=2), TypeError, "unfold: the arguments"),
        (lambda: tvmpatch.unfold(X.tolist(), 2), TypeError, "unfold: input must be a NumPy array.*list"),
        (lambda: tvmpatch.unfold(X.astype(str), 2), TypeError, "unfold: input must have one of the types"),
        (lambda: tvmpatch.unfold(np.ma.masked_less(X, 0), 2), TypeError, "masked"),
        (lambda: tvmpatch.extract(X, (2, 2, 2)), ValueError, "extract: kernel_size must be one value, or"),
        (lambda: tvmpatch.extract(X, 10), ValueError, "extract: no window fits on spatial axis 0"),
        (lambda: tvmpatch.extract(X[0, 0], 2), ValueError, "1 to 3 spatial axes"),
        (lambda: tvmpatch.extract(X[:, :, :0], 1, padding=1), ValueError, "must not be empty"),
        (lambda: tvmpatch.extract(X, 2, padding=-1), ValueError, "padding must be from 0"),
        (lambda: tvmpatch.extract(X, 2, padding="full"), ValueError, "padding must be one of"),
        (lambda: tvmpatch.extract(X, 2, order="nckk"), ValueError, "order must be a permutation"),
        (lambda: tvmpatch.extract(X, 2, pad_mode="edge"), ValueError, "pad_mode must be one of"),
        (lambda: tvmpatch.extract(X, 2, pad_mode="reflect", pad_value=1), ValueError, "pad_value needs"),
        (
            lambda: tvmpatch.extract(X.astype("u1"), 2, pad_value=-1),
            ValueError,
            "pad_value must be a whole number from 0",
        ),
        (lambda: tvmpatch.combine(X, 27), ValueError, "combine: patches must have the shape"),
        (lambda: tvmpatch.combine(X, 28.0), TypeError, "combine: size must"),
        (lambda: tvmpatch.combine(X, torch.tensor(28.5)), TypeError, "combine: size must"),
        (lambda: tvmpatch.combine(X, 2**64 + 28), ValueError, "combine: size must be at most"),
        (lambda: tvmpatch.extract(X, 2, pad_value=10**400), ValueError, "pad_value must fit"),
        (lambda: tvmpatch.correlation(X, X, padding=1, pad_size=1), TypeError, "pad_size and padding are one"),
        (lambda: tvmpatch.combine(X, 28, weights=[1, 2]), ValueError, "weights must have the shape"),
        (lambda: tvmpatch.combine(X, 28, reduce="max"), ValueError, "reduce must be one of"),
        (lambda: tvmpatch.cost_volume(X, X.astype("f8"), SHIFTS), TypeError, "a and b must have one type"),
        (lambda: tvmpatch.cost_volume(X, X[:1], SHIFTS), ValueError, "a and b must have one shape"),
        (lambda: tvmpatch.cost_volume(X, X, [range(0)] * 2), ValueError, "must not be empty"),
        (lambda: tvmpatch.cost_volume(X, X, [1, 2]), TypeError, "one range per spatial axis"),
        (lambda: tvmpatch.cost_volume(X, X, SHIFTS, groups=3), ValueError, "groups must divide"),
        (lambda: tvmpatch.aggregate(X, X, SHIFTS), ValueError, "aggregate: weights must have 6 axes"),
        (lambda: tvmpatch.correlation_grad(X, X, X), ValueError, "correlation_grad: d_out must have the shape"),
        (lambda: tvmpatch.extract_image_patches(X, [2, 2, 2, 1]), ValueError, "ksizes must be 1 on the batch"),
        (lambda: tvmpatch.im2sequence(X, 2, real_sizes=[[5, 5]]), ValueError, "im2sequence: real_sizes must hold"),
        (lambda: tvmpatch.im2sequence(X, 2, real_sizes=[[10, 5]] * 2), ValueError, "must fit"),
        (lambda: tvmpatch.map_tiles(abs, X, 4, 5), ValueError, "map_tiles: stride must not exceed"),
        (
            lambda: tvmpatch.map_tiles(lambda t: t[..., 1:], X, 4, 4),
            ValueError,
            "function's result must have the shape",
        ),
    ],
)
def test_a_bad_argument_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
