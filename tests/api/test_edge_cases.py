"""Inputs on which other libraries have failed."""

import numpy as np
import pytest

import tvmpatch
from tests.support import oracle

rng = np.random.default_rng(0)


def test_fold_with_stride_and_dilation():
    columns = np.zeros((1, 9, 9), np.float32)
    columns[0, :, 4] = range(1, 10)
    expected = np.zeros((5, 5))
    expected[::2, ::2] = np.arange(1, 10).reshape(3, 3)
    np.testing.assert_array_equal(tvmpatch.fold(columns, 5, 3, dilation=2, padding=2, stride=2)[0, 0], expected)


def test_pack_col2patch_is_the_adjoint_with_stride_and_dilation():
    columns = np.array([[1, 2], [10, 20]], np.float32)
    assert tvmpatch.pack_col2patch(columns, (1, 1, 5), (1, 2), 2, 2).ravel().tolist() == [1, 0, 12, 0, 20]


def test_megengines_example():
    first = tvmpatch.SlidingWindow(3, 1, 2, 2)(np.arange(30).reshape(1, 1, 5, 6))[0, 0, 0, 0]
    assert first.tolist() == [[0, 0, 0], [0, 7, 9], [0, 19, 21]]


def test_dilated_window_count():
    assert tvmpatch.unfold(np.ones((1, 1, 9, 9)), 3, dilation=3).shape == (1, 9, 9)


@pytest.mark.parametrize(
    "call",
    [
        lambda: tvmpatch.fold(np.ones((1, 12, 12)), (4, 5), 2, dilation=8),
        lambda: tvmpatch.fold(np.ones((1, 1, 1)), 100, 1, dilation=100, padding=2**63 - 2, stride=2**63 - 1),
        lambda: tvmpatch.unfold(np.ones((2, 4, 3, 3)), 1879048192, padding=1250999896764, stride=1250999896764),
        lambda: tvmpatch.correlation(*np.ones((2, 1, 1, 8, 8)), kernel_size=2),
        lambda: tvmpatch.cost_volume(*np.ones((2, 1, 1, 16, 16)), [range(1)] * 2, kernel_size=40001, padding=20000),
    ],
)
def test_absurd_windows_are_refused_before_compiling(call, fresh):
    with pytest.raises(ValueError):
        call()
    assert not fresh


@pytest.mark.parametrize("value", [0, -1, 2.5])
@pytest.mark.parametrize("name", ["kernel_size", "stride", "dilation", "stride1", "stride2"])
def test_a_bad_parameter_is_named(name, value):
    x = np.ones((1, 1, 8, 8))
    with pytest.raises((ValueError, TypeError), match=f"{name} must .*, got {value}"):
        tvmpatch.correlation(x, x, **{name: value}) if name[-1].isdigit() else tvmpatch.unfold(
            x, **{"kernel_size": 2, name: value}
        )


def test_patches_of_a_large_photograph():
    image = rng.integers(0, 256, (1, 5097, 7129, 1), np.uint8)
    patches = tvmpatch.extract_image_patches(image, 7)
    for rows, out in ((slice(0, 7), 0), (slice(-7, None), -1)):
        np.testing.assert_array_equal(
            patches[0, out], oracle.extract(image[:, rows], 7, channels_last=True, order="nokc").reshape(-1, 49)
        )


def test_more_than_2_to_the_31_elements():
    image = rng.integers(0, 256, (1, 1, 6000, 6000), np.uint8)
    patches = tvmpatch.extract(image, 8)
    assert patches.size > 2**31
    np.testing.assert_array_equal(patches[0, 0, -1, -1], image[0, 0, 7:, 7:])
    np.testing.assert_array_equal(tvmpatch.combine(patches, 6000, reduce="mean"), image)


def test_empty_batch():
    assert tvmpatch.unfold(np.ones((0, 3, 4, 4)), 2).shape == (0, 12, 9)
    assert tvmpatch.fold(np.ones((0, 12, 9)), 4, 2).shape == (0, 3, 4, 4)
    assert tvmpatch.correlation(*np.ones((2, 0, 3, 4, 4))).shape == (0, 9, 2, 2)
    rows, lod = tvmpatch.im2sequence(np.ones((0, 3, 4, 4)), 2)
    assert (rows.shape, lod.tolist()) == ((0, 12), [0])


def test_im2sequence_with_padding():
    rows, lod = tvmpatch.im2sequence(np.ones((1, 1, 3, 3)), 2, paddings=1)
    assert (len(rows), lod.tolist()) == (16, [0, 16])


