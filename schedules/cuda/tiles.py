"""The tiling that `cost_volume` and `aggregate` share on a GPU.

A block has a tile of the result. Each of its threads sums a few adjacent pixels in registers, and reads their inputs
from shared memory as one vector.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..primitives import GatherLanes, WideReads
from ..space import Loop, Loops, Space, ceil_div, even_tile, sized
from .common import Tile, block_each, real_lanes, spread


class Share(NamedTuple):
    """How one axis of a block's tile is shared out."""

    threads: int
    elements: int = 1  # Each thread has so many.


Split = dict[str, Share]  # The keys are the tile's axes.


def pixel_split(space: Space, kind: str, adjacent: bool, columns: int = 32) -> Split:
    """Share out the last two axes of that kind. Eight threads read a vector each along a row, which is all the banks of
    shared memory once. A thread has several pixels only if they may be `adjacent`."""
    extents = space.op.along(kind)
    lanes = real_lanes(space.op)
    *leading, last = extents
    pixels = 1
    if adjacent:  # With far shifts, a thread needs more pixels for those shifts to share any.
        pixels = space.choose("pixels", 2 * lanes if abs(space.op.axes[-1].step) > 2 else lanes, [1, lanes, 2 * lanes])
    columns = space.choose("columns", columns if leading else 128, [32, 64, 128])
    columns = even_tile(ceil_div(extents[last], 32), columns // 32) * 32
    folding = 2 if sized(extents[last]) <= 16 else 1  # A narrow image gets half the columns, and twice the rows.
    split = {last: Share(max(columns // folding // pixels, 1), pixels)}
    if not leading:
        return split
    rows = even_tile(extents[leading[-1]], folding * space.choose("rows", 4, [2, 8]))
    return {leading[-1]: Share(rows)} | split


def tile_of(split: Split) -> Tile:
    return {name: share.threads * share.elements for name, share in split.items()}


def threads_of(split: Split) -> int:
    return math.prod(share.threads for share in split.values())


def with_half_the_threads(split: Split, name: str, extent: int | None) -> Split:
    """A smaller tile, for when the last one does not fit."""
    threads, elements = split[name]
    return split | {name: Share(even_tile(ceil_div(extent, elements), ceil_div(threads, 2)), elements)}


def with_half_the_elements(split: Split, name: str, extent: int | None) -> Split:
    threads, elements = split[name]
    return split | {name: Share(threads, even_tile(ceil_div(extent, threads), ceil_div(elements, 2)))}


def stores_directly(space: Space, split: Split) -> bool:
    """Whether a thread's pixels are a vector of the result. Otherwise the sums go through shared memory."""
    name, (_, pixels) = list(split.items())[-1]
    last, extent = list(space.op.output.axes.items())[-1]
    is_a_vector = extent is not None and extent % pixels == 0 and pixels <= real_lanes(space.op)
    return name == last and (pixels == 1 or is_a_vector)


def in_registers(space: Space, split: Split, slices: int = 1) -> tuple[str, Loops, int]:
    """Lay out the blocks and their threads, of which `slices` share each sum over the channels.

    This gives the stage that a thread sums, its loops, and the number of threads.
    """
    sch = space.sch
    stage = "sums"
    threads = threads_of(split) * slices
    block, loops = block_each(space, space.loops("out"), tile_of(split), threads)
    axes = [name for name in space.loops(stage) if name not in space.summed(stage)]
    if slices > 1:
        _, across = sch.split(space.loops(stage)["c"], [None, slices])
        stage = sch.get(sch.rfactor(across, 0)).name_hint
        storing = spread(space, list(loops.values()), threads)
        space.accumulate("sums", storing, space.summed("sums"))
        loops = dict(zip(["slice", *axes], space.hold(stage, block, "shared").values()))
        split = {"slice": Share(slices)} | split
    elif not stores_directly(space, split):
        spread(space, list(loops.values()), threads)
        loops = dict(zip(axes, space.hold(stage, block, "shared").values()))
    return stage, space.place(stage, _bind_threads(space, loops, split), "local"), threads


def _bind_threads(space: Space, loops: Loops, split: Split) -> Loop:
    """Each thread stores its own elements, a vector at a time. This gives the loop over threads."""
    sch = space.sch
    outer, inner = zip(*(sch.split(loops[name], list(share)) for name, share in split.items()))
    sch.reorder(*(loop for name, loop in loops.items() if name not in split), *outer, *inner)
    thread = sch.fuse(*outer)
    sch.bind(thread, "threadIdx.x")
    rest, vector = sch.split(inner[-1], [None, min(space.extent(inner[-1]) or 1, real_lanes(space.op))])
    space.unroll(*inner[:-1], rest)
    if space.extent(vector) != 1:
        sch.vectorize(vector)
        space.mark(vector, GatherLanes())
    return thread


def sum_in_order(
    space: Space, stage: str, rolled: Sequence[Loop], unrolled: Sequence[Loop], reads_vectors: bool
) -> None:
    """Order a thread's sum, with the `unrolled` loops innermost so that it stays in registers."""
    space.sch.reorder(*rolled, *unrolled)
    space.unroll(*unrolled)
    if reads_vectors:
        space.mark(rolled[-1], WideReads())
    space.sch.decompose_reduction(stage, rolled[0])
