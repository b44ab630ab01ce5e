"""What the CUDA schedules share: sizing a block's tile, and giving each thread several of its elements."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tvmpatch.core.dtypes import DTYPES, real_type
from tvmpatch.core.geometry import Dim
from tvmpatch.core.op import Op

from ..primitives import BlockEach, InFlight, Primitive, ThreadEach
from ..space import Loop, Loops, Space, ceil_div, divisor, even_tile, sized
from .hardware import VECTOR_BYTES, WARP

Tile = dict[str, int]  # A block's tile has this size along each axis.


def real_size(op: Op) -> int:
    """The bytes of a number of the type that sums are computed in."""
    return DTYPES[real_type(op.dtype)].size


def real_lanes(op: Op) -> int:
    """How many numbers of the type that sums are computed in fit in one access."""
    return VECTOR_BYTES // real_size(op)


def grown(
    tile: Tile, extents: Mapping[str, Dim], steps: Iterable[tuple[str, int]], fits: Callable[[Tile], bool]
) -> Tile:
    """Double each of those axes in turn, up to its limit and while the tile `fits`."""
    for name, limit in steps:
        size = tile[name]
        while size < min(sized(extents[name], 32), limit):
            size *= 2
            larger = tile | {name: even_tile(extents[name], size)}
            if not fits(larger):
                break
            tile = larger
    return tile


def are_enough(space: Space, tile: Tile, extents: Mapping[str, Dim]) -> bool:
    """Whether one image has enough such tiles. A dynamic size is taken to be small, as only then do they matter."""
    counts = (ceil_div(sized(extent, 32), tile.get(name, 1)) for name, extent in extents.items() if name != "n")
    return math.prod(counts) >= space.least_tasks


def block_each(space: Space, loops: Loops, tile: Tile, threads: int) -> tuple[Loop, Loops]:
    """Give each tile a block. This gives the last loop over blocks, and the loops within a tile."""
    blocks, inner = [], {}
    for name, loop in loops.items():
        if name in tile:
            loop, inner[name] = space.sch.split(loop, [None, tile[name]])
        blocks.append(loop)
    space.sch.reorder(*blocks, *inner.values())
    space.parallel(*blocks)
    space.mark(blocks[0], BlockEach(threads))
    return blocks[-1], inner


def thread_each(
    space: Space,
    loops: Sequence[Loop],
    threads: int,
    most: int = 1,
    lanes: Sequence[Loop] = (),
    only_copies: bool = False,
) -> Loop:
    """Have the whole grid's threads share `loops`, as a block's do in `spread`."""
    each_block = math.prod(sized(space.extent(loop), 32) for loop in loops[1:]) // space.least_tasks
    if space.least_tasks > 1 and each_block < threads * most:
        threads = min(threads, 2 * WARP)
        most = min(most, each_block // threads)
    marks = [ThreadEach(threads), InFlight()] if only_copies else [ThreadEach(threads)]
    return _spread(space, loops, marks, most, 2 * WARP, lanes)


def spread(space: Space, loops: Sequence[Loop], threads: int, most: int = 16, lanes: Sequence[Loop] = ()) -> Loop:
    """A block's threads share `loops`, with neighbours in the last side by side. Each takes up to `most` iterations of
    the first ones, unrolled: those lie at fixed distances, and so share their index arithmetic and bounds tests.
    Gives the loop of which an iteration is a box of one thread's elements."""
    return _spread(space, loops, [], most, threads, lanes)


def stage_in_shared(space: Space, stage: str, loop: Loop, threads: int) -> None:
    """A block's threads fill a tile of `stage` together. The padding stage itself is the tile, so its readers test no
    bounds."""
    loops = space.place(stage, loop, "shared")
    if space.op.channels_last and "g" in loops and "c" in loops:
        loops["c"] = loops.pop("c")
    _spread(space, list(loops.values()), [InFlight()], 32, threads)


def threads_for(elements: int, most: int) -> int:
    """The threads that each have 8 loads in flight while they copy so many elements."""
    return min(max(elements // 8 // WARP, 1) * WARP, most)


def _spread(
    space: Space, loops: Sequence[Loop], marks: Sequence[Primitive], most: int, least: int, lanes: Sequence[Loop] = ()
) -> Loop:
    """Leave enough tasks for most of `least` threads. A thread's own iterations are adjacent, unless a warp needs those
    to coalesce its accesses."""
    sch = space.sch
    extents = [space.extent(loop) for loop in loops]
    tasks, strided, adjacent = [], [], []
    most = min(most, math.prod(map(sized, extents)) * 4 // (3 * least))
    for i, (loop, extent) in enumerate(zip(loops, extents)):
        rest = math.prod(map(sized, extents[i + 1 :]))
        count = 1 if extent is None else divisor(extent, min(most, extent * rest // WARP))
        if count > 1 and rest >= WARP:
            loop, own = sch.split(loop, [None, count])
            adjacent.append(own)
        elif count > 1:
            own, loop = sch.split(loop, [count, None])
            strided.append(own)
        most = max(most // count, 1)
        tasks.append(loop)
    sch.reorder(*tasks, *strided, *adjacent, *lanes)
    space.parallel(*tasks)
    space.unroll(*strided, *adjacent)
    for mark in marks:
        space.mark(tasks[0], mark)
    return [*tasks, *strided][-1]
