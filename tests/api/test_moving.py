"""`lookup`, `sample`, `splat` and neighbourhood attention, on NumPy and PyTorch."""

import ctypes
import json
import math

import numpy as np
import pytest
import torch

import tvmpatch
import tvmpatch.torch
from tests import stress
from tests.support import cases_moving, emulator, oracle_moving
from tvmpatch import compiler, jit
from tvmpatch.backends import CPU
from tvmpatch.frontends import arrays
from tvmpatch.frontends.torch import ops
from tvmpatch.frontends.torch.tensors import TENSORS, Tensors
from tvmpatch.ops.moving.multilinear import FLOATS
from tvmpatch.workloads import entries

SHIFTS = [range(-1, 2), range(2, -1, -2)]
NA = {"kernel_size": (3, 2), "stride": (2, 1), "dilation": (1, 2), "is_causal": (False, True)}
# Each function with its arrays' shapes. The positions come last.
CALLS = {
    "lookup": (lambda m, a, b, c: m.lookup(a, b, c, SHIFTS, groups=2), [(2, 8, 3, 4), (2, 8, 4, 5), (2, 2, 3, 4)]),
    "sample": (lambda m, x, w, p: m.sample(x, p, w), [(2, 4, 4, 5), (2, 2, 3, 6), (2, 2, 3, 2, 6)]),
    "splat": (
        lambda m, v, w, p: m.splat(v, p, (4, 5), w, pad_mode="replicate", channels_last=True),
        [(2, 6, 8), (2, 2, 3, 6), (2, 2, 3, 2, 6)],
    ),
    "na2d": (lambda m, q, k, v: m.na2d(q, k, v, **NA), [(2, 4, 5, 2, 4)] * 3),
}


