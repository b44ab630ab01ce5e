"""The baselines of the windows that move. They are PyTorch's, and for the functions themselves, not their gradients."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...frontends.libraries import Array
from .steps import EAGER, Baseline, Step, Way, arranged, chain, dense, library, reshaped

MOST_STORED = 2**28  # A baseline that keeps all pairs may have so many.
MOST_GATHERED = 2**30  # One that gathers every query's keys may have so many elements.
TILES = 16, 64  # So many queries attend together. Which is faster depends on the window.


def sampling(op: Any, device: str | None) -> Iterator[Way]:
    if not _suits(op, "values", device):
        return
    images = _by_group(op.slots[1], device)
    read = _reader(op, device)
    places = chain(reshaped(-1, op.taps, len(op.size), op.points), lambda x: x.transpose(2, 3))
    axes = {"n": op.batch, "g": op.groups, "c": op.channels} | ({} if op.reduced else {"k": op.taps}) | {"q": op.points}
    summed: Step = (lambda x: x.sum(2)) if op.reduced and op.taps > 1 else None
    outward = chain(summed, reshaped(*axes.values()), arranged(axes, op.output.axes, device), dense(device))

    def baseline(image: Array, *others: Array) -> Array:
        taps = read(images(image), places(others[-1]))
        return outward(taps * others[0].view(-1, 1, op.taps, op.points) if op.weighted else taps)

    yield Way("PyTorch grid_sample", baseline, "torch.compile")


def at_a_grid(op: Any, device: str | None) -> Iterator[Way]:
    is_usual = op.dtype == op.precision == "float32" and not (op.planar or op.channels_last)
    if not (device and is_usual and (op.result, op.directions) == ("values", 0)):
        return
    grid_sample = library(device).nn.functional.grid_sample
    images, grids = (op.batch, op.channels, *op.size), (op.batch, *op.grid_size, op.rank)

    def baseline(image: Array, grid: Array) -> Array:
        return grid_sample(image.view(images), grid.view(grids), "bilinear", op.padding, op.align_corners)

    yield Way(EAGER, baseline, "torch.compile")


def looking_up(op: Any, device: str | None) -> Iterator[Way]:
    if not _suits(op, "costs", device):
        return
    first = _by_group(op.slots[1], device)
    second = _by_group(op.slots[2], device)
    read = _reader(op, device)
    ranges = (range(start, start + step * count, step) for start, step, count in op.shifts)
    shifts = library(device).tensor(list(itertools.product(*ranges)), device=device)[:, None]
    outward = chain((lambda x: x / op.channels) if op.normalize else None, reshaped(*op.output.shape), dense(device))

    def around(centres: Array) -> Array:
        """The positions to read, by group, shift and query."""
        return centres.mT.repeat_interleave(op.groups, 0)[:, None] + shifts

    def sampled(a: Array, b: Array, centres: Array) -> Array:
        return outward((first(a)[:, :, None] * read(second(b), around(centres))).sum(1))

    def all_pairs(a: Array, b: Array, centres: Array) -> Array:
        volume = (first(a).mT @ second(b).flatten(2)).view(-1, 1, *op.size)
        places = around(centres).transpose(1, 2).reshape(len(volume), 1, -1, len(op.size))
        return outward(read(volume, places).view(-1, op.points, len(shifts)).mT)

    yield Way("PyTorch grid_sample", sampled, "torch.compile")
    if op.batch * op.groups * op.points * math.prod(op.size) <= MOST_STORED:
        yield Way("PyTorch all pairs", all_pairs)


def attending(op: Any, device: str | None) -> Iterator[Way]:
    if not device or op.result != "mixed" or op.moving or op.is_extended:
        return
    torch = library(device)
    scale = float(op.scale)
    keys, counts = (torch.tensor(each, device=device) for each in _neighbours(op))
    causal = not counts.all()
    shape = op.output.shape

    def by_head(attend: Baseline) -> Baseline:
        def baseline(*arrays: Array) -> Array:
            value, query, key = (x.view(shape).transpose(1, 2) for x in arrays)
            return attend(query, key, value).transpose(1, 2).contiguous()

        return baseline

    def gathered(query: Array, *others: Array) -> Array:
        key, value = (x.index_select(2, keys.flatten()).unflatten(2, keys.shape) for x in others)
        scores = query[:, :, :, None] * scale @ key.mT
        return ((scores.masked_fill(~counts[:, None], -math.inf) if causal else scores).softmax(-1) @ value)[:, :, :, 0]

    if math.prod(shape) * keys.shape[1] <= MOST_GATHERED:
        yield Way("PyTorch gathered", by_head(gathered), "torch.compile")
    if op.points**2 <= MOST_STORED:
        mask = torch.zeros(op.points, op.points, dtype=torch.bool, device=device).scatter_(1, keys, True)
        attend = torch.nn.functional.scaled_dot_product_attention
        yield Way("PyTorch masked", by_head(lambda *arrays: attend(*arrays, attn_mask=mask, scale=scale)))
    for queries in TILES:
        yield Way(f"PyTorch tiles of {queries}", _by_tiles(op, device, queries), f"torch.compile tiles of {queries}")


def _by_tiles(op: Any, device: str, queries: int) -> Baseline:
    """Dense attention of each tile of about that many queries to all the keys that any of them sees, under a mask."""
    torch = library(device)
    keys, _ = _neighbours(op)
    tiles = _tiles(op, round(queries ** (1 / len(op.size))))
    boxes = [np.unique(keys[tile]) for tile in tiles]
    length, box_length = max(map(len, tiles)), max(map(len, boxes))
    own = np.stack([np.resize(tile, length) for tile in tiles])  # A short one is filled with repeats.
    seen = np.stack([np.resize(box, box_length) for box in boxes])
    mask = np.full((len(tiles), 1, length, box_length), -np.inf)
    for i, box in enumerate(boxes):
        np.put_along_axis(mask[i, 0], np.searchsorted(box, keys[own[i]]), 0, 1)
    places = np.unique(own, return_index=True)[1]  # Each query has this place among the tiles.
    bias = torch.tensor(mask, dtype=getattr(torch, op.dtype), device=device).repeat(op.batch, 1, 1, 1)
    images = np.arange(op.batch)[:, None]  # PyTorch gathers fastest along the first axis, so the images lie end to end.
    rows = own.ravel() + images * op.points, seen.ravel() + images * op.points, places + images * own.size
    own, seen, places = (torch.tensor(each.ravel(), device=device) for each in rows)
    width = op.groups * op.channels
    shape = op.output.shape

    def cut(x: Array, pixels: Array) -> Array:
        return x.view(-1, width).index_select(0, pixels).view(len(bias), -1, op.groups, op.channels).transpose(1, 2)

    def baseline(value: Array, query: Array, key: Array) -> Array:
        attend = torch.nn.functional.scaled_dot_product_attention
        mixed = attend(cut(query, own), cut(key, seen), cut(value, seen), attn_mask=bias, scale=float(op.scale))
        return mixed.transpose(1, 2).reshape(-1, width).index_select(0, places).view(shape)

    return baseline


def _tiles(op: Any, side: int) -> list[np.ndarray]:
    """The queries of each tile. Along an axis they are a dilation apart, as those share their keys."""
    numbers = np.arange(op.points).reshape(op.size)
    pieces = []
    for axis, size in zip(op.along, op.size):
        lines = [np.arange(phase, size, axis.dilation) for phase in range(axis.dilation)]
        pieces.append([piece for line in lines for piece in np.array_split(line, -(-len(line) // side))])
    return [numbers[np.ix_(*each)].ravel() for each in itertools.product(*pieces)]


def _suits(op: Any, result: str, device: str | None) -> bool:
    """`grid_sample` takes its positions in the image's type, and here it would reflect about other lines."""
    return (
        bool(device) and op.pad_mode != "reflect" and (op.result, op.directions, op.precision) == (result, 0, op.dtype)
    )