@pytest.mark.parametrize(
    ("shape", "size", "result"),
    [((128, 256, 256), (32, 32), (128, 64, 32, 32)), ((1, 8, 8), (4, 4, 4), (1, 1, 4, 4, 4))],
)
def test_fold_without_overlap_is_a_permutation(shape, size, result):
    columns = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    image = tvmpatch.fold(columns, size, 2, stride=2)
    assert image.shape == result
    np.testing.assert_array_equal(oracle.extract(image, 2, 2).reshape(shape), columns)


@pytest.mark.parametrize(("size", "kernel", "stride"), [((1200, 2040), 256, 256), ((45, 34, 45), (9, 9, 1), (6, 6, 1))])
def test_tiles_and_back(size, kernel, stride):
    image = rng.random((1, 1, *size), np.float32)
    tiles = tvmpatch.extract(image, kernel, stride, "cover")
    np.testing.assert_allclose(tvmpatch.combine(tiles, size, stride, "cover", reduce="mean"), image, 3e-7)


@pytest.mark.parametrize(("size", "kernel"), [((130, 131), 128), ((64, 65, 66), 64)])
def test_a_large_window_is_not_unrolled(size, kernel, fresh):
    from tvmpatch.runtime import cache

    image = rng.integers(0, 9, (1, 1, *size)).astype(np.float32)
    np.testing.assert_array_equal(tvmpatch.combine(tvmpatch.extract(image, kernel), size, reduce="mean"), image)
    assert max(library.stat().st_size for library in cache.libraries()) < 200_000


@pytest.mark.parametrize("pad_mode", ["zeros", *oracle.NUMPY_MODES])
def test_frames_of_signals_of_many_lengths(pad_mode):
    for length in (16000, 9000, 12345, 400, 20001):
        x, window = rng.random((1, 1, length), np.float32), {"stride": 160, "padding": 200, "pad_mode": pad_mode}
        frames = tvmpatch.unfold(x, (400,), **window)[:, None]
        np.testing.assert_array_equal(frames, oracle.extract(x, 400, **window))
        assert tvmpatch.unfold(x, (400,), stride=160).shape == (1, 400, (length - 400) // 160 + 1)


@pytest.mark.parametrize("pad_mode", oracle.NUMPY_MODES)
@pytest.mark.parametrize("stride", [300, 10**5])
def test_vast_padding_around_a_small_image(stride, pad_mode):
    window = {"stride": stride, "padding": 10**5, "pad_mode": pad_mode}
    patches = tvmpatch.extract(np.arange(256).reshape(1, 1, 16, 16), 3, **window)
    counts = tvmpatch.combine(np.ones(patches.shape, np.float32), 16, **window)
    np.testing.assert_array_equal(counts.ravel(), np.bincount(patches.ravel(), minlength=256))


def test_infinity_stays_in_its_own_copies():
    patches = tvmpatch.extract(np.array([[[1, np.inf, 3]]]), 2)
    assert patches[0, 0].tolist() == [[1, np.inf], [np.inf, 3]]
    assert tvmpatch.combine(patches, 3, reduce="mean").ravel().tolist() == [1, np.inf, 3]


def test_the_largest_parameters_that_are_allowed():
    x, big = rng.random((1, 2, 5, 6), np.float32), 2**30 - 1
    patches = tvmpatch.extract(x, 2, big, big)
    assert patches.shape == (1, 2, 2, 2, 3, 3) and np.count_nonzero(patches) == 8
    np.testing.assert_array_equal(tvmpatch.combine(patches, (5, 6), big, big)[..., :2, :2], x[..., :2, :2])
    shifts = [range(-big, big + 1, big)] * 2
    costs = tvmpatch.cost_volume(x, x, shifts)
    np.testing.assert_allclose(costs.sum((1, 2, 3)), (x * x).sum(1), 1e-6)
    np.testing.assert_array_equal(tvmpatch.aggregate(np.ones_like(costs), x, shifts), x)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_mode_needs_kernels_of_its_own_only_with_padding(mode, fresh):
    x = np.arange(2 * 6 * 7, dtype=np.float32).reshape(1, 2, 6, 7)
    for each in ("zeros", mode):
        patches = tvmpatch.extract(x, 3, 3, pad_mode=each)
        np.testing.assert_array_equal(tvmpatch.unfold(x, 3, stride=3, pad_mode=each).ravel(), patches.ravel())
        np.testing.assert_array_equal(tvmpatch.combine(patches, (6, 7), 3, pad_mode=each)[..., :6], x[..., :6])
    assert len(fresh) == 2
    for padding in ("cover", [0, (0, 2)]):
        found = tvmpatch.extract(x, 3, 3, padding, pad_mode=mode)
        np.testing.assert_array_equal(found, oracle.extract(x, 3, 3, [(0, 0), (0, 2)], pad_mode=mode))
