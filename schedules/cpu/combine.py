"""Each vector holds positions of one phase of the stride, so it has a fixed set of taps and reads them densely.
The phases are summed in registers and interleaved as they are stored."""

from ..graph import inner_taps
from ..primitives import Prefetch
from ..space import Loop, Space
from .common import real_lanes, shares, tile, vectorize, volume


def combine(space: Space) -> None:
    w, sch, lanes = space.op, space.sch, real_lanes(space)
    loops, rank, stride = space.loops("out"), len(w.axes), w.axes[-1].stride
    tail = [loops.pop(name) for name in ("c", "z") if name in loops and (name == "z" or w.channels_last)]
    columns = loops.pop(f"x{rank - 1}")
    tasks = list(loops.values())
    rows: list[Loop] = []
    if rank == 1:
        blocks, columns = sch.split(columns, [None, min(4 * lanes * min(stride, 64), space.extent(columns) or 2**20)])
        tasks.append(blocks)
    elif space.extent(tasks[-1]) is None:
        tasks[-1], *rows = shares(space, tasks[-1], 1 if w.channels_last else w.channels)
    else:
        room = space.choose("task_kib", 64, [4, 16]) * 256 // volume(space, [columns, *tail])
        tasks[-1], *rows = tile(space, tasks[-1], room)
    space.parallel(*tasks)

    inside: list[Loop] = []
    if w.channels_last and w.channels >= lanes // 2:
        vector = tail
    elif 1 < stride <= 32 and not tail and space.choose("phases", int(w.order[-1] == "o" or stride < 4), [0, 1]):
        vector, inside = ([loop] for loop in sch.split(columns, [None, stride]))
    else:  # whole periods, so that each lane keeps its phase
        vector = [
            *(sch.split(columns, [None, stride]) if 1 < stride * volume(space, tail) <= 16 * lanes else [columns]),
            *tail,
        ]
    # Going down the rows innermost, a vector works out its masks once.
    if (
        rows
        and vector is not tail
        and space.choose("rows_inside", int(w.order[-1] == "o" and w.axes[-1].size is None), [0, 1])
    ):
        sch.reorder(*vector, *rows, *inside)
        element = rows[0]
    else:
        element = vector[-1]
    vectorize(space, [*vector, *inside], lanes)
    ahead = space.choose("stores_ahead", 16, [0]), space.choose("loads_ahead", 0, [4, 8, 16])
    space.mark(vector[0], Prefetch(*(lanes * vectors for vectors in ahead)))
    most = space.choose("unroll", 27, [1, 4, 9]) if w.pad_mode == "zeros" and stride <= 4 else 9
    for stage in space.stages("scale"):
        sch.compute_inline(stage)
    for stage in space.stages("sums", "high", "overlap", "raw"):
        sums = space.accumulate(stage, element, inner_taps(space), most)
        if f"r{rank - 1}" in sums:  # so that the lanes are known to read forwards or backwards
            space.unroll(sums[f"r{rank - 1}"])