def inputs(name, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    *others, last = (torch.rand(shape, generator=generator, dtype=dtype) for shape in CALLS[name][1])
    return [x.requires_grad_() for x in (*others, 6 * last - 1)]


def with_gradients(function, tensors):
    result = function(*tensors)
    return [result, *torch.autograd.grad(result.square().sum(), tensors)]


def ours(name):
    return lambda *arrays: CALLS[name][0](tvmpatch, *arrays)


def expected(name):
    return with_gradients(lambda *arrays: CALLS[name][0](oracle_moving, *arrays), inputs(name))


@pytest.mark.parametrize("seed", range(1003, 1203, 5))
def test_random_schedules_between_guard_pages(seed):
    stress.check(seed)


@pytest.mark.parametrize("seed", range(2003, 2153, 5))
def test_random_cuda_schedules(seed, needs):
    needs("g++")
    stress.check(seed, cuda=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", cases_moving.KINDS)
def test_every_type(kind, dtype):
    function, given, options = cases_moving.draw_call(len(dtype), kind, dtype)
    result, wanted = getattr(tvmpatch, function)(**given, **options), cases_moving.expected(function, given, options)[1]
    tolerance = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-12}[dtype]
    assert result.dtype.name == dtype and result.flags.c_contiguous
    np.testing.assert_allclose(result.astype(float), wanted.detach(), tolerance, tolerance, strict=True)


@pytest.mark.parametrize("name", CALLS)
def test_derivatives(name):
    torch.testing.assert_close(with_gradients(ours(name), inputs(name)), expected(name))
    assert torch.autograd.gradcheck(ours(name), inputs(name), fast_mode=True, check_forward_ad=True)
    if name != "na2d":
        assert torch.autograd.gradgradcheck(ours(name), inputs(name), fast_mode=True)


@pytest.mark.parametrize("seed", range(6))
def test_attentions_gradients_are_one_kernel_unless_they_are_differentiated(seed):
    function, arrays, options = cases_moving.draw_call(seed, "attention", "float64")
    leaves, expected = cases_moving.expected(function, arrays, options)
    result, d_out, ran = getattr(tvmpatch, function)(**leaves, **options), torch.rand_like(expected), []
    jit.observers.append(ran.append)
    try:
        for wanted, twice in [(3, False), (3, False), (3, True), (2, False)]:
            inputs = [*leaves.values()][:wanted]
            own = torch.autograd.grad(result, inputs, d_out, retain_graph=True, create_graph=twice)
            torch.testing.assert_close(own, torch.autograd.grad(expected, inputs, d_out, retain_graph=True))
            assert all(each.is_contiguous() for each in own)
    finally:
        jit.observers.pop()
    assert [op.name for op in ran[:5]] == ["attention_gradients"] * 2 + ["attention"] * 3


def test_attention_has_no_second_derivative():
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.gradgradcheck(ours("na2d"), inputs("na2d"), fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_compiled_traced_and_mapped(name):
    compiled = torch.compile(ours(name), fullgraph=True, backend="aot_eager", dynamic=True)
    with pytest.warns(DeprecationWarning):
        traced = torch.jit.trace(ours(name), inputs(name), check_trace=False)
    for function in (compiled, traced):
        torch.testing.assert_close(with_gradients(function, inputs(name)), expected(name))
    first, *others = inputs(name)
    mapped = torch.vmap(lambda x: ours(name)(x, *others))(torch.stack([2 * first, first]))
    torch.testing.assert_close(mapped[1], expected(name)[0])


@pytest.mark.parametrize("kind", cases_moving.KINDS)
def test_opcheck(kind):
    case = cases_moving.draw(3, kind, "float32")
    op = case.op if kind != "attention" else case.op.become("attention", moving=None, result="mixed")
    op = op.replace(result="values") if op.result == "all" else op
    tensors = [torch.rand(buffer.shape, dtype=getattr(torch, buffer.dtype), requires_grad=True) for buffer in op.inputs]
    torch.library.opcheck(getattr(torch.ops.tvmpatch, op.name).default, (tensors, *ops.pack(op)))


def test_autocast_keeps_the_image_narrow_and_the_positions_wide():
    image, positions = torch.zeros(1, 1, 2052, dtype=torch.bfloat16), torch.tensor([[[[[2049.0]]]]])
    image[..., 2049] = 1
    layer, x = tvmpatch.torch.DeformConv2d(4, 6, 3, padding=1), torch.rand(1, 4, 5, 5)
    with torch.autocast("cpu"):
        read = tvmpatch.sample(image, positions)
        assert read.dtype == torch.bfloat16 and read.item() == 1
        assert tvmpatch.sample(image, positions.bfloat16()).item() == 0
        assert tvmpatch.na1d(*[x.bfloat16()] * 2, x, 3).dtype == torch.float32
        moved = layer(x, torch.zeros(1, 18, 5, 5, dtype=torch.bfloat16))
    moved.sum().backward()
    torch.testing.assert_close(moved, torch.conv2d(x, layer.weight, layer.bias, padding=1))
    assert [*layer.state_dict()] == ["weight", "bias"] and layer.weight.grad.dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (lambda m, q, k, v: m.na1d(q, k, v, [260], [2], [1], [True]), [(1, 262, 1, 4)] * 3),
        (lambda m, a, b, c: m.lookup(a, b, 9 * c, [range(-9, 9)] * 2), [(1, 4, 3, 5), (1, 4, 20, 9), (1, 2, 3, 5)]),
        (lambda m, q, k, v: m.na2d(q, k, v, [17, 19], [1, 1], [1, 1], [False] * 2), [(1, 17, 19, 1, 9)] * 3),
        (lambda m, a, b, c: m.lookup(a, b, 9 * c, [range(-3500, 3500)]), [(1, 2, 3), (1, 2, 20), (1, 1, 3)]),
        (lambda m, a, b, c: m.lookup(a, b, c, [range(2)], normalize=True), [(1, 5000, 3), (1, 5000, 4), (1, 1, 3)]),
        (lambda m, x, p: m.sample(x, 3 * p, reduce="sum"), [(1, 4, 3), (1, 1, 700, 1, 5)]),
    ],
)
def test_long_sums(call, shapes, tmp_path, monkeypatch, needs):
    needs("g++")
    tensors = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    wanted, runs, run = with_gradients(lambda *xs: call(oracle_moving, *xs), tensors), [], Tensors.run
    monkeypatch.setattr(Tensors, "run", lambda *arguments: runs.append(arguments[1:]) or run(*arguments))
    torch.testing.assert_close(with_gradients(lambda *xs: call(tvmpatch, *xs), tensors), wanted)
    for op, given, results in runs:
        emulated = emulator.run(emulator.build(op.exact, {}, tmp_path), op, op.exact, [*map(arrays.as_numpy, given)])
        for own, result in zip(emulated if len(results) > 1 else [emulated], results):
            torch.testing.assert_close(torch.tensor(own).ravel(), result.ravel())


