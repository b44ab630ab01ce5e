"""A block takes a few queries through every stage, in shared memory. Its threads run along the channels where those lie
side by side, and otherwise along the queries. A scatter adds atomically; if it is `ordered`, a thread owns a channel
and takes all the queries in turn."""

from typing import Any

from ..graph import apart
from ..primitives import Atomic, BlockEach
from ..queries import inverted, last_of_queries, per_query
from ..space import Loop, Space
from .common import SHARED_BYTES, WARP, block_each, real_size, spread, thread_each
from .general import general

SECTOR = 8  # channels; a warp would waste most of what it reads of fewer


def has_rows(w: Any) -> bool:
    """Whether no array needs transposing, which would take a pass and scratch memory."""
    arrays = [each for each in (*w.inputs, *w.results) if "c" in each.axes]
    return w.channels >= SECTOR and all([*each.axes][-1] == "c" for each in arrays)


def moving(space: Space) -> None:
    w, last, threads = space.op, last_of_queries(space), space.choose("threads", 256, [64, 128])
    for stage in space.stages():
        if "_lanes" in stage and not space.summed(stage):  # one thread adds up a dot product's partial sums
            space.sch.compute_inline(stage)
    stages = [stage for stage in space.stages() if stage not in (last, "out")]
    own = [] if w.scatters else space.stages("sums")  # these stay in the registers of the result's threads
    sizes = (8 if stage.startswith(("corner", "end")) else real_size(w) for stage in stages)
    nbytes = sum(per_query(space, stage) * size for stage, size in zip(stages, sizes) if stage not in own)
    if nbytes > SHARED_BYTES:
        return general(space)
    queries = min(space.choose("queries", WARP, [8, 64, 128]), 1 << (SHARED_BYTES // nbytes).bit_length() - 1)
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
    tasks, places = [loops.pop("n"), loops.pop("g")], [loops.pop(name) for name in w.pixels]
    fastest = "c" if [*w.output.axes][-1] == "c" and not w.ordered else "q"
    terms = [*(loop for name, loop in loops.items() if name != fastest), loops[fastest]]
    sch.reorder(*tasks, blocks, *terms, *places)
    apart(space, tasks if w.ordered else [*tasks, blocks])
    space.mark(tasks[0], BlockEach(threads))
    apart(space, terms[:1] if w.ordered else terms)
    if not w.ordered:
        space.mark(terms[0], Atomic())
    return blocks
