"""The stages of `ops.parts.boxes`."""

from ..space import Loop, Space
from .common import evenly, vectorize


def boxes(space: Space, vector: Loop, band: Loop, shift: Loop, lanes: int) -> None:
    """The last sum is done beside each `vector` of its reader. The others each fill a tile for every `shift`, or for
    every `band` of rows if no later one reads across rows."""
    sch, rank = space.sch, len(space.op.axes)
    *others, last = space.stages(*(f"{name}{i}" for i in range(rank) for name in ("blocks", "box")))
    sch.compute_inline(last)
    space.accumulate(f"{last}_sums", vector, ["k"], 16)
    for stage in reversed(others):
        near = stage in (f"box{rank - 2}", f"blocks{rank - 1}")
        *leading, rows, columns = space.place(stage, band if near else shift).values()
        sch.storage_align(stage, 0, len(leading), lanes, 0)
        blocks, rows = evenly(space, rows, 4)  # for the rows' shared loads, and for additions that need not wait
        sch.reorder(blocks, columns, rows)
        vectorize(space, [columns], lanes)
        space.unroll(rows)
        space.accumulate(f"{stage}_sums", columns, ["k"], 16)