def test_wild_positions():
    image = np.float32([[[1, 2, np.nan, 4]]])
    positions = np.float32([-np.inf, np.inf, -1e30, 2**31, np.nan, -0.5, 3.5, 0]).reshape(1, 1, 1, 1, -1)
    np.testing.assert_equal(tvmpatch.sample(image, positions).ravel(), [0, 0, 0, 0, np.nan, 0.5, 2, 1])
    np.testing.assert_equal(
        tvmpatch.sample(image, positions, pad_mode="replicate").ravel(), [1, 4, 1, 4, np.nan, 1, 4, 1]
    )


@pytest.mark.parametrize("pad_mode", ["zeros", "replicate", "reflect"])
def test_a_point_at_nan_adds_nothing_to_an_image(pad_mode):
    x, positions = torch.rand(1, 4, 12, 14, requires_grad=True), 10 * torch.rand(1, 1, 1, 2, 12, 14)
    lost, kept = positions.clone(), torch.ones(12, 14)
    lost[..., 1, 7, 9], kept[7, 9] = math.nan, 0
    found = with_gradients(lambda x, p: tvmpatch.splat(x, p, (12, 14), pad_mode=pad_mode), [x, lost.requires_grad_()])
    others = with_gradients(
        lambda x, p: tvmpatch.splat(x * kept, p, (12, 14), pad_mode=pad_mode), [x, positions.requires_grad_()]
    )
    torch.testing.assert_close(found, others)
    for read in (
        lambda p: tvmpatch.sample(x, p, pad_mode=pad_mode),
        lambda p: tvmpatch.lookup(x, x * x, p[:, 0, 0], SHIFTS, pad_mode=pad_mode),
    ):
        assert (read(lost).isnan() == (kept == 0)).all()
        gradients = (torch.autograd.grad(each.sum(), x) for each in (read(lost), read(positions) * kept))
        torch.testing.assert_close(*gradients)


def test_terms_that_meet_in_a_pixel_are_added_as_index_add_does():
    values, positions = torch.full((1, 1, 2160, 3840), 0.1), torch.zeros(1, 1, 1, 2, 2160, 3840)
    theirs = torch.zeros(1).index_add_(0, torch.zeros(values.numel(), dtype=torch.int64), values.flatten())
    assert abs(tvmpatch.splat(values, positions, (2, 2)).sum() - 829_440) <= abs(theirs - 829_440)
    assert tvmpatch.splat(values.double(), positions, (2, 2)).sum().item() == pytest.approx(829_440, 1e-7)


@pytest.mark.parametrize("heads", [1, 2])
def test_attentions_gradients_are_three_ordinary_tensors(heads):
    leaves = [torch.rand(2, 9, heads, 8, requires_grad=True) for _ in range(3)]
    tvmpatch.na1d(*leaves, 3).square().sum().backward()
    query, key, value = (x.grad for x in leaves)
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in (query, key, value))
    before = query.clone(), key.clone()
    value.resize_(4 * value.numel()).zero_()
    assert torch.equal(query, before[0])
    query.untyped_storage().resize_(0)
    assert torch.equal(key, before[1])


def test_nattens_none_is_its_default():
    x = torch.rand(1, 9, 2, 4)
    assert torch.equal(tvmpatch.na1d(x, x, x, 3, None, None, None), tvmpatch.na1d(x, x, x, 3))


def test_on_a_pixel_the_slope_is_towards_the_next():
    positions = torch.tensor([-1.0, 0, 1, 2]).view(1, 1, 1, 1, -1).requires_grad_()
    for pad_mode, slopes in {"zeros": [1, 2, 4, -7], "replicate": [0, 2, 4, 0]}.items():
        read = tvmpatch.sample(torch.tensor([[[1.0, 3, 7]]]), positions, pad_mode=pad_mode)
        assert torch.autograd.grad(read.sum(), positions)[0].ravel().tolist() == slopes


def test_an_unseen_nan_stays_out_of_attention():
    x = np.random.default_rng(0).random((1, 8, 1, 4), np.float32)
    spoilt = np.where(np.arange(8)[:, None, None] == 5, np.nan, x)
    result = tvmpatch.na1d(x, spoilt, spoilt, 3, stride=3, is_causal=True)
    assert np.isnan(result[0, :, 0, 0]).tolist() == [False] * 5 + [True] * 3


