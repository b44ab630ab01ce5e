"""`map_tiles`, against a loop over tiles."""

import collections
import math
import mmap
import random
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
import zarr

import tvmpatch
from tests.support import draws_tiles, oracle
from tests.support.oracle_tiles import OnDisk, Packed, hanning, picks, reference

rng = np.random.default_rng(0)


def same(tiles):
    return tiles


def by_tile(tiles):
    """Differs from tile to tile, and changes the channels."""
    return (tiles - tiles.mean(tuple(range(1, tiles.ndim)), keepdims=True))[:, [0, -1]] * 3


def drawn(seed):
    draw = random.Random(seed)
    rank = draw.choice((1, 2, 2, 3))
    inner, halo = [draw.choice((4, 6)) for _ in range(rank - 1)] + [draw.choice((6, 20))], draw.choice((0, 0, 2))
    size = [draw.choice((n - 1, n, 2 * n + 1, 3 * n + 2)) for n in inner]
    options = {"halo": halo, "pad_mode": draw.choice(("zeros", *oracle.NUMPY_MODES))}
    options["pad_value"] = 0.5 * (options["pad_mode"] == "zeros")
    options["weights"] = draw.choice(("gaussian", "hann", "constant", rng.random(inner), hanning(inner)))
    if draw.random() < 0.3:
        options["mask"] = np.arange(math.prod(size)).reshape(size) % draw.choice((37, 301)) == 0
    return draw, size, [n + 2 * halo for n in inner], [draw.choice((n // 2, n - 1, n)) for n in inner], options


@pytest.mark.parametrize("seed", range(48))
def test_it_is_the_weighted_mean_of_the_tiles(seed, monkeypatch):
    monkeypatch.setattr("tvmpatch.tiling.canvas.PIECE", 50)
    draw, size, kernel, stride, options = drawn(seed)
    x, last, batch = rng.random((2, 3, *size)), draw.random() < 0.4, draw.choice((1, 3, 50))
    expected, axes = reference(by_tile, x, kernel, stride, **options), (1, -1) if last else (1, 1)
    x, expected = np.moveaxis(x, *axes), np.moveaxis(expected, *axes)

    def function(tiles):
        assert len(tiles) <= batch
        return np.moveaxis(by_tile(np.moveaxis(np.asarray(tiles), *axes[::-1])), *axes)

    options |= {"batch": batch, "channels_last": last}
    for image in (x, torch.tensor(x.copy())):
        result = tvmpatch.map_tiles(function, image, kernel, stride, **options)
        assert type(result) is type(image)
        np.testing.assert_allclose(result, expected, atol=1e-12)
    out = OnDisk(np.full(expected.shape, np.nan))
    assert tvmpatch.map_tiles(function, OnDisk(x), kernel, stride, out=out, **options) is out
    np.testing.assert_allclose(out[...], expected, atol=1e-12)
    assert np.all(out.writes == 1)


@pytest.mark.parametrize("seed", range(100, 112))
def test_labels_come_from_the_tile_that_weighs_most(seed):
    draw, size, kernel, stride, options = drawn(seed)
    x, dtype = rng.random((2, 1, *size)), draw.choice(("int64", "uint8", "bool"))

    def labels(tiles):
        number = (tiles.reshape(len(tiles), -1)[:, ::3].max(1) * 1e6).astype(int).reshape(-1, *[1] * (tiles.ndim - 1))
        chosen = np.broadcast_to(2**63 - 1 - number, tiles.shape)
        return chosen % 2 == 1 if dtype == "bool" else chosen.astype(dtype)

    for out in (None, np.empty(x.shape, dtype)):
        result = tvmpatch.map_tiles(labels, x, kernel, stride, out=out, **options)
        assert result.dtype == dtype and picks(result, labels, x, kernel, stride, **options).all()


@pytest.mark.parametrize("seed", range(40))
def test_whole_calls_into_poisoned_results(seed, tmp_path):
    draws_tiles.check(seed, tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_image_that_ends_before_the_bands_last_step(dtype):
    x = np.ones((1, 1, 80, 400), dtype)
    for out in (None, np.zeros_like(x)):
        with draws_tiles.poisoned_memory():
            np.testing.assert_allclose(tvmpatch.map_tiles(same, x, 128, 88, halo=16, out=out), x, 1e-6)


def test_a_file_of_scaled_integers_gives_what_its_slices_do():
    x = np.arange(100).reshape(10, 10) / 100
    np.testing.assert_allclose(tvmpatch.map_tiles(same, Packed(x), (4, 4), 3), x, strict=True)
    with pytest.raises(TypeError, match="out must have the type float64, got int16"):
        tvmpatch.map_tiles(same, x, (4, 4), 3, out=Packed(x))

    class Fickle(OnDisk):
        def __getitem__(self, index):
            return self._x[index] if self._x[index].any() else self._x[index].astype(int)

    with pytest.raises(TypeError, match="slices of x must keep one type"):
        tvmpatch.map_tiles(same, Fickle(x), (4, 4), 3)


@pytest.mark.parametrize("kind", ["zarr", "HDF5", "on disk"])
def test_a_file_that_is_rewritten_under_a_mask_keeps_the_rest(kind, tmp_path):
    x, mask = rng.random((64, 64)), np.zeros((64, 64), bool)
    mask[:16, :16] = True
    image = draws_tiles.held(kind, x, tmp_path / "x")
    for times, out in ((2, image), (4, draws_tiles.handle(image))):
        tvmpatch.map_tiles(lambda t: 2 * t, image, (16, 16), 16, mask=mask, out=out)
        np.testing.assert_allclose(image[...], np.where(mask, times * x, x))
    other = draws_tiles.held(kind, x + 1, tmp_path / "other")
    assert not tvmpatch.map_tiles(same, image, (16, 16), 16, mask=mask, out=other)[...][~mask].any()


@pytest.mark.parametrize("kind", ["zarr", "HDF5"])
def test_one_file_cannot_take_two_results(kind, tmp_path):
    x = rng.random((8, 8))
    first, second = (draws_tiles.held(kind, 0 * x, tmp_path / name) for name in "ab")
    for twin in (first, draws_tiles.handle(first)):
        with pytest.raises(ValueError, match=r"out\[1\] and out\[0\] are one array"):
            tvmpatch.map_tiles(lambda t: (t, -t), x, (4, 4), 4, out=(first, twin))
    assert not first[...].any()
    tvmpatch.map_tiles(lambda t: (t, -t), x, (4, 4), 4, out=(first, second))
    np.testing.assert_allclose([first[...], second[...]], [x, -x])


def test_a_size_that_fits_two_readings_is_decided_by_the_caller():
    x = torch.rand(1, 1, 96, 128)
    pooled, halved = torch.nn.AvgPool2d(2), torch.nn.functional.avg_pool2d(x, 2)
    with pytest.raises(ValueError, match="whole tile at scale=1/2 or the tile without its halo at scale=1: say which"):
        tvmpatch.map_tiles(pooled, x, 64, 32, halo=16)
    for decided in ({"scale": 0.5}, {"scale": (0.5, 1 / 2)}, {"out": torch.empty_like(halved)}):
        torch.testing.assert_close(tvmpatch.map_tiles(pooled, x, 64, 32, halo=16, **decided), halved)

    def several(tiles):
        return {"half": pooled(tiles), "pair": (tiles, tiles[..., 16:48, 16:48])}

    results = tvmpatch.map_tiles(several, x, 64, 32, halo=16, scale={"half": 0.5, "pair": 1})
    torch.testing.assert_close(results, {"half": halved, "pair": (x, x)})


def test_an_axis_that_one_tile_spans_may_come_back_at_any_size():
    def decode(tiles):
        return tiles[:, :, [0, *np.arange(1, 4).repeat(4)]].repeat(2, -1).repeat(2, -2)

    x = rng.random((1, 2, 4, 20, 22))
    for options in ({}, {"halo": (0, 2, 2), "scale": 2}, {"weights": rng.random((4, 8, 8)), "out": 0 * decode(x)}):
        np.testing.assert_allclose(tvmpatch.map_tiles(decode, x, (4, 8, 8), 4, **options), decode(x))
    with pytest.raises(ValueError, match="where a tile is not the whole image"):
        tvmpatch.map_tiles(decode, x[:, :, :3], (4, 8, 8), 4)


def traced_too(x, function, *arguments, **options):
    """The results of the kernels, and of the way that PyTorch's transforms take."""
    yield tvmpatch.map_tiles(function, x, *arguments, **options)
    yield torch.vmap(lambda x: tvmpatch.map_tiles(function, x, *arguments, **options))(x[None])[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("weights", ["gaussian", rng.random((8, 8))])
def test_a_mean_of_the_largest_numbers_is_finite(dtype, weights):
    x = torch.full((1, 2, 30, 41), torch.finfo(dtype).min, dtype=dtype)
    x[:, 1] *= -1
    x[0, 0, 5, 5], x[0, 1, 9, 9] = -math.inf, math.nan
    for result in traced_too(x, same, 8, 3, weights=weights):
        torch.testing.assert_close(result, x, equal_nan=True)


def test_a_term_of_weight_zero_is_left_out_unless_all_are():
    def spoilt(tiles):
        return torch.nn.functional.pad(tiles[..., 1:-1, 1:-1], [1] * 4, value=math.nan)

    x = torch.rand(1, 1, 20, 20)
    for result in traced_too(x, spoilt, 8, 4, weights=hanning((8, 8))):
        torch.testing.assert_close(result, spoilt(x), equal_nan=True)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_does_not_freeze_a_mask():
    x = torch.rand(1, 1, 8, 8)
    with pytest.raises(TypeError, match="mask would be frozen"):
        torch.jit.trace(lambda x: tvmpatch.map_tiles(same, x, 4, 4, mask=x[0, 0] > 0.99), x)


def test_labels_are_blended_only_on_request():
    def alternating(tiles):
        return np.where(tiles[..., :1, :1] % 2 == 0, 1, 7) + 0 * tiles

    x = np.arange(400).reshape(1, 1, 20, 20)
    assert np.unique(tvmpatch.map_tiles(alternating, x, 8, 3)).tolist() == [1, 7]
    expected = reference(alternating, x, 8, 3)
    assert abs(tvmpatch.map_tiles(alternating, x, 8, 3, reduce="mean") - expected).max() <= 0.5 + 1e-9
    assert np.unique(tvmpatch.map_tiles(alternating, x / 1, 8, 3, reduce="pick")).tolist() == [1, 7]
    with pytest.raises(ValueError, match="cannot blend integers beyond"):
        tvmpatch.map_tiles(same, x + 2**60, 8, 3, reduce="mean")


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "bool", "complex64"])
def test_other_types_come_back(dtype):
    x = (rng.integers(0, 256, (2, 1, 30, 21)) * rng.integers(0, 2, (30, 21))).astype(dtype)
    result = tvmpatch.map_tiles(same, x, 8, 3, reduce="mean")
    np.testing.assert_allclose(result, x, 1e-6 * (dtype == "complex64"), strict=True)


@pytest.mark.parametrize("line", [np.hanning(8), np.exp(-((np.arange(8) - 3.5) ** 2) * 4), np.zeros(8)])
def test_weights_that_vanish_leave_no_holes(line):
    x = rng.random((1, 1, 20, 20), np.float32)
    np.testing.assert_allclose(tvmpatch.map_tiles(same, x, 8, 4, weights=np.outer(line, line)), x, 1e-6)


def test_the_last_tile_slides_inwards():
    result = tvmpatch.map_tiles(lambda t: t - t.mean((2, 3), keepdim=True), torch.ones(1, 1, 130, 130), 128, 96)
    assert not result.any()


@pytest.mark.parametrize("scale", [3, 0.5])
@pytest.mark.parametrize("halo", [0, 2])
def test_scaled_results(scale, halo):
    def resize(tiles):
        tiles = by_tile(tiles)
        return tiles.repeat(3, -1).repeat(3, -2) if scale > 1 else tiles[..., ::2, ::2]

    x = rng.random((1, 2, 26, 34))
    expected = reference(resize, x, 14, 6, halo, scale=scale)
    np.testing.assert_allclose(tvmpatch.map_tiles(resize, x, 14, 6, halo=halo), expected, atol=1e-12)


def test_each_axis_has_its_own_scale_and_a_small_image_fits_it():
    x = rng.random((1, 1, 20, 40))
    result = tvmpatch.map_tiles(lambda t: t[..., ::4, :].repeat(2, -1), x, 32, 16, weights=rng.random((32, 32)))
    np.testing.assert_allclose(result, x[..., ::4, :].repeat(2, -1))
    with pytest.raises(ValueError, match=r"axis 1 by 4.*the size 39 \(36 or 40 would do\), stride 6 \(4 or 8"):
        tvmpatch.map_tiles(lambda t: t[..., ::4], x[..., 1:], 16, 6)


def test_a_halo_makes_a_convolution_seamless():
    x, weight = torch.rand(1, 2, 37, 45), torch.rand(3, 2, 5, 5)
    expected = torch.conv2d(torch.nn.functional.pad(x, [2] * 4, "reflect"), weight)

    def spoilt(tiles):
        return torch.nn.functional.pad(torch.conv2d(tiles, weight), [2] * 4, value=math.nan)

    for function in (lambda tiles: torch.conv2d(tiles, weight), spoilt):
        torch.testing.assert_close(tvmpatch.map_tiles(function, x, 16, 12, halo=2, pad_mode="reflect"), expected)


def test_out_settles_whether_a_scaled_result_has_the_halo():
    x, out = rng.random((1, 1, 20, 20)), np.empty((1, 1, 80, 80))
    assert tvmpatch.map_tiles(lambda t: t[..., 4:12, 4:12], x, 16, 8, halo=4, scale=1).shape == x.shape
    tvmpatch.map_tiles(lambda t: t[..., 4:12, 4:12].repeat(4, -1).repeat(4, -2), x, 16, 8, halo=4, out=out)
    np.testing.assert_allclose(out, x.repeat(4, -1).repeat(4, -2))


def test_several_results():
    Pair = collections.namedtuple("Pair", "half labels")

    def function(tiles):
        return {"same": tiles, "more": [Pair(tiles[:, :1, ::2, ::2].astype("f2"), tiles.argmax(1))]}

    x = rng.random((2, 3, 20, 26))
    out = {"more": [Pair(np.empty((2, 1, 10, 13), "f2"), np.empty((2, 20, 26), int))], "same": np.empty_like(x)}
    assert tvmpatch.map_tiles(function, x, 8, 6, out=out) is out
    for result in (tvmpatch.map_tiles(function, x, 8, 6), out):
        np.testing.assert_allclose(result["same"], x)
        np.testing.assert_array_equal(result["more"][0].half, function(x)["more"][0].half, strict=True)
        np.testing.assert_array_equal(result["more"][0].labels, x.argmax(1), strict=True)


def test_a_mask_skips_tiles():
    x, mask, seen = np.ones((1, 1, 32, 32)), np.zeros((32, 32), bool), []
    assert not tvmpatch.map_tiles(lambda t: seen.append(len(t)) or t, x, 8, 8, mask=mask).any() and sum(seen) == 0
    mask[9, 20] = True
    result = tvmpatch.map_tiles(lambda t: seen.append(len(t)) or t, x, 8, 8, mask=torch.from_numpy(mask))
    assert sum(seen) == 1 and result.sum() == result[..., 8:16, 16:24].sum() == 64


@pytest.mark.parametrize(
    ("shape", "last", "tile"),
    [
        ((3, 20, 30), False, (3, 8, 9)),
        ((20, 30, 3), True, (8, 9, 3)),
        ((20, 30), False, (1, 8, 9)),
        ((20, 30), True, (8, 9, 1)),
    ],
)
def test_no_batch_axis(shape, last, tile):
    def function(tiles):
        assert tiles.shape[1:] == tile
        return tiles

    x, out = rng.random(shape), np.empty(shape)
    np.testing.assert_allclose(tvmpatch.map_tiles(function, x, (8, 9), 6, channels_last=last), x, strict=True)
    np.testing.assert_allclose(tvmpatch.map_tiles(function, OnDisk(x), (8, 9), 6, channels_last=last, out=out), x)
    with pytest.raises(ValueError, match="give kernel_size a size for each"):
        tvmpatch.map_tiles(function, x, 8, 6, channels_last=last)


def test_mixed_libraries(capsys):
    x, network = rng.random((2, 20, 30), np.float32), torch.nn.Conv2d(2, 3, 1)
    expected = network(torch.from_numpy(x)).detach().numpy()
    for function, options in ((network, {"device": "cpu"}), (lambda t: network(torch.from_numpy(t)), {})):
        result = tvmpatch.map_tiles(function, OnDisk(x), (8, 8), 6, progress=True, **options)
        np.testing.assert_allclose(result, expected, atol=1e-6, strict=True)
    assert "100%" in capsys.readouterr().err
    assert tvmpatch.map_tiles(torch.Tensor.bfloat16, x, (8, 8), 6, device="cpu").dtype.name == "bfloat16"
    devices = tvmpatch.map_tiles(lambda t: np.full(t.shape, t.is_meta), x, (8, 8), 6, device="meta")
    assert devices.all()


def test_a_tensor_that_carries_notes():
    class Noted(torch.Tensor):
        pass

    x = torch.rand(1, 1, 9, 9)
    torch.testing.assert_close(tvmpatch.map_tiles(same, x.as_subclass(Noted), 4, 2), x)


@pytest.mark.parametrize("kind", ["zarr", "HDF5"])
@pytest.mark.parametrize("pad_mode", ["reflect", "circular"])
def test_a_file_may_be_rewritten_in_place(kind, pad_mode, tmp_path):
    def blur(tiles):
        return np.roll(tiles, 3, -2) + np.roll(tiles, -3, -2)

    x = rng.random((50, 40))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = x
        zarr.save_array(tmp_path / "x.zarr", x)
        image, out = (file["x"] if kind == "HDF5" else zarr.open_array(tmp_path / "x.zarr", mode="r+") for _ in "xy")
        tvmpatch.map_tiles(blur, image, (16, 16), 5, halo=3, pad_mode=pad_mode, out=out)
        np.testing.assert_allclose(out[...], reference(blur, x[None, None], 16, 5, 3, pad_mode=pad_mode)[0, 0])


@pytest.mark.parametrize("masked", [False, True])
def test_an_image_on_disk_needs_only_a_band_of_memory(masked, tmp_path):
    x, out = (np.memmap(tmp_path / name, np.float32, "w+", shape=(4096, 1024)) for name in "xy")
    x[:] = rng.random(x.shape, np.float32)
    mask = np.ones(x.shape, bool)
    mask[:64, :64] = not masked
    _mappings = [mmap.mmap(-1, 1) for _ in range(9000)]  # as a large program has
    tvmpatch.map_tiles(same, x, (64, 64), 32, mask=mask, out=out)
    tracemalloc.start()
    assert tvmpatch.map_tiles(same, x, (64, 64), 32, mask=mask, out=out) is out
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10
    np.testing.assert_allclose(out[32:], x[32:], 2e-6)


def test_an_empty_batch():
    assert tvmpatch.map_tiles(lambda tiles: tiles[:, :1], np.ones((0, 3, 9, 9)), 4, 2).shape == (0, 1, 9, 9)


def test_a_vast_tile_on_a_small_image():
    x = rng.integers(0, 9, (1, 1, 16, 16), np.uint8)
    np.testing.assert_array_equal(tvmpatch.map_tiles(same, x, 5000, 5000), x)
    with pytest.raises(ValueError, match="dwarfs the size"):
        tvmpatch.map_tiles(same, x, 20000, 20000)
    with pytest.raises(MemoryError, match="too much memory"):
        tvmpatch.map_tiles(same, np.ones((1, 2**16, 2, 2)), 5000, 5000)


OPTIONS = [
    {},
    {"halo": 1, "scale": 1, "pad_mode": "reflect", "channels_last": True, "weights": "hann"},
    {"mask": np.arange(42).reshape(7, 6) > 30, "reduce": "pick"},
    {"kernel_size": (9, 4), "pad_value": 2.0, "weights": rng.random((9, 4))},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_tensors_have_gradients(options):
    def tiled(x):
        image = x.movedim(1, -1) if options.get("channels_last") else x
        return tvmpatch.map_tiles(lambda t: t.flip(2) ** 2, image, stride=2, **{"kernel_size": 4} | options)

    x = torch.rand(2, 2, 7, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(tiled, x, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(tiled, x, fast_mode=True)
    torch.testing.assert_close(torch.func.grad(lambda x: tiled(x).sum())(x), torch.autograd.grad(tiled(x).sum(), x)[0])
    torch.testing.assert_close(torch.vmap(tiled)(torch.stack([x, 2 * x]))[1], tiled(2 * x))
    assert tiled(x.to("meta")).shape == tiled(x).shape


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_starts_at_a_later_tile(dtype):
    x, gain = torch.ones(1, 1, 12, 12, dtype=dtype), torch.ones((), dtype=dtype, requires_grad=True)
    x[..., :4, :] = 0
    tvmpatch.map_tiles(lambda t: t * gain if t.any() else t, x, 4, 2, batch=1).sum().backward()
    assert gain.grad.item() == pytest.approx(96, 0.02)


def test_the_backward_pass_allocates_in_proportion():
    def allocated(size):
        x = torch.rand(1, 1, size, size, requires_grad=True)
        total = tvmpatch.map_tiles(same, x, 16, 8).sum()
        with torch.profiler.profile(profile_memory=True) as profile:
            total.backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) / x.nbytes

    assert 0 < allocated(192) < 1.5 * allocated(64)


X = np.ones((1, 1, 12, 12))


def changing(*results):
    batches = iter(results)
    return lambda tiles: next(batches)(tiles)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (changing(lambda t: np.zeros(t.shape, int), same), {}, "was int64 at first but is now float64"),
        (changing(same, lambda t: t.repeat(2, 1)), {}, r"must have the shape \(4, 1, 4, 4\)"),
        (changing(same, lambda t: [t]), {}, "must keep one structure"),
        (lambda t: t[:1], {}, "must have the shape"),
        (lambda t: None, {}, "function's result must be a NumPy array"),
        (lambda t: (), {}, "must return an array"),
        (same, {"halo": 2}, "less twice the halo"),
        (same, {"mask": X[0, 0]}, "mask must have the type bool"),
        (same, {"mask": X[0] > 0}, "mask must have the image's spatial shape"),
        (same, {"weights": np.ones(4)}, "weights must have a tile's shape"),
        (same, {"weights": np.full((4, 4), np.nan)}, "finite"),
        (same, {"weights": torch.ones(4, 4, requires_grad=True)}, "must be constant"),
        (same, {"scale": 2}, "is the whole tile at scale=1; got scale=2"),
        (same, {"scale": "1"}, "scale must hold positive numbers"),
        (lambda t: (t, t), {"scale": [1]}, "scale must have an item for each"),
        (same, {"halo": 1, "out": X[0] + 1}, "fits neither"),
        (same, {"reduce": "max"}, "reduce must be one of"),
        (same, {"out": [X + 1]}, "out must have the structure"),
        (same, {"out": X.astype("f4")}, "out must have the type float64"),
        (same, {"out": X[0] + 1}, "out must have the shape"),
        (same, {"out": np.broadcast_to(2.0, X.shape)}, "writable"),
        (same, {"out": torch.from_numpy(X)}, "out must not overlap x"),
    ],
)
def test_a_mistake_is_explained(function, options, message):
    with pytest.raises((ValueError, TypeError), match=f"map_tiles: .*{message}"):
        tvmpatch.map_tiles(function, X, 4, 2, **options)
