"""The direct `cost_volume` on a CPU.

Shifts that fall wholly in the padding are not skipped: an infinity times the padding would then be NaN or 0 by
schedule. The result is not streamed, as writing each plane in long runs is faster.
"""

from typing import Any

from ..primitives import Aligned, Phases, Prefetch, Skew, TileRows
from ..space import Loop, Space, even_tile
from .common import real_lanes, vectorize
from .tiles import pack_inputs, pixel_tiles


def register_tiles(space: Space) -> None:
    """A tile of rows by horizontal shifts stays in registers while the channels stream past. Each row is at another
    vertical shift, so that they all need the same row of the second image, and each load feeds several multiply-adds.
    """
    op = space.op
    sch = space.sch
    lanes = real_lanes(space)
    loops = space.loops("out")
    rank = len(op.axes)
    rows, skew_gap = _rows(space)
    narrower = space.choose("narrower", 2 if _overlap_down(op) else 1, [1, 2])
    most_shifts = (space.target.registers - 4) // rows // narrower

    tiles = pixel_tiles(space, loops, "o", rows * (abs(skew_gap) or 1), lanes)
    shifts_down = [loops[f"s{i}"] for i in range(rank - 1)]
    blocks, across = sch.split(loops[f"s{rank - 1}"], [None, even_tile(op.axes[-1].shifts, most_shifts)])
    if space.choose("shifts_outside", 1, [0]):  # Each plane of the result is then written in long runs.
        middle = [*shifts_down, blocks, tiles.columns]
    else:
        middle = [tiles.columns, *shifts_down, blocks]
    sch.reorder(*tiles.tasks, *middle, tiles.lanes, across, *tiles.registers)
    space.parallel(*tiles.tasks)
    _vectorize(space, tiles.lanes, is_skewed=bool(skew_gap))
    space.unroll(across, *tiles.registers)
    sums = space.accumulate("sums", tiles.lanes, [f"k{rank - 2}"] if _overlap_down(op) else [], 16)
    if skew_gap:
        space.mark(shifts_down[-1], Phases(abs(skew_gap)))
        space.mark(shifts_down[-1], Skew(rising=skew_gap > 0))
        for loop in (*tiles.registers, sums[f"o{rank - 2}"]):
            space.mark(loop, TileRows())
    pack_inputs(space, tiles, lanes)


def _overlap_down(op: Any) -> bool:
    """Whether the windows of neighbouring rows overlap. Those rows then share whole terms, and need no skewing."""
    return len(op.axes) > 1 and op.axes[-2].kernel > op.axes[-2].stride


def _rows(space: Space) -> tuple[int, int]:
    """The rows of a register tile, and their `_sharing_gap` if they are skewed against the shifts, or else 0."""
    op = space.op
    if len(op.axes) == 1:
        return 1, 0
    if _overlap_down(op):
        return space.choose("rows", 4, [1, 2, 3, 4]), 0
    gap = _sharing_gap(op)
    most = 3 if space.target.registers > 16 else 2
    rows = space.choose("rows", most if gap else 1, [1, 2, 3, 4])
    return rows, gap if 1 < rows <= op.axes[-2].shifts else 0


def _sharing_gap(op: Any) -> int:
    """How many rows apart two windows are that meet the same row at neighbouring shifts. It is negative if the shifts
    fall, and 0 if no such windows are near."""
    down = op.axes[-2]
    if down.shifts < 3 or down.step % down.stride:
        return 0
    gap = down.step // down.stride
    return gap if abs(gap) <= 4 else 0


def _vectorize(space: Space, loop: Loop, is_skewed: bool) -> None:
    lanes = real_lanes(space)
    vectorize(space, [loop], lanes)
    shuffles_pay = not is_skewed and space.op.axes[-1].kernel == 1 and lanes > 8
    if space.choose("aligned", int(shuffles_pay), [0, 1]):
        space.mark(loop, Aligned())
    ahead = 1 if space.target.prefetch_level > 1 else 0  # L1 is kept for the tiles.
    space.mark(loop, Prefetch(lanes * space.choose("vectors_ahead", ahead, [0, 1, 2])))
