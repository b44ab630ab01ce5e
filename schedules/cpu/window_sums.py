"""Placing the separable sums of `tvmpatch.ops.parts.window_sums` on a CPU."""

from tvmpatch.ops.parts.roles import Role

from ..correlation import window_stages
from ..space import Loop, Space
from .common import evenly, real_lanes, vectorize


def place_window_sums(space: Space, vector: Loop, band: Loop, shift: Loop) -> None:
    """The last sum is done beside each `vector` of its reader. The others each fill a tile for every `shift`, or for
    every `band` of rows if no later one reads across rows."""
    sch = space.sch
    lanes = real_lanes(space)
    *earlier, last = window_stages(space)
    sch.compute_inline(last)
    space.accumulate(space.parts_of(last)[0], vector, ["k"], 16)
    for stage in reversed(earlier):
        *leading, rows, columns = space.place(stage, band if _is_read_along_rows(space, stage) else shift).values()
        sch.storage_align(stage, 0, len(leading), lanes, 0)
        blocks, rows = evenly(space, rows, 4)  # A few rows share their loads, and their additions need not wait.
        sch.reorder(blocks, columns, rows)
        vectorize(space, [columns], lanes)
        space.unroll(rows)
        space.accumulate(space.parts_of(stage)[0], columns, ["k"], 16)


def _is_read_along_rows(space: Space, stage: str) -> bool:
    last = len(space.op.axes) - 1
    return space.attribute(stage, "along") == (last if space.role(stage) == Role.BLOCK_SUMS else last - 1)
