"""`sample` and its gradients on a GPU, for images whose channels are planes of their own."""

from tvmpatch.core.geometry import of_kind
from tvmpatch.ops.parts.roles import Role

from ..primitives import Atomic, ThreadEach
from ..queries import image_passes
from ..space import Loop, Loops, Space, divisor
from .common import thread_each
from .passes import cleared_first, join, last_stages, read_own_channels

MOST_UNROLLED = 4  # So many channels are unrolled, each with a load for every corner.


def thread_per_point(space: Space) -> None:
    """A thread keeps one point's pixels and shares in registers, and walks the channels. Its neighbours have the next
    queries, and so read and write beside it."""
    threads = space.choose("threads", 256, [64, 128])
    passes = image_passes(space)
    ends = last_stages(space, passes)
    sums = [] if space.op.scatters else space.with_role(Role.SUMS)
    in_registers = [stage for stage in space.stages() if stage not in (*passes, *ends, *sums)]
    for stage in passes:
        thread_each(space, list(space.loops(stage).values()), threads)

    point, inner = _grid(space, ends, threads)
    for stage, loops in inner.items():
        if sums:
            point = _mix(space, point, loops)
        elif space.scattered(stage):
            _scatter(space, stage, loops)
        else:
            space.unroll(*loops.values())
    for stage in reversed(in_registers):
        _in_registers(space, stage, point)


def is_legal(space: Space) -> bool:
    """Its scatters add atomically."""
    return not space.op.ordered


def _grid(space: Space, ends: list[str], threads: int) -> tuple[Loop, dict[str, Loops]]:
    """One loop over threads for all those stages, and the loops of each within a thread."""
    last, inner = [], {}
    for stage in ends:
        stage, loops = cleared_first(space, stage, threads) if space.scattered(stage) else (stage, space.loops(stage))
        tasks, inner[stage] = _tasks(space, loops, splits_channels=len(ends) == 1)
        space.sch.reorder(*tasks, *inner[stage].values())
        last.append(tasks[-1])
    return join(space, last, inner, ThreadEach(threads))


def _scatter(space: Space, stage: str, loops: Loops) -> None:
    runs = _walk(space, loops["c"])
    space.mark(runs, Atomic())
    read_own_channels(space, stage, runs)
    space.unroll(*(loops[name] for name in of_kind(loops, "u")))


def _in_registers(space: Space, stage: str, point: Loop) -> None:
    """A stage that sums is the dot products of a point's corners."""
    loops = space.place(stage, point, "local")
    if not space.summed(stage):
        space.unroll(*loops.values())
        return
    channels = loops.pop("c")
    space.sch.reorder(channels, *loops.values())
    space.unroll(*loops.values())
    space.sch.decompose_reduction(stage, channels)
    _walk(space, channels)


def _tasks(space: Space, loops: Loops, splits_channels: bool) -> tuple[list[Loop], Loops]:
    """A stage's loops over threads, and those of one thread."""
    if "x0" in loops:  # A scatter's place goes inside all its terms.
        loops["x0"] = loops.pop("x0")
    tasks = [loops.pop("n"), loops.pop("g")]
    if "c" in loops and splits_channels:
        most = space.choose("channels", 16, [4, 8, 32])
        runs, loops["c"] = space.sch.split(loops["c"], [None, _even(space.op.channels, most)])
        tasks.append(runs)
    return [*tasks, *(loops.pop(name) for name in "kq" if name in loops)], loops


def _even(channels: int, most: int) -> int:
    """A thread's channels divide them all, unless every divisor is too small to be worth a point's arithmetic."""
    return divisor(channels, most) if divisor(channels, most) > most // 4 else min(channels, most)


def _mix(space: Space, thread: Loop, loops: Loops) -> Loop:
    """Sum a thread's channels over a query's taps. This gives the loop of which an iteration is one point."""
    space.unroll(*loops.values())
    sums = space.place("sums", thread, "local")
    taps = [sums.pop("k")] if "k" in space.summed("sums") else []
    space.sch.reorder(*taps, *sums.values())
    space.unroll(*sums.values())
    space.sch.decompose_reduction("sums", [*taps, *sums.values()][0])
    return [thread, *taps][-1]


def _walk(space: Space, channels: Loop) -> Loop:
    """Go through the channels a few at a time. This gives the loop over those runs."""
    runs, together = space.sch.split(channels, [None, divisor(space.extent(channels) or 1, MOST_UNROLLED)])
    space.unroll(together)
    return runs
