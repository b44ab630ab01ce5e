"""Long sums, values that are not finite, and weights that vanish."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tvmpatch
from tests.frontends import test_onnx
from tests.support import cases, emulator, oracle, oracle_moving

rng = np.random.default_rng(0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 4e-15)])
@pytest.mark.parametrize("value", [1, 0.1])
def test_one_window_over_a_whole_frame(value, dtype, tolerance):
    a, b = (np.full((1, 3, 2160, 3840), each, dtype) for each in (value, 1))
    mean = tvmpatch.cost_volume(a, b, [range(1)] * 2, kernel_size=(2160, 3840), normalize=True)
    np.testing.assert_allclose(mean, a.flat[0], tolerance)


def tenths(*shape):
    return np.full(shape, 0.1, np.float32)


# A function, its arrays and options, and the number of tenths in the middle element of its result.
LONG_SUMS = {
    "channels": (
        "cost_volume",
        {"a": tenths(1, 200_000, 3), "b": tenths(1, 200_000, 3) * 10},
        {"shifts": [range(1)]},
        200_000,
    ),
    "shifts": (
        "aggregate",
        {"weights": tenths(1, 1, 3001, 3001), "values": tenths(1, 1, 3001) * 10},
        {"shifts": [range(-1500, 1501)]},
        3001,
    ),
    "overlap": ("combine", {"patches": tenths(1, 1, 2048, 2048)}, {"size": 4095}, 2048),
    "padding": (
        "combine",
        {"patches": tenths(1, 1, 1, 1, 1001, 1001)},
        {"size": 1, "padding": 500, "pad_mode": "replicate"},
        1001**2,
    ),
}


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("name", LONG_SUMS)
def test_every_kind_of_long_sum(name, on_gpu, tmp_path, needs):
    function, arrays, options, count = LONG_SUMS[name]
    if on_gpu:
        needs("g++")
        w = cases.planned(function, options, **arrays)
        result = emulator.run(emulator.build(w.exact, {}, tmp_path), w, w.exact, arrays.values())
    else:
        result = getattr(tvmpatch, function)(**arrays, **options)
    np.testing.assert_allclose(result.flat[result.size // 2], 0.1 * count, 2e-6)


@pytest.mark.parametrize("spoilt", [math.nan, math.inf])
@pytest.mark.parametrize("window", [{"padding": -1}, {"stride": 2}, {"kernel_size": 2, "stride": 4, "dilation": 2}])
def test_an_unread_value_reaches_no_gradient(window, spoilt):
    def derivatives(a, b):
        result = tvmpatch.cost_volume(a.requires_grad_(), b.requires_grad_(), [range(-1, 2), range(1)], **window)
        first = torch.autograd.grad(result.square().sum(), (a, b), create_graph=True)
        return result, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), (a, b))

    clean = torch.rand(2, 1, 2, 8, 8) + 1
    expected = derivatives(*clean.clone())
    unread = torch.stack(expected[1:3]) == 0
    assert unread[0].any() and unread[1].any()
    torch.testing.assert_close(derivatives(*clean.masked_fill(unread, spoilt)), expected)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_nan_in_the_padding_does_not_reach_learned_weights(reduce):
    patches = tvmpatch.extract(torch.rand(1, 2, 6, 6), 3, padding=1, pad_value=math.nan)
    weights = torch.rand(3, 3, requires_grad=True)
    tvmpatch.combine(patches, 6, padding=1, weights=weights, reduce=reduce).sum().backward()
    assert weights.grad.isfinite().all()


@pytest.mark.parametrize("line", [np.hanning(8), np.exp(-((np.arange(8) - 3.5) ** 2) * 4.1), np.zeros(8)])
@pytest.mark.parametrize("learned", [False, True])
def test_where_the_weights_vanish_the_mean_is_plain(line, learned):
    table, x = np.outer(line, line).astype(np.float32), torch.rand(1, 2, 20, 20)
    weights = torch.tensor(table, requires_grad=learned)
    patches = tvmpatch.extract(x, 8, 4).requires_grad_()
    back = tvmpatch.combine(patches, 20, 4, reduce="mean", weights=weights)
    torch.testing.assert_close(back, x)
    expected = oracle.combine_grad(x.numpy(), (8, 8), 4, reduce="mean", weights=table)
    np.testing.assert_allclose(torch.autograd.grad(back, patches, x)[0], expected, 1e-5, 1e-7)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"])
def test_constants_round_as_their_type_does(dtype):
    x = np.ones((1, 1, 2), cases.numpy_type(dtype))
    for value in (0.1, 1.00390625, 1.01171875, -3.4028235e38, 1e-41, -0.0, math.nan, *[2 - 3j] * ("complex" in dtype)):
        with np.errstate(over="ignore"):
            expected = np.array(value, x.dtype)
        assert tvmpatch.extract(x, 1, padding=1, pad_value=value).ravel()[0].tobytes() == expected.tobytes()


def on_every_road(patches, size, **options):
    """`combine` by a CPU kernel, a CUDA kernel and ONNX, each checked against the oracle."""
    table = {"weights": options.pop("weights")} if isinstance(options.get("weights"), np.ndarray) else {}
    op = cases.planned("combine", {"size": size, **options}, patches=patches, **table)
    case = cases.Case(op.key, op, [patches, *table.values()], oracle.combine(patches, size, **options, **table))
    case.check(tvmpatch.combine(patches, size, **options, **table))
    with tempfile.TemporaryDirectory() as folder:
        emulator.check(case, op.exact, {}, Path(folder))
    test_onnx.direct(case)


@pytest.mark.parametrize("weights", [None, "hann", rng.random((3, 4), np.float32)])
def test_a_mean_of_the_largest_numbers_is_finite(weights, needs):
    needs("g++")
    x = np.full((1, 2, 9, 30), np.finfo(np.float32).min)
    x[:, 1] *= -1
    x[0, 0, 4, 4], x[0, 1, 5, 5] = -np.inf, np.nan
    on_every_road(oracle.extract(x, (3, 4)), (9, 30), reduce="mean", weights=weights)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_so_is_one_in_other_types_and_with_learned_weights(dtype):
    x = torch.full((1, 1, 9, 30), torch.finfo(dtype).max, dtype=dtype)
    for weights in (None, torch.rand(3, 3, requires_grad=dtype != torch.complex64)):
        mean = tvmpatch.combine(tvmpatch.extract(x, 3), (9, 30), reduce="mean", weights=weights)
        torch.testing.assert_close(mean, x)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_term_of_weight_zero_is_left_out_unless_all_are(reduce, needs):
    needs("g++")
    weights, patches = np.float32([0, 1, 2, 0]), rng.random((1, 2, 4, 9), np.float32)
    patches[:, :, 0], patches[:, :, 3] = np.nan, np.inf
    on_every_road(patches, (12,), reduce=reduce, weights=weights)
    for learned in (False, True):
        leaf, table = torch.tensor(patches, requires_grad=True), torch.tensor(weights, requires_grad=learned)
        result = tvmpatch.combine(leaf, (12,), reduce=reduce, weights=table)
        assert result.isfinite().all(1)[0].tolist() == [reduce == "sum", *[True] * 10, reduce == "sum"]
    slopes = torch.zeros(1, 2, 12).index_fill(2, torch.tensor(5), math.inf)
    (gradient,) = torch.autograd.grad(tvmpatch.combine(leaf, (12,), reduce=reduce, weights=weights), leaf, slopes)
    assert not gradient[:, :, [0, 3]].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [None, -0.3, 0.0])
def test_attention_where_all_of_a_windows_scores_are_vast(dtype, scale):
    query, key, value = torch.rand(3, 1, 40, 1, 3, dtype=dtype)
    query[..., 0], key[:, 10:30, :, 0] = 1, -1e30
    leaves = [x.double().requires_grad_() for x in (query, key, value)]
    expected = oracle_moving.na1d(*leaves, [5], [1], [1], [False], scale)
    result = tvmpatch.na1d(query, key, value.requires_grad_(), 5, scale=scale)
    torch.testing.assert_close(result, expected.to(dtype))
    (gradient,), (wanted,) = torch.autograd.grad(result.sum(), value), torch.autograd.grad(expected.sum(), leaves[2])
    torch.testing.assert_close(gradient, wanted.to(dtype))
