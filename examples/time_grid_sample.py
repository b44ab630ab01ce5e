"""`grid_sample` beside PyTorch's on seeded draws: check each result and its gradients, and time both.

Usage: python examples/time_grid_sample.py [count] [seed]
"""

import functools
import math
import random
import statistics
import sys

import torch
from torch.nn import functional as F

import tvmpatch
from tvmpatch.measure import timing

MOST_ELEMENTS = 2**23


def draw(rng):
    """An image, a grid and the other arguments. The grid is a smooth warp, a zoom, or scattered points."""
    while True:
        rank = rng.choice([2, 2, 2, 3])
        batch, channels = rng.choice([1, 1, 2, 4, 8]), rng.choice([1, 2, 3, 3, 8, 16, 32, 64, 256])
        side = math.exp(rng.uniform(math.log(500), math.log(500_000)) / rank)
        size = [round(side * rng.uniform(0.7, 1.4)) for _ in range(rank)]
        if batch * channels * math.prod(size) <= MOST_ELEMENTS:
            break
    kind = rng.choice(["warp", "warp", "zoom", "points"])
    if kind == "points":
        grid = 2.2 * torch.rand(batch, *[1] * (rank - 1), rng.choice([300, 2000, 12544]), rank) - 1.1
    else:
        zoom = rng.uniform(0.5, 1.3) if kind == "zoom" else 1
        lines = [torch.linspace(-1, 1, round(zoom * extent)) for extent in size]
        grid = torch.stack(torch.meshgrid(*lines, indexing="ij")[::-1])
        coarse = 0.1 * torch.randn(batch, rank, *[3] * rank)
        grid = (grid + F.interpolate(coarse, grid.shape[1:], mode="bilinear" if rank == 2 else "trilinear")).movedim(
            1, -1
        )
        grid = grid if rng.random() < 0.5 else grid.contiguous()
    options = {
        "padding_mode": rng.choice(["zeros", "zeros", "border", "reflection"]),
        "align_corners": rng.random() < 0.5,
    }
    return kind, torch.randn(batch, channels, *size), grid, options


def compare(image, grid, options, rounds=5):
    """PyTorch's time and our speed-up: forwards, and in training."""
    leaves = [x.clone().requires_grad_() for x in (image, grid)]
    d_result = torch.randn(*image.shape[:2], *grid.shape[1:-1])

    def train(function):
        result = function(*leaves, **options)
        return result, *torch.autograd.grad(result, leaves, d_result)

    functions = {"tvmpatch": tvmpatch.grid_sample, "PyTorch": F.grid_sample}
    for ours, theirs in zip(*map(train, functions.values())):
        # A point that nearly lies on a pixel may round to either slope.
        assert torch.isclose(ours, theirs, atol=1e-3 * theirs.abs().max().item()).float().mean() > 0.999
    forward = {name: functools.partial(function, image, grid, **options) for name, function in functions.items()}
    training = {name: functools.partial(train, function) for name, function in functions.items()}
    times = [timing.race(calls, rounds) for calls in (forward, training)]
    return [(each["PyTorch"], each["PyTorch"] / each["tvmpatch"]) for each in times]


def main(count=100, seed=0):
    timing.keep_freed_pages()
    torch.manual_seed(seed)
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        kind, image, grid, options = draw(rng)
        rows.append(compare(image, grid, options))
        figures = ", ".join(f"{speedup:4.1f}x of {1e6 * seconds:7.0f} µs" for seconds, speedup in rows[-1])
        print(f"{figures}: {list(image.shape)} at {list(grid.shape[1:-1])}, {kind}, {options['padding_mode']}")
    for name, pairs in zip(("forward", "training"), zip(*rows)):
        mean = statistics.geometric_mean(speedup for _, speedup in pairs)
        slower = [seconds for seconds, speedup in pairs if speedup < 1]
        print(f"{name}: {mean:.2f}x in geometric mean, and {min(speedup for _, speedup in pairs):.2f}x at least")
        print(
            f"  slower on {len(slower)} draws, of which PyTorch's longest takes {1e6 * max(slower, default=0):.0f} µs"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
