"""Laying out tiles in shared memory so that a warp's threads meet in no bank.

The indices of some warps are worked out for every access. Then the gaps after each axis are tried in turn, with and
without an axis sorted by its remainders, which makes a strided read dense.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import tirx

from tvmpatch.lowering.nests import accesses, find_loop, found_in, last_store, loops_in, nest
from tvmpatch.lowering.tiles import reshaped
from tvmpatch.schedules.primitives import GatherLanes, Interleaved, OwnBarriers, Tasks, WideReads

from .wide import is_shared

BANKS, LIMIT = 32, 48 * 1024  # Every GPU gives a block so many bytes unasked.
WARPS = 32  # So many are looked at for each access.
OPERATIONS: dict[type, Callable[..., Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: lambda a, b: a // np.maximum(b, 1),
    tirx.FloorMod: lambda a, b: a % np.maximum(b, 1),
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
}


class Layout(NamedTuple):
    """Where a tile's elements lie in shared memory."""

    shape: tuple[int, ...]
    axis: int  # This axis is stored as its remainder by `phases`, and then its quotient.
    phases: int
    gaps: tuple[int, ...]  # So many elements follow each step along each axis, of which there is now one more.

    @property
    def strides(self) -> list[int]:
        """The size comes first."""
        extent = self.shape[self.axis]
        extents = [*self.shape[: self.axis], self.phases, -(-extent // self.phases), *self.shape[self.axis + 1 :]]
        strides = [1]
        for extent, gap in zip(reversed(extents), reversed(self.gaps)):
            strides[0] += gap
            strides.insert(0, strides[0] * extent)
        return strides

    def flat(self, indices: Any) -> list[Any]:
        index = indices[self.axis]
        split = [*indices[: self.axis], index % self.phases, index // self.phases, *indices[self.axis + 1 :]]
        return [sum(each * stride for each, stride in zip(split, self.strides[1:]))]


def dense(shape: tuple[int, ...]) -> Layout:
    return Layout(shape, 0, 1, (0,) * (len(shape) + 1))


def lay_out(body: tirx.Stmt) -> tirx.Stmt:
    if find_loop(body, OwnBarriers):
        return body
    tiles = [each.buffer for each in found_in(body, tirx.AllocBuffer) if is_shared(each.buffer)]
    shapes = [tuple(map(int, tile.shape)) for tile in tiles]
    sizes = [math.prod(shape) * tile.dtype.bits // 8 + 64 for tile, shape in zip(tiles, shapes)]
    for tile, shape, size in zip(tiles, shapes, sizes):
        room = (LIMIT - sum(sizes)) * size // sum(sizes)
        layout = _for_vectors(tile, shape) if _has_vectors(body, tile) else best(body, tile, shape, room)
        for loop in loops_in(body):
            if Interleaved.marks(loop) and last_store(loop).buffer.same_as(tile):
                layout = _interleaved(tile, shape, Interleaved.of(loop).rows)
        body = reshaped(body, tile, layout.strides[:1], layout.flat)
    return body


def _has_vectors(body: tirx.Stmt, tile: Any) -> bool:
    marks = {tirx.BufferStore: GatherLanes, tvm.ir.TensorLoad: WideReads}
    return any(marks[type(each)].marks(loop) for loop in loops_in(body) for each in accesses(loop, tile))


def _for_vectors(tile: Any, shape: tuple[int, ...]) -> Layout:
    """Each row starts at a multiple of 16 bytes. Neighbouring vectors then fill the banks evenly."""
    if len(shape) > 2 and shape[-1] * tile.dtype.bits == 128:  # A row is one vector, so threads are whole rows apart.
        return Layout(shape, 0, 1, (*(0 for _ in shape[2:]), 0 if shape[-2] % 2 else shape[-1], 0, 0))
    return Layout(shape, 0, 1, (*(0 for _ in shape[1:]), -shape[-1] % (128 // tile.dtype.bits), 0))


def _interleaved(tile: Any, shape: tuple[int, ...], rows: int) -> Layout:
    """The rows that a warp reads at once lie side by side, an odd number of vectors apart."""
    vector = 128 // tile.dtype.bits
    gap = 0 if shape[-1] // vector % 2 else vector
    return Layout(shape, len(shape) - 2, rows, (*(0 for _ in shape[1:]), gap, 0))


def _warps(body: tirx.Stmt, tile: Any) -> Iterator[np.ndarray]:
    """For each access, its indices by axis, warp and lane. The other loops' counters differ from warp to warp."""
    nests = [nest(loop) for loop in loops_in(body) if Tasks.marks(loop)]
    regions = [({each.loop_var: each.extent for each in loops}, inside) for loops, inside in nests]
    regions += [({each.node.var: each.value}, each.body) for each in found_in(body, tirx.AttrStmt)]
    seen: list[Any] = []
    for extents, inside in sorted(regions, key=lambda region: len(loops_in(region[1]))):  # The innermost comes first.
        fresh = [each for each in accesses(inside, tile) if not any(map(each.same_as, seen))]
        seen += fresh
        shape = [getattr(extent, "value", BANKS) for extent in extents.values()]
        warps = np.linspace(0, (math.prod(shape) - 1) // 32, WARPS).astype(int)
        threads = np.minimum(32 * warps[:, None] + np.arange(32), math.prod(shape) - 1)
        values = dict(zip((each.__chandle__() for each in extents), np.unravel_index(threads, shape)))
        for each in loops_in(inside):
            values[each.loop_var.__chandle__()] = np.arange(WARPS)[:, None] % getattr(each.extent, "value", 2)
        yield from (np.stack([_evaluate(index, values) + 0 * threads for index in each.indices]) for each in fresh)


def _evaluate(index: Any, values: dict[int, Any]) -> Any:
    if type(index) in OPERATIONS:
        return OPERATIONS[type(index)](_evaluate(index.a, values), _evaluate(index.b, values))
    return index.value if isinstance(index, tirx.IntImm) else values.get(index.__chandle__(), 0)


def best(body: tirx.Stmt, tile: Any, shape: tuple[int, ...], room: int) -> Layout:
    """It may take `room` bytes more than the tile's elements."""
    warps = list(_warps(body, tile))
    size = tile.dtype.bits // 8
    indices = np.concatenate(warps, 1)
    nbytes = math.prod(shape) * size
    most = nbytes + min(nbytes // 2 + 256, max(room, 0))

    def cost(layout: Layout) -> float:
        return _conflicts(layout.flat(indices)[0] * size, size) if layout.strides[0] * size <= most else math.inf

    def with_gaps(layout: Layout) -> Layout:
        axes = [i for i, (a, b) in enumerate(zip(layout.strides, layout.strides[1:-1])) if a > b]
        for axis in list(reversed(axes)) * 2:
            if cost(layout) > 1:
                gaps = range(0, BANKS * max(4 // size, 1), max(4 // size, 1))
                tried = (layout._replace(gaps=(*layout.gaps[:axis], gap, *layout.gaps[axis + 1 :])) for gap in gaps)
                layout = min(tried, key=cost)
        return layout

    plain = dense(shape)
    steps = {(i, _usual_step(each)) for access in warps for i, each in enumerate(access)}
    split = [plain._replace(axis=axis, phases=step) for axis, step in sorted(steps) if step > 1]
    return min(map(with_gaps, [plain, *split]), key=cost)


def _usual_step(indices: np.ndarray) -> int:
    steps = np.diff(indices).ravel()
    return int(np.bincount(steps[steps > 0], minlength=1).argmax())


def _conflicts(addresses: np.ndarray, size: int) -> float:
    """The mean square of the turns that a warp needs; more than two count for much more."""
    words = np.sort(addresses.reshape(-1, 32 * 4 // max(size, 4)) // 4)
    distinct = np.diff(words, prepend=words[:, :1] - 1) > 0
    banks = (words % BANKS + BANKS * np.arange(len(words))[:, None])[distinct]
    turns = np.bincount(banks, minlength=BANKS * len(words)).reshape(-1, BANKS).max(1)
    penalty = 4 if turns.max() > 2 else 0
    return float(np.mean(turns**2) + penalty)
