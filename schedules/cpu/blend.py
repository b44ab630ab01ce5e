"""A row is cut at the tiles' starts. Each piece then has a fixed set of tiles, which it reads densely, and the canvas
is read and written once. No loop of free length is vectorized, as its last step would add some elements twice."""

from ..space import Space
from .common import lanes_of, real_lanes, tile, vectorize


def blend(space: Space) -> None:
    w, sch = space.op, space.sch
    lanes = min(lanes_of(space, w.dtype), 16) if w.reduce == "pick" else real_lanes(space)
    loops, last = space.loops("out"), len(w.axes) - 1
    tail = [loops.pop(name) for name in ("c", "z") if name in loops and (name == "z" or w.channels_last)]
    pieces, columns = sch.split(loops.pop(f"x{last}"), [None, w.axes[-1].stride])
    tasks = list(loops.values())
    if last:  # a task's rows are neighbours, for the processor's prefetcher
        tasks[-1], _ = tile(space, tasks[-1], space.choose("task_rows", 16, [4, 64]))
    space.parallel(*tasks, *([] if last else [pieces]))
    vector = tail if w.channels_last and w.channels >= lanes // 2 else [columns, *tail]
    vectorize(space, vector, lanes)
    space.accumulate("sums", vector[-1], [f"j{last}"], space.choose("unroll", 8, [1, 4]))
