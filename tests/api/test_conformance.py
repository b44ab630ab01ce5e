"""Results and gradients that the real frameworks gave."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tvmpatch
import tvmpatch.torch

FOLDER = Path(__file__).parents[1] / "conformance"
stored = functools.cache(lambda function: np.load(FOLDER / f"{function}.npz"))
CASES = [
    (file.stem, case) for file in sorted(FOLDER.glob("*.npz")) for case in json.loads(str(stored(file.stem)["cases"]))
]


def test_all_cases_are_found():
    assert len(CASES) == 575


@pytest.mark.parametrize(("function", "case"), CASES, ids=[f"{function}-{case['id']}" for function, case in CASES])
def test_case(function, case):
    def load(*names):
        return [stored(function)[f"{case['id']}.{name}"] for name in names]

    def compare(results, names):
        for result, expected in zip(results, load(*names), strict=True):
            tolerance = 1e-5 if function == "correlation" else 0
            np.testing.assert_allclose(np.asarray(result), expected, tolerance, tolerance, strict=True)

    def call(*inputs):
        result = getattr(tvmpatch, function)(*inputs, **case["kwargs"])
        return result if isinstance(result, tuple) else (result,)

    inputs = load(*case["inputs"])
    compare(call(*inputs), case["outputs"])
    if not case["grads"]:
        return
    (dy,), leaves = load("dy"), [torch.tensor(x, requires_grad=True) for x in inputs]
    compare(torch.autograd.grad(call(*leaves)[0], leaves, torch.from_numpy(dy)), case["grads"])
    if function == "im2sequence":
        compare([tvmpatch.im2sequence_grad(dy, inputs[0].shape, **case["kwargs"])], case["grads"])
    if function == "correlation":
        compare(tvmpatch.correlation_grad(dy, *inputs, **case["kwargs"]), case["grads"])


X = np.random.default_rng(0).random((2, 3, 8, 9), np.float32)


@pytest.mark.parametrize(
    ("function", "theirs", "ours"),
    [
        ("extract_image_patches", {"images": X, "sizes": [1, 2, 2, 1], "name": "patches"}, (X, 2)),
        ("extract_image_patches", {"input": X[None], "ksizes": 2, "strides": 2}, (X[None], 2, 2)),
        ("correlation", {"data1": X, "data2": X, "pad_size": 2}, (X, X, 1, 1, 1, 1, 2)),
        ("im2sequence", {"input": X, "filter_size": 2, "stride": 3, "padding": 1}, (X, 2, 3, 1)),
        ("unfold", {"data": X, "kernel": (2, 3), "stride": 3, "dilate": 2, "pad": 1}, (X, (2, 3), 2, 1, 3)),
        ("fold", {"data": X[0], "output_size": (2, 2), "kernel": 2, "pad": 1}, (X[0], 2, 2, 1, 1)),
        ("unpack_patch2col", {"img": X, "patch_size": 2, "pstride": 3, "pdilate": 2}, (X, 2, 3, 2)),
    ],
)
def test_the_upstream_keywords(function, theirs, ours):
    np.testing.assert_equal(getattr(tvmpatch, function)(**theirs), getattr(tvmpatch, function)(*ours))


def test_paddles_keyword_for_the_real_sizes():
    assert tvmpatch.im2sequence(X, 2, input_image_size=[[2, 3], [3, 3]])[1].tolist() == [0, 2, 6]


@pytest.mark.parametrize(("pad", "kernel", "reach", "stride"), [(4, 1, 4, 1), (3, 3, 3, 2), (2, 5, 2, 1)])
def test_flownet2s_layer(pad, kernel, reach, stride):
    """Window o is centred on `o*stride + reach` of the padded images; the step is 2 and it always multiplies."""
    a, b = (np.pad(x, [(0, 0), (0, 0), *[(pad + kernel, pad + kernel)] * 2]) for x in (X, X[::-1]))
    layer = tvmpatch.torch.FlowNet2Correlation(pad, kernel, reach, stride, corr_multiply=0)
    result, steps = layer(torch.tensor(X), torch.tensor(X).flip(0)), range(-(reach // 2), reach // 2 + 1)
    counts = [-((2 * (reach + kernel // 2) - n - 2 * pad) // stride) for n in X.shape[2:]]
    assert result.shape == (2, len(steps) ** 2, *counts)
    for (channel, shift), place in itertools.product(enumerate(itertools.product(steps, steps)), np.ndindex(*counts)):
        corner = np.array(place) * stride + reach - kernel // 2 + kernel
        u, v = (
            x[..., i : i + kernel, j : j + kernel] for x, (i, j) in ((a, corner), (b, corner + 2 * np.array(shift)))
        )
        np.testing.assert_allclose(result[:, channel, *place], (u * v).mean((1, 2, 3)), 1e-5)
