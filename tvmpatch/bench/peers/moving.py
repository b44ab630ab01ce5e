"""The peers of the windows that move. They are PyTorch's, and for the functions themselves, not their gradients."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...frontends.base import Array
from .steps import Peer, Step, Way, arranged, chain, dense, library, reshaped

MOST_STORED = 2**28  # elements of a peer that keeps all pairs
TILES = 16, 64  # the queries that attend together; which is faster depends on the window


def sampling(w: Any, device: str | None) -> Iterator[Way]:
    if not _suits(w, "values", device):
        return
    images, read = _by_group(w.slots[1], device), _reader(w, device)
    places = chain(reshaped(-1, w.taps, len(w.size), w.points), lambda x: x.transpose(2, 3))
    axes = {"n": w.batch, "g": w.groups, "c": w.channels} | ({} if w.reduced else {"k": w.taps}) | {"q": w.points}
    summed: Step = (lambda x: x.sum(2)) if w.reduced and w.taps > 1 else None
    outward = chain(summed, reshaped(*axes.values()), arranged(axes, w.output.axes, device), dense(device))

    def peer(image: Array, *others: Array) -> Array:
        taps = read(images(image), places(others[-1]))
        return outward(taps * others[0].view(-1, 1, w.taps, w.points) if w.weighted else taps)

    yield Way("PyTorch grid_sample", peer, "torch.compile")


def looking_up(w: Any, device: str | None) -> Iterator[Way]:
    if not _suits(w, "costs", device):
        return
    first, second, read = _by_group(w.slots[1], device), _by_group(w.slots[2], device), _reader(w, device)
    ranges = (range(start, start + step * count, step) for start, step, count in w.shifts)
    shifts = library(device).tensor([*itertools.product(*ranges)], device=device)[:, None]
    outward = chain((lambda x: x / w.channels) if w.normalize else None, reshaped(*w.output.shape), dense(device))

    def around(centres: Array) -> Array:
        """By group, shift and query."""
        return centres.mT.repeat_interleave(w.groups, 0)[:, None] + shifts

    def sampled(a: Array, b: Array, centres: Array) -> Array:
        return outward((first(a)[:, :, None] * read(second(b), around(centres))).sum(1))

    def all_pairs(a: Array, b: Array, centres: Array) -> Array:
        volume = (first(a).mT @ second(b).flatten(2)).view(-1, 1, *w.size)
        places = around(centres).transpose(1, 2).reshape(len(volume), 1, -1, len(w.size))
        return outward(read(volume, places).view(-1, w.points, len(shifts)).mT)

    yield Way("PyTorch grid_sample", sampled, "torch.compile")
    if w.batch * w.groups * w.points * math.prod(w.size) <= MOST_STORED:
        yield Way("PyTorch all pairs", all_pairs)


def attending(w: Any, device: str | None) -> Iterator[Way]:
    if not device or w.result != "mixed" or w.moving:
        return
    torch, scale = library(device), float(w.scale)
    keys, counts = (torch.tensor(each, device=device) for each in _neighbours(w))
    causal = not counts.all()

    def by_head(attend: Peer) -> Peer:
        def peer(*arrays: Array) -> Array:
            value, query, key = (x.view(w.output.shape).transpose(1, 2) for x in arrays)
            return attend(query, key, value).transpose(1, 2).contiguous()

        return peer

    def gathered(query: Array, *others: Array) -> Array:
        key, value = (x.index_select(2, keys.flatten()).unflatten(2, keys.shape) for x in others)
        scores = query[:, :, :, None] * scale @ key.mT
        return ((scores.masked_fill(~counts[:, None], -math.inf) if causal else scores).softmax(-1) @ value)[:, :, :, 0]

    yield Way("PyTorch gathered", by_head(gathered), "torch.compile")
    if w.points**2 <= MOST_STORED:
        mask = torch.zeros(w.points, w.points, dtype=torch.bool, device=device).scatter_(1, keys, True)
        attend = torch.nn.functional.scaled_dot_product_attention
        yield Way("PyTorch masked", by_head(lambda *arrays: attend(*arrays, attn_mask=mask, scale=scale)))
    for queries in TILES:
        yield Way(f"PyTorch tiles of {queries}", _by_tiles(w, device, queries), f"torch.compile tiles of {queries}")


def _by_tiles(w: Any, device: str, queries: int) -> Peer:
    """Dense attention of each tile of about that many queries to all the keys that any of them sees, under a mask."""
    torch, (keys, _) = library(device), _neighbours(w)
    tiles = _tiles(w, round(queries ** (1 / len(w.size))))
    boxes = [np.unique(keys[tile]) for tile in tiles]
    length, box_length = max(map(len, tiles)), max(map(len, boxes))
    own = np.stack([np.resize(tile, length) for tile in tiles])  # a short one is filled with repeats
    seen = np.stack([np.resize(box, box_length) for box in boxes])
    mask = np.full((len(tiles), 1, length, box_length), -np.inf)
    for i, box in enumerate(boxes):
        np.put_along_axis(mask[i, 0], np.searchsorted(box, keys[own[i]]), 0, 1)
    places = np.unique(own, return_index=True)[1]  # of each query, among the tiles
    bias = torch.tensor(mask, dtype=getattr(torch, w.dtype), device=device).repeat(w.batch, 1, 1, 1)
    images = np.arange(w.batch)[:, None]  # PyTorch gathers fastest along the first axis, so the images lie end to end
    rows = own.ravel() + images * w.points, seen.ravel() + images * w.points, places + images * own.size
    own, seen, places = (torch.tensor(each.ravel(), device=device) for each in rows)
    width = w.groups * w.channels

    def cut(x: Array, pixels: Array) -> Array:
        return x.view(-1, width).index_select(0, pixels).view(len(bias), -1, w.groups, w.channels).transpose(1, 2)

    def peer(value: Array, query: Array, key: Array) -> Array:
        attend = torch.nn.functional.scaled_dot_product_attention
        mixed = attend(cut(query, own), cut(key, seen), cut(value, seen), attn_mask=bias, scale=float(w.scale))
        return mixed.transpose(1, 2).reshape(-1, width).index_select(0, places).view(w.output.shape)

    return peer


def _tiles(w: Any, side: int) -> list[np.ndarray]:
    """The queries of each tile. Along an axis they are a dilation apart, as those share their keys."""
    numbers = np.arange(w.points).reshape(w.size)
    pieces = []
    for axis, size in zip(w.along, w.size):
        lines = [np.arange(phase, size, axis.dilation) for phase in range(axis.dilation)]
        pieces.append([piece for line in lines for piece in np.array_split(line, -(-len(line) // side))])
    return [numbers[np.ix_(*each)].ravel() for each in itertools.product(*pieces)]


def _suits(w: Any, result: str, device: str | None) -> bool:
    """`grid_sample` takes its positions in the image's type, and here it would reflect about other lines."""
    return bool(device) and w.pad_mode != "reflect" and (w.result, w.directions, w.precision) == (result, 0, w.dtype)