def _by_group(buffer: Any, device: str | None) -> Baseline:
    """Reshape an image to `(N*G, C, ...)`."""
    axes = {name: buffer.axes[name] for name in "ngc"} | buffer.axes
    return chain(arranged(buffer.axes, axes, device), reshaped(-1, *list(axes.values())[2:]))


def _reader(op: Any, device: str | None) -> Baseline:
    """A function from an image `(B, C, *size)` and pixels `(B, K, Q, rank)` to values `(B, C, K, Q)`."""
    torch = library(device)
    rank = len(op.size)
    mode = "zeros" if op.pad_mode == "zeros" else "border"
    size = torch.tensor(op.size, device=device)
    functional = torch.nn.functional

    def read(image: Array, places: Array) -> Array:
        grid = ((2 * places + 1) / size - 1).flip(-1)
        if rank == 1:
            image = image[:, :, None]
            grid = functional.pad(grid, (0, 1))
        taps = functional.grid_sample(image, grid[:, None] if rank == 3 else grid, "bilinear", mode, False)
        return taps[:, :, 0] if rank == 3 else taps

    return read


def _neighbours(op: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each query's keys, and whether each counts. In the place of one that does not stands the query's own."""
    own = np.indices(op.size).reshape(len(op.size), -1, 1)
    taps = np.indices(list(op.taps.values())).reshape(len(op.size), 1, -1)
    keys = []
    counts = np.full((op.points, taps.shape[-1]), True)
    for axis, size, x, tap in zip(op.along, op.size, own, taps):
        keys.append(axis.first(x, size, np.minimum, np.maximum) + tap * axis.dilation)
        if axis.causal:
            counts &= (keys[-1] >= 0) & (keys[-1] <= x)
    return np.ravel_multi_index(tuple(np.where(counts, keys, own)), op.size), counts
