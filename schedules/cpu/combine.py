"""`combine` on a CPU. Each pixel gathers its own terms, so tasks share nothing and the image is written once."""

import math
from typing import Any, NamedTuple

from tvmpatch.ops.algorithms import Algorithm
from tvmpatch.ops.parts.roles import Role
from tvmpatch.ops.parts.windows import block_of

from ..primitives import Prefetch
from ..space import Loop, Loops, Space, sized
from .combine_vectors import Nest, Row, loads_per_tap, period_of, searches_padding, vectors_for
from .common import portions, real_lanes, task_size, tile, transpose, vectorize, volume

MOST_LOADS = 64  # More loads in unrolled code would only lengthen the compilation.
NEXT_CHANNEL = 2**16  # A channel of more elements would leave the cache if it were fetched while another is at work.


class _Tasks(NamedTuple):
    loops: list[Loop]
    rows: list[Loop]  # These go over a task's rows, or in 1-D over the pieces of its line.
    columns: Loop


def gather_rows(space: Space) -> None:
    """A task takes a few rows of the image, and sums each vector of them in registers before it stores it."""
    gather(space, space.loops("out"), parallel=True)


def by_window_pays(space: Space) -> bool:
    """With so few taps and no stride, the direct algorithm easily picks them apart."""
    axis = space.op.axes[-1]
    return not (axis.kernel <= 4 and axis.stride == 1)


