"""`grid_sample` against PyTorch's own, and `softsplat` against the oracle."""

import random

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tvmpatch
from tests.frontends.test_jax import enable_x64
from tests.support import oracle_moving

PADDINGS = "zeros", "border", "reflection"


def with_gradients(function, *inputs, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves, **options)
    return result, torch.autograd.grad(result, leaves, torch.arange(result.numel()).cos().view(result.shape).to(result))


@pytest.mark.parametrize("seed", range(18))
def test_seeded_grids_match_pytorch(seed):
    """The points lie in eighths, so many lie on a pixel, on the border or on a mirror, where slopes have two sides."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rank = rng.choice((2, 2, 3))
    size, out = ([rng.choice((1, 2, 5, 8, 9)) for _ in range(rank)] for _ in range(2))
    image = torch.randn(2, rng.choice((1, 3, 20)), *size, dtype=torch.float64, generator=generator)
    grid = (torch.randint(-28, 29, (2, rank, *out), generator=generator) / 8).double().movedim(1, -1)
    if rng.random() < 0.5:
        grid = grid.contiguous()
    if rng.random() < 0.3:
        image = image.movedim(1, -1).contiguous().movedim(-1, 1)
    options = {"padding_mode": PADDINGS[seed % 3], "align_corners": seed % 2 == 1}
    found, expected = (with_gradients(each, image, grid, **options) for each in (tvmpatch.grid_sample, F.grid_sample))
    torch.testing.assert_close(found, expected)


def test_grid_sample_has_second_derivatives():
    torch.manual_seed(0)
    inputs = (
        torch.rand(1, 2, 4, 3).double().requires_grad_(),
        (5 * torch.rand(1, 3, 2, 2) - 2.5).double().requires_grad_(),
    )
    assert torch.autograd.gradgradcheck(lambda *arrays: tvmpatch.grid_sample(*arrays, "bilinear", "reflection"), inputs)


def test_a_half_image_keeps_its_grids_digits():
    image, grid = torch.rand(1, 2, 3, 700).bfloat16(), 2 * torch.rand(1, 4, 5, 2) - 1
    expected = F.grid_sample(image.float(), grid, align_corners=False).bfloat16()
    torch.testing.assert_close(tvmpatch.grid_sample(image, grid), expected)


@pytest.mark.parametrize("mode", ["sum", "avg", "linear-clipeps", "soft-zeroeps"])
def test_softsplat_with_and_without_gradients(mode):
    torch.manual_seed(0)
    inputs = [torch.rand(2, 3, 6, 7).double(), 3 * torch.randn(2, 2, 6, 7).double()]
    inputs[1][0, 0, 2, 2:4] = torch.tensor([torch.nan, torch.inf])
    if mode[:3] not in ("sum", "avg"):
        inputs.append(torch.rand(2, 1, 6, 7).double())
    expected = with_gradients(lambda x, flow, *metric: oracle_moving.softsplat(x, flow, mode, *metric), *inputs)
    torch.testing.assert_close(with_gradients(tvmpatch.softsplat, *inputs, mode=mode), expected)
    torch.testing.assert_close(tvmpatch.softsplat(*inputs, mode=mode), expected[0])


def test_both_in_jax():
    image, flow = np.random.default_rng(0).random((2, 1, 2, 4, 5))

    def loss(image, flow):
        grid = flow.swapaxes(1, 2).swapaxes(2, 3)
        return (tvmpatch.softsplat(image, flow, image[:, :1], "soft") * tvmpatch.grid_sample(image, grid)).sum()

    _, expected = with_gradients(loss, torch.tensor(image), torch.tensor(flow))
    with enable_x64(True):
        for found, wanted in zip(jax.jit(jax.grad(loss, (0, 1)))(image, flow), expected):
            np.testing.assert_allclose(found, wanted, 1e-9, 1e-9)


IMAGE, FLOW = np.ones((1, 3, 4, 5), np.float32), np.ones((1, 2, 4, 5), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tvmpatch.grid_sample(IMAGE, FLOW[..., :2], "bicubic"), "grid_sample: mode must be .* got 'bicubic'"),
        (lambda: tvmpatch.grid_sample(IMAGE, FLOW), r"grid must have the shape \(1, 2, 4, 2\)"),
        (lambda: tvmpatch.grid_sample(IMAGE, FLOW[..., :2], padding_mode="reflect"), "padding_mode must be one of"),
        (lambda: tvmpatch.grid_sample(IMAGE[..., :0], FLOW[..., :2]), "input must not be empty"),
        (lambda: tvmpatch.softsplat(IMAGE, FLOW, mode="soft"), "softsplat: the mode 'soft' needs an array"),
        (lambda: tvmpatch.softsplat(IMAGE, FLOW, FLOW[:, :1], "avg"), "the mode 'avg' takes no metric"),
        (lambda: tvmpatch.softsplat(IMAGE, FLOW, mode="softmax"), "mode must be one of"),
        (lambda: tvmpatch.softsplat(IMAGE, IMAGE), "flow must have the shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