@pytest.mark.parametrize("name", CALLS)
def test_the_same_bits_at_any_thread_count(name):
    tensors = [x.detach().repeat(300, *[1] * (x.ndim - 1)).requires_grad_() for x in inputs(name, torch.float32)]
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            result = ours(name)(*tensors)
            found.append([result, *torch.autograd.grad(result, tensors, result)])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


def test_an_ordered_scatter_has_no_atomics_and_follows_pytorchs_setting(monkeypatch):
    op = entries.parse({"name": "splat", "op": "splat", "shape": [1, 8, 9, 9]}).op
    on_gpu = type("OnGpu", (), {"is_cpu": False, "device": torch.device("cuda", 0)})
    assert TENSORS.as_asked(op, on_gpu) == op
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    ordered = TENSORS.as_asked(op, on_gpu)
    for decisions in ({}, None):
        sources = (compiler.listing(each.exact, emulator.TARGET, decisions) for each in (op, ordered))
        assert ["atomicAdd" in source.partition("__global__")[2] for source in sources] == [True, False]


def test_channels_last_tensors_are_read_in_place_and_keep_their_format():
    a, b, centres = (x.detach() for x in inputs("lookup"))
    last = [
        *(x.contiguous(memory_format=torch.channels_last).requires_grad_() for x in (a, b)),
        centres.requires_grad_(),
    ]
    for _ in range(2):  # the second is a warm call
        found = with_gradients(ours("lookup"), last)
        torch.testing.assert_close(found, expected("lookup"))
        assert found[1].stride() == last[0].stride() and found[2].stride() == last[1].stride()


def test_changing_sizes_share_a_kernel_and_out_is_filled(fresh):
    for size in range(3, 10):
        image, positions = torch.rand(1, 4, size, 7), 8 * torch.rand(1, 1, 2, 2, size + 11)
        out = torch.empty(1, 4, 2, size + 11)
        assert tvmpatch.sample(image, positions, out=out) is out
        torch.testing.assert_close(out, oracle_moving.sample(image, positions))
    assert len(fresh) == 4


def test_no_points_and_no_batch():
    image = np.ones((2, 4, 5), np.float32)
    assert tvmpatch.sample(image, np.ones((2, 1, 3, 1, 0))).shape == (2, 4, 3, 0)
    assert tvmpatch.sample(image[:0], np.ones((0, 1, 3, 1, 6))).shape == (0, 4, 3, 6)
    np.testing.assert_array_equal(tvmpatch.splat(image[..., :0], np.ones((2, 1, 3, 1, 0)), 5), 0 * image)


