"""A tile of rows by horizontal shifts stays in registers while the channels stream past. Each row is at another
vertical shift, so that they all need the same row of the second image, and each load feeds several multiply-adds.

Shifts that fall wholly in the padding are not skipped: an infinity times the padding would be NaN or 0 by schedule.
The result is not streamed, as writing each plane in long runs is faster.
"""

from ..primitives import Aligned, Phases, Prefetch, Rows, Skew
from ..space import Space, even_tile
from .common import real_lanes, vectorize
from .tiles import pack_inputs, pixel_tiles


def cost_volume(space: Space) -> None:
    w, sch, lanes = space.op, space.sch, real_lanes(space)
    loops, rank = space.loops("out"), len(w.axes)
    overlapping = rank > 1 and w.axes[-2].kernel > w.axes[-2].stride  # then neighbouring rows share whole terms
    gap = 0 if overlapping else _sharing_gap(space)
    sharing = 4 if overlapping else (3 if space.target.registers > 16 else 2) if gap else 1
    rows = space.choose("rows", sharing, [1, 2, 3, 4]) if rank > 1 else 1
    skewed = gap and 1 < rows <= w.axes[-2].shifts
    room = (space.target.registers - 4) // rows // space.choose("narrower", 1 + overlapping, [1, 2])

    tiles = pixel_tiles(space, loops, "o", rows * abs(gap) if skewed else rows, lanes)
    shifts = [loops[f"s{i}"] for i in range(rank - 1)]
    blocks, across = sch.split(loops[f"s{rank - 1}"], [None, even_tile(w.axes[-1].shifts, room)])
    outside = space.choose("shifts_outside", 1, [0])  # so that each plane of the result is written in long runs
    middle = [*shifts, blocks, tiles.columns] if outside else [tiles.columns, *shifts, blocks]
    sch.reorder(*tiles.tasks, *middle, tiles.lanes, across, *tiles.registers)
    space.parallel(*tiles.tasks)
    vectorize(space, [tiles.lanes], lanes)
    if space.choose("aligned", int(not skewed and w.axes[-1].kernel == 1 and lanes > 8), [0, 1]):
        space.mark(tiles.lanes, Aligned())
    ahead = int(space.target.prefetch_level > 1)  # L1 is for the tiles
    space.mark(tiles.lanes, Prefetch(lanes * space.choose("vectors_ahead", ahead, [0, 1, 2])))
    space.unroll(across, *tiles.registers)
    sums = space.accumulate("sums", tiles.lanes, [f"k{rank - 2}"] if overlapping else [], 16)
    if skewed:
        space.mark(shifts[-1], Phases(abs(gap)))
        space.mark(shifts[-1], Skew(gap > 0))
        for loop in (*tiles.registers, sums[f"o{rank - 2}"]):
            space.mark(loop, Rows())
    pack_inputs(space, tiles, lanes)


def _sharing_gap(space: Space) -> int:
    """How many rows apart two windows are that meet the same row at neighbouring shifts, negative if those fall;
    0 if none are near."""
    axes = space.op.axes
    if len(axes) < 2 or axes[-2].shifts < 3 or axes[-2].step % axes[-2].stride:
        return 0
    gap = axes[-2].step // axes[-2].stride
    return gap if abs(gap) <= 4 else 0
