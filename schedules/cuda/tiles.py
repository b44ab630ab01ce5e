"""What `cost_volume` and `aggregate` share: each thread sums a few adjacent pixels in registers, and reads them from
shared memory as one vector."""

import math
from collections.abc import Sequence

from ..primitives import GatherLanes, WideReads
from ..space import Loop, Loops, Space, even_tile, sized
from .common import Tile, block_each, real_size, spread

Split = dict[str, tuple[int, int]]  # along each axis of a block's tile: its threads, and the elements of each


def pixel_split(space: Space, letter: str, adjacent: bool, columns: int = 32) -> Split:
    """Eight threads read a vector each along a row, which is all the banks once."""
    extents, lanes = space.op.along(letter), 16 // real_size(space.op)
    *leading, last = extents
    far = abs(space.op.axes[-1].step) > 2  # then fewer pixels would share nothing between shifts
    pixels = space.choose("pixels", lanes * (1 + far), [1, lanes, 2 * lanes]) if adjacent else 1
    columns = space.choose("columns", columns if leading else 128, [32, 64, 128])
    columns = even_tile(extents[last] and -(-extents[last] // 32), columns // 32) * 32
    narrow = 2 if sized(extents[last]) <= 16 else 1
    split = {last: (max(columns // narrow // pixels, 1), pixels)}
    if leading:
        split = {leading[-1]: (even_tile(extents[leading[-1]], narrow * space.choose("rows", 4, [2, 8])), 1)} | split
    return split


def tile_of(split: Split) -> Tile:
    return {name: threads * each for name, (threads, each) in split.items()}


def threads_of(split: Split) -> int:
    return math.prod(threads for threads, _ in split.values())


def halved(split: Split, name: str, extent: int | None, part: int = 0) -> Split:
    """With half the threads along that axis, or half the elements of each."""
    counts = list(split[name])
    counts[part] = even_tile(extent and -(-extent // counts[1 - part]), -(-counts[part] // 2))
    return split | {name: (counts[0], counts[1])}


def stores_directly(space: Space, split: Split) -> bool:
    """Whether a thread's pixels are a vector of the result. Otherwise the sums go through shared memory."""
    name, (_, pixels) = [*split.items()][-1]
    last, extent = [*space.op.output.axes.items()][-1]
    whole = extent is not None and extent % pixels == 0 and pixels * real_size(space.op) <= 16
    return name == last and (pixels == 1 or whole)


def in_registers(space: Space, split: Split, slices: int = 1) -> tuple[str, Loops, int]:
    """Lay out the blocks and their threads, of which `slices` share each sum over the channels. Gives the stage that a
    thread sums, its loops, and the number of threads."""
    sch, stage, threads = space.sch, "sums", threads_of(split) * slices
    block, loops = block_each(space, space.loops("out"), tile_of(split), threads)
    names = ["slice"] * (slices > 1) + [name for name in space.loops(stage) if name not in space.summed(stage)]
    if slices > 1:
        _, across = sch.split(space.loops(stage)["c"], [None, slices])
        stage = sch.get(sch.rfactor(across, 0)).name_hint
    if slices > 1 or not stores_directly(space, split):
        thread = spread(space, [*loops.values()], threads)
        if slices > 1:
            space.accumulate("sums", thread, space.summed("sums"))
        loops = dict(zip(names, space.hold(stage, block, "shared").values()))
        split = ({"slice": (slices, 1)} if slices > 1 else {}) | split
    outer, inner = zip(*(sch.split(loops[name], list(counts)) for name, counts in split.items()))
    sch.reorder(*(loop for name, loop in loops.items() if name not in split), *outer, *inner)
    sch.bind(thread := sch.fuse(*outer), "threadIdx.x")
    rest, vector = sch.split(inner[-1], [None, min(space.extent(inner[-1]) or 1, 16 // real_size(space.op))])
    space.unroll(*inner[:-1], rest)
    if space.extent(vector) != 1:
        sch.vectorize(vector)
        space.mark(vector, GatherLanes())
    return stage, space.place(stage, thread, "local"), threads


def sum_in_order(space: Space, stage: str, rolled: Sequence[Loop], unrolled: Sequence[Loop], wide: bool) -> None:
    space.sch.reorder(*rolled, *unrolled)
    space.unroll(*unrolled)
    if wide:
        space.mark(rolled[-1], WideReads())
    space.sch.decompose_reduction(stage, rolled[0])
