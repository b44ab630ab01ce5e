"""A tile of channels by rows stays in registers while the shifts stream past. The channels share each weight, and
with the vertical shifts unrolled, the rows share their loads of the values."""

from ..primitives import Aligned
from ..space import Space, even_tile
from .common import pack, real_lanes, vectorize
from .tiles import pack_inputs, pixel_tiles


def aggregate(space: Space) -> None:
    w, sch, lanes = space.op, space.sch, real_lanes(space)
    loops, rank = space.loops("out"), len(w.axes)
    budget = space.target.registers * 3 // 4
    shared = rank > 1 and 2 < w.axes[-2].shifts <= 11 and abs(w.axes[-2].step) == 1
    rows = space.choose("rows", 3 if shared else 2, [1, 2, 3, 4, 6]) if rank > 1 else 1
    channels = min(space.choose("channels", 4 if shared else 8, [1, 2, 3, 4, 6, 8, 12]), budget // rows)

    tiles = pixel_tiles(space, loops, "x", rows, lanes)
    blocks, inner = sch.split(loops["c"], [None, even_tile(w.channels // w.groups, channels)])
    middle = [blocks, tiles.columns] if space.choose("channels_outside", 1, [0]) else [tiles.columns, blocks]
    sch.reorder(*tiles.tasks, *middle, tiles.lanes, inner, *tiles.registers)
    space.parallel(*tiles.tasks)
    vectorize(space, [tiles.lanes], lanes)
    if space.choose("aligned", 0, [1]):
        space.mark(tiles.lanes, Aligned())
    space.unroll(inner, *tiles.registers)
    unrolled = rank > 1 and space.choose("unroll", int(shared), [0, 1])
    space.accumulate("sums", tiles.lanes, [f"s{rank - 2}"] if unrolled else [], 11)
    pack_inputs(space, tiles, lanes)

    # The weights are read once per block of channels, so they are worth a dense copy too.
    near = tiles.tasks[-1] if middle[0] is blocks else tiles.columns
    if all(axis.kernel == axis.stride == 1 for axis in w.axes):
        pack(space, "spread", near, lanes, lanes * space.choose("vectors_ahead", 1, [0, 2]))
    else:
        vectorize(space, [space.place("spread", near)[f"x{rank - 1}"]], lanes)
