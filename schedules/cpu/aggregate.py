"""`aggregate` on a CPU."""

from tvmpatch.ops.algorithms import Algorithm

from ..primitives import Aligned, Phases, Prefetch, Skew, TileRows, Transposed
from ..space import Loop, Space, even_tile
from .common import pack, real_lanes, vectorize
from .tiles import Tiles, pack_inputs, pixel_tiles, stagger
from .window_sums import place_window_sums


def register_tiles(space: Space) -> None:
    """A tile of channels by rows stays in registers while the shifts stream past. The channels share each weight. Each
    row is at another vertical shift, so that the rows share their loads of the values."""
    op = space.op
    sch = space.sch
    lanes = real_lanes(space)
    loops = space.loops("out")
    rows, skew_step, unrolls_shifts = _rows(space)
    channels = min(space.choose("channels", 8, [1, 2, 3, 4, 6, 8, 12]), space.target.registers * 3 // 4 // rows)

    tiles = pixel_tiles(space, loops, "x", rows * (abs(skew_step) or 1), lanes)
    blocks, own_channels = sch.split(loops["c"], [None, even_tile(op.channels // op.groups, channels)])
    channels_outside = space.choose("channels_outside", 0, [1])
    middle = [blocks, tiles.columns] if channels_outside else [tiles.columns, blocks]
    sch.reorder(*tiles.tasks, *middle, tiles.lanes, *tiles.registers, own_channels)
    space.parallel(*tiles.tasks)
    _vectorize(space, tiles.lanes, own_channels)
    space.unroll(own_channels, *tiles.registers)
    _sum_over_shifts(space, tiles, skew_step, unrolls_shifts)
    pack_inputs(space, tiles, lanes, reads_few_channels=True)
    weights_loop = tiles.columns if tiles.are_huge and not channels_outside else tiles.tasks[-1]
    _place_weights(space, weights_loop, is_read_once=space.extent(blocks) == 1)


def _rows(space: Space) -> tuple[int, int, bool]:
    """The rows of a register tile; the shifts' vertical step if the rows are skewed against it, or else 0; and whether
    those shifts are unrolled instead."""
    if len(space.op.axes) == 1:
        return 1, 0, False
    down = space.op.axes[-2]
    step = down.step if 2 < down.shifts <= 64 and abs(down.step) <= 4 else 0
    rows = space.choose("rows", 3 if step else 2, [1, 2, 3, 4, 6])
    if space.choose("unroll", 0, [1]):
        return rows, 0, True
    return rows, step if 1 < rows <= down.shifts else 0, False


def _vectorize(space: Space, loop: Loop, channels: Loop) -> None:
    op = space.op
    lanes = real_lanes(space)
    vectorize(space, [loop], lanes)
    if op.channels_last:
        space.mark(channels, Transposed())
    if space.choose("aligned", 0, [1]):
        space.mark(loop, Aligned())
    prefetches = space.target.prefetch_level > 1 and not op.channels_last
    space.mark(loop, Prefetch(lanes * space.choose("stores_ahead", int(prefetches), [0, 1])))


def _sum_over_shifts(space: Space, tiles: Tiles, skew_step: int, unrolls_shifts: bool) -> None:
    down = len(space.op.axes) - 2
    if unrolls_shifts:
        space.accumulate("sums", tiles.lanes, [f"s{down}"], 11)
    elif skew_step:
        sums = space.accumulate("sums", tiles.lanes, [f"s{down}"], 1, rows=f"x{down}")
        space.mark(tiles.lanes, Phases(abs(skew_step)))
        space.mark(sums[f"s{down}"], Skew(rising=(skew_step > 0) != space.op.transposed))
        space.mark(tiles.registers[0], TileRows())
    else:
        space.accumulate("sums", tiles.lanes, [], 1)


def _place_weights(space: Space, task: Loop, is_read_once: bool) -> None:
    """Each block of channels reads the weights from many planes, so they are worth a dense copy if there are
    several."""
    op = space.op
    lanes = real_lanes(space)
    last = len(space.op.axes) - 1
    if all(axis.kernel == axis.stride == 1 for axis in op.axes):
        ahead = lanes * space.choose("vectors_ahead", 0, [1, 2])
        if not space.choose("pack", int(not is_read_once), [0, 1]):
            space.sch.compute_inline("spread")
            return
        pack(
            space, "spread", task, lanes, ahead or space.step(0, f"s{last}", space.choose("shifts_ahead", 2, [0, 1, 4]))
        )
    else:
        loops = space.place("spread", task)
        columns, shifts = loops[f"x{last}"], loops[f"s{last}"]
        vectorize(space, [columns], lanes)
        if space.algorithm == Algorithm.SEPARABLE:
            place_window_sums(space, columns, shifts, shifts)
            pack(space, "placed", shifts, lanes)
    stagger(space, "spread", 2 * last + 2, lanes)