def gather(space: Space, loops: Loops, parallel: bool) -> None:
    """Schedule the loops of a stage that holds the sums. They are `parallel` unless they lie within a task already."""
    op = space.op
    lanes = real_lanes(space)
    all_channels = _takes_all_channels(op, lanes, parallel)
    within_pixel = ("c", "z") if all_channels else ("z",)
    pixel = {name: loops.pop(name) for name in within_pixel if name in loops}
    columns = loops.pop(f"x{len(op.axes) - 1}")
    space.sch.reorder(*loops.values(), columns, *pixel.values())
    tasks = _split_into_tasks(space, list(loops.values()), columns, list(pixel.values()), all_channels)
    nest = vectors_for(Row(space, op, tasks.columns, pixel))
    element = _order(space, tasks, nest, pixel, all_channels)
    if parallel:
        space.parallel(*tasks.loops)
    if nest.stored:
        has_gaps = not op.channels_last or op.channels > lanes
        transpose(space, nest.vector, nest.stored, lanes, unroll=False, has_gaps=has_gaps)
    else:
        vectorize(space, [*nest.vector, *nest.phases], lanes)
    space.mark(nest.vector[0], _prefetch(space, all_channels, lanes))
    sum_in_registers(space, element, MOST_LOADS // loads_per_tap(space, nest, op))


def _takes_all_channels(op: Any, lanes: int, parallel: bool) -> bool:
    """A task should if they lie side by side in the image, or close together in the patches."""
    are_close = op.channels > 1 and op.is_outer("o", "c") and op.volume("k") < 8 * lanes
    return op.channels_last or (parallel and are_close)


def _split_into_tasks(space: Space, outer: list[Loop], columns: Loop, pixel: list[Loop], all_channels: bool) -> _Tasks:
    op = space.op
    if len(op.axes) == 1:
        return _split_line(space, outer, columns, pixel)
    *outer, rows = outer
    if op.fastest_kind == "o" and period_of(op.axes[-2]) >= 8:  # Each phase of the rows reads planes of its own.
        rows, task = space.sch.split(rows, [None, op.axes[-2].stride])
    elif space.extent(rows) is None:
        task, rows = portions(space, rows, outer, [columns, *pixel], 2**16)
    else:
        elements = task_size(space, space.choose("task_kib", 64, [4, 16]) * 256)
        least_rows = 4 if all_channels and not op.channels_last else 0
        task, rows = tile(space, rows, max(elements // volume(space, [columns, *pixel]), least_rows))
    return _Tasks([*outer, task], [rows], columns)


def _split_line(space: Space, outer: list[Loop], columns: Loop, pixel: list[Loop]) -> _Tasks:
    """In 1-D, a task takes a piece of the line. The pieces are whole periods of the vectors, so that all are alike."""
    op = space.op
    lanes = real_lanes(space)
    axis = op.axes[0]
    if axis.stride < lanes:
        period = 4 * block_of(axis)
    else:
        period = period_of(axis) * (lanes if op.fastest_kind == "o" else 1)
    room = space.choose("task_kib", 16, [4, 64]) * 256 // volume(space, pixel)
    if space.extent(columns) is None:
        task, columns = portions(space, columns, outer, pixel, 2**16)
        pieces, columns = tile(space, columns, period * max(128 // period, 1), exact=True)
        return _Tasks([*outer, task], [pieces], columns)
    task, columns = tile(space, columns, period * max(room // period, 1), exact=True)
    return _Tasks([*outer, task], [], columns)


def _order(space: Space, tasks: _Tasks, nest: Nest, pixel: Loops, all_channels: bool) -> Loop:
    """Put a task's loops in order, and give the one over single elements.

    With the rows innermost, a vector reads the windows that the row above has brought into the cache. On a small image
    of dynamic size, one mask then serves all the rows too.
    """
    op = space.op
    may_go_inside = len(op.axes) > 1 and not nest.stored and nest.vector != list(pixel.values())
    has_short_rows = bool(op.size_hint) and op.fastest_kind == "o"
    pays = (all_channels or has_short_rows) and not op.channels_last
    if may_go_inside and space.choose("rows_inside", int(pays), [0, 1]):
        space.sch.reorder(*tasks.loops, *nest.outer, *nest.vector, *tasks.rows, *nest.phases)
        return tasks.rows[0]
    space.sch.reorder(*tasks.loops, *tasks.rows, *nest.outer, *nest.vector, *nest.phases, *nest.stored)
    return [*nest.vector, *nest.stored][-1]


def _prefetch(space: Space, all_channels: bool, lanes: int) -> Prefetch:
    """Some processors do not foresee masked loads, and none foresees as many streams as there may be taps."""
    op = space.op
    stays_near = all_channels or space.target.prefetch_level == 1
    stores = lanes * space.choose("stores_ahead", 16, [0])
    loads = lanes * space.choose("loads_ahead", 4 if stays_near else 16, [0, 4, 8, 16])
    has_channel_planes = op.is_outer("c", "k") and op.is_outer("c", "o")
    has_small_planes = op.fastest_kind == "o" and math.prod(map(sized, op.along("o").values())) <= 512
    next_channel_pays = op.axes[-1].size is None or has_small_planes
    if has_channel_planes and space.choose("channels_ahead", int(next_channel_pays), [0, 1]):
        return Prefetch(stores, space.step(0, "c"), NEXT_CHANNEL, loads)
    return Prefetch(stores, loads)


def sum_in_registers(space: Space, element: Loop, room: int) -> None:
    """Place the sums at the loop over single elements. Unrolled, they have `room` for so many taps."""
    op = space.op
    last = len(space.op.axes) - 1
    taps = [f"j{i}" for i in range(last + 1)]
    most = 9
    if searches_padding(space):  # The other axes' taps must stay inside their loops over copies.
        taps = taps[-1:]
    elif op.axes[-1].stride <= 4:
        most = space.choose("unroll", 27, [1, 4, 9])
    goes_by_window = op.goes_by_window and space.algorithm in (Algorithm.BY_WINDOW, Algorithm.PAD_THEN_FOLD)
    for stage in space.with_role(Role.WEIGHT_SCALE):
        space.sch.compute_inline(stage)
    for stage in space.with_role(Role.SUMS, Role.HIGH_SUMS, Role.OVERLAP, Role.RAW_OVERLAP):
        unrolls_windows = goes_by_window and space.role(stage) in (Role.SUMS, Role.HIGH_SUMS)
        loops = space.accumulate(stage, element, taps, max(most, 32) if unrolls_windows else min(most, room))
        if f"r{last}" in loops:  # Unrolled, each mirror image is known to read forwards or backwards.
            space.unroll(loops[f"r{last}"])
