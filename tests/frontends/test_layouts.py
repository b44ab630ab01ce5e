"""Permuted views are read where they lie."""

import numpy as np
import pytest
import torch

import tvmpatch
from tvmpatch.frontends.numpy import NUMPY
from tvmpatch.frontends.torch.frontend import TORCH

SHIFTS = [range(-1, 2)] * 2


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def image(channels=9):
    return torch.randint(-4, 5, (2, channels, 7, 19)).float()


CALLS = {
    "unfold": (lambda x: tvmpatch.unfold(x, 3, padding=1, pad_mode="reflect"), lambda: [last(image())]),
    "rgb": (lambda x: tvmpatch.sliding_window(x, 2), lambda: [last(image(3))]),
    "nhwc": (lambda x: tvmpatch.extract_image_patches(x, 2), lambda: [image().permute(0, 2, 3, 1)]),
    "tokens": (lambda p: tvmpatch.fold(p, (7, 19), 3, padding=1), lambda: [torch.rand(2, 133, 36).round().mT]),
    "correlation": (lambda a, b: tvmpatch.correlation(a, b, padding=1), lambda: [last(image(8)), last(image(8))]),
    "aggregate": (
        lambda w, v: tvmpatch.aggregate(w, v, SHIFTS),
        lambda: [image(27).view(2, 3, 3, 3, 7, 19), last(image())],
    ),
}


@pytest.fixture
def copies(monkeypatch):
    made = []
    for library in (NUMPY, TORCH):

        def dense(x, dtype, dense=library.dense):
            if (result := dense(x, dtype)) is not x:
                made.append(tuple(x.shape))
            return result

        monkeypatch.setitem(vars(library), "dense", dense)
    return made


@pytest.mark.parametrize("name", CALLS)
def test_no_copy_is_made(name, copies):
    function, views = CALLS[name][0], [x.requires_grad_() for x in CALLS[name][1]()]
    plain = [x.detach().contiguous().requires_grad_() for x in views]
    expected = function(*plain)
    slope = torch.randint(-2, 3, expected.shape).float()
    for _ in range(2):  # the second is a repeat
        result = function(*views)
        assert torch.equal(result, expected)
        torch.testing.assert_close(
            torch.autograd.grad(result, views, slope), torch.autograd.grad(expected, plain, slope, retain_graph=True)
        )
        in_numpy = function(*(x.detach().numpy() for x in views))
        assert in_numpy.flags.c_contiguous and np.array_equal(in_numpy, expected.detach())
    assert name == "aggregate" or not copies  # its NumPy result is contiguous, and so must its values be


def test_a_result_like_its_image_keeps_the_format():
    function, (weights, values) = CALLS["aggregate"][0], CALLS["aggregate"][1]()
    for _ in range(2):
        result = function(weights, values.requires_grad_())
        assert result.stride() == values.stride() and result.relu_()._base is None
    out = torch.empty(values.shape)
    assert torch.equal(tvmpatch.aggregate(weights, values.detach(), SHIFTS, out=out).relu(), result)
    a, b = (last(image()).requires_grad_() for _ in range(2))
    assert all(x.stride() == a.stride() for x in torch.autograd.grad(tvmpatch.correlation(a, b).sum(), (a, b)))


def test_one_view_among_plain_arrays():
    a, b = image(), image()
    for _ in range(2):
        for pair in ((last(a), b), (a, last(b))):
            assert torch.equal(tvmpatch.correlation(*pair), tvmpatch.correlation(a, b))