X, P = np.ones((1, 4, 5, 6), np.float32), np.ones((1, 2, 3, 2, 7), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tvmpatch.sample(X, P.astype("float16")), "sample: positions must be float32 or float64"),
        (lambda: tvmpatch.sample(X.astype(int), P), "image must be float16, bfloat16"),
        (lambda: tvmpatch.sample(X, P[:, :, :, :1]), r"positions must have the shape \(1, 2, 3, 2, 7\)"),
        (lambda: tvmpatch.sample(X[:, :3], P), "2 groups must divide the 3 channels"),
        (lambda: tvmpatch.sample(X, X[..., :2]), r"be \(N, G, K, rank, \*out\), in pixels.*grid_sample"),
        (lambda: tvmpatch.sample(X[:, :, None], P[..., :3]), r"as \(N, G, K, rank, \*out\), in pixels"),
        (lambda: tvmpatch.CorrBlock(X, X, 2**31 - 1), "too small for 2147483647 levels"),
        (lambda: tvmpatch.CorrBlock(X, X.astype(float), 1), "fmap1 and fmap2 must have one type"),
        (lambda: tvmpatch.CorrBlock(X, torch.tensor(X), 1), "must be alike"),
        (lambda: tvmpatch.deform_conv2d(X, X, X.astype(float)), "input and weight must have one type"),
        (lambda: tvmpatch.sample(X, P, P), r"weights must have the shape \(1, 2, 3, 7\)"),
        (lambda: tvmpatch.sample(X, P, reduce="mean"), "reduce must be one of 'sum'"),
        (lambda: tvmpatch.sample(X[:, :, :0], P), "image must not be empty"),
        (lambda: tvmpatch.splat(X, P, (5, 6)), r"values must have the shape \(1, 4, 3, 7\)"),
        (lambda: tvmpatch.lookup(X, X[:, :2], X[:, :2], range(2)), r"b must have the shape \(1, 4, 5, 6\)"),
        (lambda: tvmpatch.lookup(X, X[..., 0], X[:, :2], range(2)), "b must have the shape"),
        (lambda: tvmpatch.lookup(X, X, X, range(2)), r"centres must have the shape \(1, 2, 5, 6\)"),
        (lambda: tvmpatch.lookup(X, X, X[:, :2], range(2), pad_mode="circular"), "pad_mode must be one of"),
        (lambda: tvmpatch.na1d(X, X, X, 3, dilation=2), "na1d: kernel_size times dilation must be at most the size"),
        (lambda: tvmpatch.na1d(X, X, X, 2, stride=3), "stride must be at most kernel_size"),
        (lambda: tvmpatch.na2d(X, X, X, 2), "with 2 spatial axes"),
        (lambda: tvmpatch.CorrBlock(X, X), "CorrBlock: fmap2.*too small for 4 levels"),
        (lambda: tvmpatch.CorrBlock1D(X, X, 2)(X), r"coords must have the shape \(1, 2, 5, 6\)"),
        (lambda: tvmpatch.deform_conv2d(X, X, X[:, :, :1, :2], mask=X), r"offset must have the shape \(1, 4, 5, 5\)"),
        (lambda: tvmpatch.multi_scale_deformable_attn(X, [[2, 3]], X, X), "must add up to the 4 pixels"),
    ],
)
def test_a_bad_argument(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_both_ways_of_the_flow_block_agree(dtype, monkeypatch):
    torch.manual_seed(0)
    a, b = (torch.rand(2, 8, *size, dtype=dtype, requires_grad=True) for size in ((5, 6), (9, 11)))
    coords = torch.rand(2, 2, 5, 6, dtype=dtype) * 40 - 15
    coords[0, 0, 1, 1] = math.nan
    coords[0, :, 0, :4] = torch.tensor([[3, 3, -math.inf, 1e20], [math.inf, -1e20, 3, 3]])
    with torch.no_grad():
        a[1, 0, 2, 2] = math.inf  # it must not reach its neighbours in the long image
    found = []
    for most in (2**28, 0):
        monkeypatch.setattr(CPU, "lookup_costs", (most, 1e9, 0))
        block = tvmpatch.CorrBlock(a, b, 3, 2)
        assert block._paired == bool(most)
        finite = with_gradients(
            lambda a, b, c: tvmpatch.CorrBlock(a[:1], b[:1], 3, 2)(c[:1]), [a, b, coords.requires_grad_()]
        )
        assert finite[1].isfinite().all() and finite[2].isfinite().all()
        found.append([finite, block(coords).flatten(2)[1, :, [13, 15]]])
    tolerance = {"rtol": 1e-5, "atol": 1e-4} if dtype == torch.float32 else {}
    torch.testing.assert_close(*found, equal_nan=True, **tolerance)


def test_both_ways_of_the_stereo_block_agree(monkeypatch):
    a, b = (torch.rand(2, 8, 3, width, dtype=torch.float64, requires_grad=True) for width in (20, 17))
    coords = torch.linspace(-12, 47.5, 120, dtype=torch.float64).view(2, 1, 3, 20)
    coords[0, 0, 0, :2] = torch.tensor([-math.inf, 1e20])
    found = []
    for most in (2**28, 0):
        monkeypatch.setattr(CPU, "lookup_costs", (most, 1e9, 0))
        found.append(
            with_gradients(lambda a, b, c: tvmpatch.CorrBlock1D(a, b, 3, 2)(c), [a, b, coords.requires_grad_()])
        )
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("setup", "call", "most"),
    [
        ("a, b = torch.rand(2, 1, 256, 180, 320); c = torch.rand(1, 2, 180, 320)", "tvmpatch.CorrBlock(a, b)(c)", 400),
        ("x = torch.rand(8, 128, 128, 4, 32)", "tvmpatch.na2d(x, x, x, 7)", 2 * 64),
    ],
)
def test_peak_memory(setup, call, most, python):
    script = f"""
        import re, torch, tvmpatch
        mib = lambda key: int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
        {setup}
        before = mib("VmRSS")
        {call}
        print(mib("VmHWM") - before)
    """
    assert most / 4 < float(python(script)) < most


