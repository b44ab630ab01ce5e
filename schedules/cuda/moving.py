"""The moving windows that the faster schedules leave: those with few channels, and scatters that must be `ordered`.

A block takes a few queries through every stage, in shared memory, with its threads along the queries. A scatter adds
atomically; if it is ordered, a thread owns a channel and takes all the queries in turn."""

from typing import Any

from tvmpatch.core.dtypes import DTYPES

from ..graph import apart
from ..primitives import Atomic, BlockEach
from ..queries import SAMPLES, inverted, last_of_queries, per_query
from ..space import Loop, Space
from .common import SHARED_BYTES, WARP, block_each, spread, thread_each
from .rows import suits_rows


def is_left_over(op: Any) -> bool:
    return len(op.results) == 1 and not suits_rows(op) and (op.ordered or op.name not in SAMPLES)


def moving(space: Space) -> None:
    w, last, threads = space.op, last_of_queries(space), space.choose("threads", 256, [64, 128])
    stages = [stage for stage in space.stages() if stage not in (last, "out")]
    own = [] if w.scatters else space.stages("sums")  # these stay in the registers of the result's threads
    nbytes = sum(per_query(space, stage) * DTYPES[space.dtype(stage)].size for stage in stages if stage not in own)
    # If even one query overfills shared memory, the compiler finds room: see `compiler.cuda.spill`.
    fitting = max(SHARED_BYTES // nbytes, 1)
    queries = min(space.choose("queries", WARP, [8, 64, 128]), 1 << fitting.bit_length() - 1)
    queries = min(queries, w.points or queries)
    if w.scatters:
        block = _scatter(space, last, queries, threads)
    else:
        loops = space.loops("out")
        tile = {name: space.extent(loop) or 1 for name, loop in loops.items() if name not in "ngq"} | {"q": queries}
        block, inner = block_each(space, loops, tile, threads)
        thread = spread(space, [*inner.values()], threads, 8)
    for stage in reversed(stages):
        if stage not in own:
            thread = spread(space, [*space.hold(stage, block, "shared").values()], threads, 8)
        if over := space.summed(stage):
            space.accumulate(stage, thread, over, 8)


def _scatter(space: Space, stage: str, queries: int, threads: int) -> Loop:
    w, sch = space.op, space.sch
    if stage != "out":
        thread_each(space, [*space.loops("out").values()], threads)
    cleared, loops = inverted(space, stage)
    thread_each(space, [*cleared.values()], threads)
    blocks, loops["q"] = sch.split(loops["q"], [None, queries])
    tasks, places = [loops.pop("n"), loops.pop("g")], [loops.pop(name) for name in [*loops] if name[0] == "x"]
    fastest = "c" if [*w.output.axes][-1] == "c" and not w.ordered else "q"
    terms = [*(loop for name, loop in loops.items() if name != fastest), loops[fastest]]
    sch.reorder(*tasks, blocks, *terms, *places)
    apart(space, tasks if w.ordered else [*tasks, blocks])
    space.mark(tasks[0], BlockEach(threads))
    apart(space, terms[:1] if w.ordered else terms)
    if not w.ordered:
        space.mark(terms[0], Atomic())
    return blocks