def _by_group(buffer: Any, device: str | None) -> Peer:
    """To `(N*G, C, ...)`."""
    axes = {name: buffer.axes[name] for name in "ngc"} | buffer.axes
    return chain(arranged(buffer.axes, axes, device), reshaped(-1, *[*axes.values()][2:]))


def _reader(w: Any, device: str | None) -> Peer:
    """From `(B, C, *size)` and pixels `(B, K, Q, rank)` to `(B, C, K, Q)`."""
    torch, rank, mode = library(device), len(w.size), "zeros" if w.pad_mode == "zeros" else "border"
    size, functional = torch.tensor(w.size, device=device), torch.nn.functional

    def read(image: Array, places: Array) -> Array:
        grid = ((2 * places + 1) / size - 1).flip(-1)
        if rank == 1:
            image, grid = image[:, :, None], functional.pad(grid, (0, 1))
        taps = functional.grid_sample(image, grid[:, None] if rank == 3 else grid, "bilinear", mode, False)
        return taps[:, :, 0] if rank == 3 else taps

    return read


def _neighbours(w: Any) -> tuple[np.ndarray, np.ndarray]:
    """By query and tap: the key, and whether it counts. One that does not is the query's own, which does."""
    own = np.indices(w.size).reshape(len(w.size), -1, 1)
    taps = np.indices([*w.taps.values()]).reshape(len(w.size), 1, -1)
    keys, counts = [], np.full((w.points, taps.shape[-1]), True)
    for axis, size, x, tap in zip(w.along, w.size, own, taps):
        keys.append(axis.first(x, size, np.minimum, np.maximum) + tap * axis.dilation)
        if axis.causal:
            counts &= (keys[-1] >= 0) & (keys[-1] <= x)
    return np.ravel_multi_index(tuple(np.where(counts, keys, own)), w.size), counts