def test_a_bundle_of_dynamic_sizes_with_gradients(tmp_path):
    common = {"shape": [None, 4, None, None], "dtype": "float64", "groups": 2, "taps": 3, "weighted": True}
    shapes = {"positions": ["dim0", 2, 3, 2, None], "weights": ["dim0", 2, 3, "positions_dim4"]}
    read = {
        "op": "sample",
        **common,
        "inputs": {key: {"shape": each, "dtype": "float64"} for key, each in shapes.items()},
    }
    attend = {"name": "attend", "op": "na2d", "shape": [None, None, None, 2, 4], "dtype": "float64", **NA}
    listed = [
        read | {"name": "read"},
        read | {"name": "slopes", "grad": 2},
        attend,
        attend | {"name": "keys", "grad": 2},
    ]
    kernels = tvmpatch.load(tvmpatch.export(listed, tmp_path / "moving", "cpu"))
    (image, weights, positions), (result, *_, slopes) = (x.detach() for x in inputs("sample")), expected("sample")
    torch.testing.assert_close(kernels["read"](image, positions, weights), result)
    torch.testing.assert_close(kernels["slopes"](2 * result.detach(), image, positions, weights), slopes)
    qkv, (result, _, slopes, _) = [x.detach() for x in inputs("na2d")], expected("na2d")
    torch.testing.assert_close(kernels["attend"](*qkv), result)
    torch.testing.assert_close(kernels["keys"](2 * result.detach(), *qkv), slopes)
    library = ctypes.CDLL(str(tmp_path / "moving/libtvmpatch_moving.so"))
    assert library.tvmpatch_moving_attend_shape(*map(ctypes.c_int64, (1, 2, 9)), (ctypes.c_int64 * 5)()) == 1


@pytest.mark.breadth
def test_a_recorded_program_is_tuned_and_timed(python, cli, fresh, tmp_path):
    script = """
        import torch, tvmpatch
        x, flow = torch.rand(1, 4, 6, 6, requires_grad=True), torch.rand(1, 2, 6, 6)
        tvmpatch.local_correlation_with_flow(x, x.detach(), flow, 1).sum().backward()
        tvmpatch.na1d(*[x.detach()] * 3, 3)
        tvmpatch.splat(x, flow[None, None], (3, 3), flow[:, :1, None])
    """
    python(script, TVMPATCH_RECORD="calls.json")
    assert len(json.loads((tmp_path / "calls.json").read_text())) == 4
    assert "not tried" not in cli("tune", tmp_path / "calls.json", "--trials", 3)
    assert "lookup" in cli("bench", tmp_path / "calls.json", "--rounds", 1)


def test_attentions_two_steps_are_the_fused_one():
    query, key, value = torch.rand(3, 2, 7, 9, 2, 4, dtype=torch.float64)
    heads_first = [x.movedim(3, 1) for x in (query, key, value)]
    scores = tvmpatch.na2d_qk(*heads_first[:2], (3, 4), (2, 1))
    mixed = tvmpatch.na2d_av(scores.softmax(-1), heads_first[2], (3, 4), (2, 1))
    torch.testing.assert_close(mixed.movedim(1, 3), tvmpatch.na2d(query, key, value, (3, 4), dilation=(2, 1), scale=1))


def test_the_position_bias_goes_by_the_step_to_the_key():
    zeros, bias = torch.zeros(1, 1, 4, 2), torch.tensor([[-2.0, -1, 0, 1, 2]], requires_grad=True)
    scores = tvmpatch.na1d_qk(zeros, zeros, 3, rpb=bias)
    assert scores[0, 0].tolist() == [[0, 1, 2], [-1, 0, 1], [-1, 0, 1], [-2, -1, 0]]
    assert torch.autograd.grad(scores.sum(), bias)[0].tolist() == [[1, 3, 4, 3, 1]]
    with pytest.raises(ValueError, match=r"na1d_qk: rpb must have the shape \(1, 5\)"):
        tvmpatch.na1d_qk(zeros, zeros, 3, rpb=bias[:, :3])
