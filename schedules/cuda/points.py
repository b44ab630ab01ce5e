"""`sample` and its gradients, on images whose channels are planes of their own.

A thread has one point. It keeps that point's pixels and shares in registers, and walks the channels. Its neighbours
have the next queries, and so read and write beside it.
"""

from typing import Any

from ..primitives import Atomic, ThreadEach
from ..space import Loop, Loops, Space, divisor
from .common import thread_each
from .passes import cleared_first, join, read_own_channels

MOST_UNROLLED = 4  # channels, each with a load for every corner


def suits_points(op: Any) -> bool:
    return not op.ordered


def by_points(space: Space) -> None:
    op, sch, threads = space.op, space.sch, space.choose("threads", 256, [64, 128])
    passes = [stage for stage in space.stages() if "q" not in space.loops(stage)]
    results = [result.name for result in op.results]
    ends = [each for each in space.stages() if each not in passes and (each in results or space.scattered(each))]
    sums = [] if op.scatters else space.stages("sums")
    others = [stage for stage in space.stages() if stage not in (*passes, *ends, *sums)]
    for stage in passes:
        thread_each(space, [*space.loops(stage).values()], threads)

    last, inner = [], {}
    for stage in ends:
        stage, loops = cleared_first(space, stage, threads) if space.scattered(stage) else (stage, space.loops(stage))
        tasks, inner[stage] = _tasks(space, loops, splits_channels=len(ends) == 1)
        sch.reorder(*tasks, *inner[stage].values())
        last.append(tasks[-1])
    point, inner = join(space, last, inner, ThreadEach(threads))

    for stage, loops in inner.items():
        if sums:
            point = _mix(space, point, loops)
        elif space.scattered(stage):
            runs = _walk(space, loops["c"])
            space.mark(runs, Atomic())
            read_own_channels(space, stage, runs)
            space.unroll(*(loop for name, loop in loops.items() if name[0] == "u"))
        else:
            space.unroll(*loops.values())
    for stage in reversed(others):
        if not space.summed(stage):
            space.unroll(*space.place(stage, point, "local").values())
            continue
        loops = space.place(stage, point, "local")
        channels = loops.pop("c")
        sch.reorder(channels, *loops.values())
        space.unroll(*loops.values())
        sch.decompose_reduction(stage, channels)
        _walk(space, channels)


def _tasks(space: Space, loops: Loops, splits_channels: bool) -> tuple[list[Loop], Loops]:
    """A stage's loops over threads, and those of one thread."""
    if "x0" in loops:  # a scatter's place goes inside all its terms
        loops["x0"] = loops.pop("x0")
    tasks = [loops.pop("n"), loops.pop("g")]
    if "c" in loops and splits_channels:
        most = space.choose("channels", 16, [4, 8, 32])
        runs, loops["c"] = space.sch.split(loops["c"], [None, _even(space.op.channels, most)])
        tasks.append(runs)
    return [*tasks, *(loops.pop(name) for name in "kq" if name in loops)], loops


def _even(channels: int, most: int) -> int:
    """A divisor, unless those are all too small to be worth a point's arithmetic."""
    return divisor(channels, most) if divisor(channels, most) > most // 4 else min(channels, most)


def _mix(space: Space, thread: Loop, loops: Loops) -> Loop:
    """Gives the loop of which an iteration is one point."""
    space.unroll(*loops.values())
    sums = space.place("sums", thread, "local")
    taps = [sums.pop("k")] if "k" in space.summed("sums") else []
    space.sch.reorder(*taps, *sums.values())
    space.unroll(*sums.values())
    space.sch.decompose_reduction("sums", [*taps, *sums.values()][0])
    return [thread, *taps][-1]


def _walk(space: Space, channels: Loop) -> Loop:
    runs, together = space.sch.split(channels, [None, divisor(space.extent(channels) or 1, MOST_UNROLLED)])
    space.unroll(together)
    return runs
