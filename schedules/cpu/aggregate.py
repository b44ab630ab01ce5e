"""A tile of channels by rows stays in registers while the shifts stream past. The channels share each weight. Each row
is at another vertical shift, so that the rows share their loads of the values."""

from ..primitives import Aligned, Phases, Prefetch, Rows, Skew, Transposed
from ..space import Loop, Space, even_tile
from .boxes import boxes
from .common import pack, real_lanes, vectorize
from .tiles import pack_inputs, pixel_tiles, stagger


def aggregate(space: Space) -> None:
    w, sch, lanes = space.op, space.sch, real_lanes(space)
    loops, rank = space.loops("out"), len(w.axes)
    budget = space.target.registers * 3 // 4
    step = w.axes[-2].step if rank > 1 and 2 < w.axes[-2].shifts <= 64 and abs(w.axes[-2].step) <= 4 else 0
    rows = space.choose("rows", 3 if step else 2, [1, 2, 3, 4, 6]) if rank > 1 else 1
    channels = min(space.choose("channels", 8, [1, 2, 3, 4, 6, 8, 12]), budget // rows)
    unrolled = rank > 1 and space.choose("unroll", 0, [1])
    skewed = step and not unrolled and 1 < rows <= w.axes[-2].shifts

    tiles = pixel_tiles(space, loops, "x", rows * abs(step) if skewed else rows, lanes)
    blocks, inner = sch.split(loops["c"], [None, even_tile(w.channels // w.groups, channels)])
    outside = space.choose("channels_outside", 0, [1])
    middle = [blocks, tiles.columns] if outside else [tiles.columns, blocks]
    sch.reorder(*tiles.tasks, *middle, tiles.lanes, *tiles.registers, inner)
    space.parallel(*tiles.tasks)
    vectorize(space, [tiles.lanes], lanes)
    if w.channels_last:
        space.mark(inner, Transposed())
    if space.choose("aligned", 0, [1]):
        space.mark(tiles.lanes, Aligned())
    ahead = int(space.target.prefetch_level > 1 and not w.channels_last)
    space.mark(tiles.lanes, Prefetch(lanes * space.choose("stores_ahead", ahead, [0, 1])))
    space.unroll(inner, *tiles.registers)
    down = [f"s{rank - 2}"] if unrolled or skewed else []
    sums = space.accumulate("sums", tiles.lanes, down, 11 if unrolled else 1, f"x{rank - 2}" if skewed else None)
    if skewed:
        space.mark(tiles.lanes, Phases(abs(step)))
        space.mark(sums[down[0]], Skew((step > 0) != w.transposed))
        space.mark(tiles.registers[0], Rows())
    pack_inputs(space, tiles, lanes, few=True)
    task = tiles.columns if tiles.are_huge and not outside else tiles.tasks[-1]
    _weights(space, task, lanes, space.extent(blocks) == 1)


def _weights(space: Space, task: Loop, lanes: int, once: bool) -> None:
    """Each block of channels reads them, from many planes, so they are worth a dense copy unless that is `once`."""
    w, last = space.op, len(space.op.axes) - 1
    if all(axis.kernel == axis.stride == 1 for axis in w.axes):
        near = lanes * space.choose("vectors_ahead", 0, [1, 2])
        if not space.choose("pack", int(not once), [0, 1]):
            space.sch.compute_inline("spread")
            return
        pack(
            space, "spread", task, lanes, near or space.step(0, f"s{last}", space.choose("shifts_ahead", 2, [0, 1, 4]))
        )
    else:
        loops = space.place("spread", task)
        vectorize(space, [loops[f"x{last}"]], lanes)
        if space.algorithm == "separable":
            boxes(space, loops[f"x{last}"], loops[f"s{last}"], loops[f"s{last}"], lanes)
            pack(space, "placed", loops[f"s{last}"], lanes)
    stagger(space, "spread", 2 * last + 2, lanes)
