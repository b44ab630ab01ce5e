"""A task gathers a few rows of the image, and sums each vector of them in registers."""

import math

from tvmpatch.ops.parts.windows import block_of

from ..graph import inner_taps
from ..margins import MEAN
from ..primitives import Prefetch
from ..space import Loop, Loops, Space, sized
from .common import portions, real_lanes, task_size, tile, transpose, vectorize, volume
from .phases import loads_per_tap, nest_of, period_of, tries_copies

MOST_LOADS = 64  # in unrolled code; more would only lengthen the compilation
NEXT_CHANNEL = 2**16  # elements; a larger channel would leave the cache if it were fetched while another is at work


def combine(space: Space) -> None:
    gather(space, space.loops("out"), parallel=True)


def gather(space: Space, loops: Loops, parallel: bool) -> None:
    w, sch, lanes, last = space.op, space.sch, real_lanes(space), len(space.op.axes) - 1
    # Whether a task should have all the channels, as they lie together on one side.
    together = w.channels_last or (
        parallel and w.channels > 1 and w.order.index("o") < w.order.index("c") and w.volume("k") < 8 * lanes
    )
    tail: Loops = {name: loops.pop(name) for name in ("c", "z") if name in loops and (name == "z" or together)}
    columns, tasks = loops.pop(f"x{last}"), list(loops.values())
    sch.reorder(*tasks, columns, *tail.values())
    rows: list[Loop] = []
    if not last:
        stride = period_of(w.axes[0])
        period = block_of(w.axes[0]) * 4 if w.axes[0].stride < lanes else stride * (lanes if w.fastest[0] == "o" else 1)
        room = space.choose("task_kib", 16, [4, 64]) * 256 // volume(space, [*tail.values()])
        free = space.extent(columns) is None
        if free:
            blocks, columns = portions(space, columns, tasks, [*tail.values()], 2**16)
            tasks.append(blocks)
        blocks, columns = tile(space, columns, period * max((128 if free else room) // period, 1), exact=True)
        (rows if free else tasks).append(blocks)
    elif w.fastest[0] == "o" and period_of(w.axes[-2]) >= 8:  # a phase of the rows reads its own planes
        *rows, tasks[-1] = sch.split(tasks[-1], [None, w.axes[-2].stride])
    elif space.extent(tasks[-1]) is None:
        tasks[-1], *rows = portions(space, tasks[-1], tasks[:-1], [columns, *tail.values()], 2**16)
    else:
        room = task_size(space, space.choose("task_kib", 64, [4, 16]) * 256) // volume(space, [columns, *tail.values()])
        tasks[-1], *rows = tile(space, tasks[-1], max(room, 4 * (together and not w.channels_last)))

    nest = nest_of(space, columns, tail, lanes, w)
    # Going down the rows innermost, a vector reads the windows that the row above has brought into the cache.
    inside = last and rows and not nest.stored and nest.vector != [*tail.values()]
    short = w.usual and w.fastest[0] == "o"  # its masks then serve all the rows
    if inside and space.choose("rows_inside", int(bool(together or short) and not w.channels_last), [0, 1]):
        sch.reorder(*tasks, *nest.outer, *nest.vector, *rows, *nest.phases)
        element = rows[0]
    else:
        sch.reorder(*tasks, *rows, *nest.outer, *nest.vector, *nest.phases, *nest.stored)
        element = [*nest.vector, *nest.stored][-1]
    if parallel:
        space.parallel(*tasks)
    if nest.stored:
        transpose(space, nest.vector, nest.stored, lanes, unroll=False, apart=not w.channels_last or w.channels > lanes)
    else:
        vectorize(space, [*nest.vector, *nest.phases], lanes)
    space.mark(nest.vector[0], _prefetch(space, together, lanes))
    sums(space, element, MOST_LOADS // loads_per_tap(space, nest, lanes, w))


def _prefetch(space: Space, together: bool, lanes: int) -> Prefetch:
    """Some processors do not foresee masked loads, and none foresees as many streams as there may be taps."""
    w, near = space.op, together or space.target.prefetch_level == 1
    stores = lanes * space.choose("stores_ahead", 16, [0])
    loads = lanes * space.choose("loads_ahead", 4 if near else 16, [0, 4, 8, 16])
    planes = w.order.index("c") < min(map(w.order.index, "ko"))
    short = w.axes[-1].size is None or (w.fastest[0] == "o" and math.prod(map(sized, w.along("o").values())) <= 512)
    if planes and space.choose("channels_ahead", int(short), [0, 1]):
        return Prefetch(stores, space.step(0, "c"), NEXT_CHANNEL, loads)
    return Prefetch(stores, loads)


def sums(space: Space, element: Loop, room: int) -> None:
    w, last = space.op, len(space.op.axes) - 1
    copies = tries_copies(space)
    most = space.choose("unroll", 27, [1, 4, 9]) if not copies and w.axes[-1].stride <= 4 else 9
    taps = inner_taps(space) if copies else tuple(f"j{i}" for i in range(last + 1))
    for stage in space.stages("scale"):
        space.sch.compute_inline(stage)
    for stage in space.stages("sums", "high", *MEAN):
        by_window = w.goes_by_window and space.algorithm in ("by_window", "bordered") and stage in ("sums", "high")
        loops = space.accumulate(stage, element, taps, max(most, 32) if by_window else min(most, room))
        if f"r{last}" in loops:  # so that the lanes are known to read forwards or backwards
            space.unroll(loops[f"r{last}"])
