"""A block takes a few queries through every stage, in shared memory. Its threads run along the channels where those lie
side by side, and otherwise along the queries. A scatter adds atomically; if it is `ordered`, a thread owns a channel
and takes all the queries in turn.

A dot product has many partial sums. Where those of a whole window do not fit, the block walks its taps in parts."""

import math
from typing import Any

from ..graph import apart
from ..primitives import Atomic, BlockEach
from ..queries import inverted, last_of_queries, per_query
from ..space import Loop, Loops, Space, even_tile
from .common import SHARED_BYTES, WARP, block_each, real_size, spread, thread_each

PART = 96  # the most taps of a part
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
    results = [result.name for result in w.results]
    stages = [stage for stage in space.stages() if stage not in (last, *results)]
    own = [] if w.scatters else space.stages("sums")  # these stay in the registers of the result's threads
    shared = [stage for stage in stages if stage not in own]
    in_parts = _bytes_per_query(space, shared, in_parts=False) > SHARED_BYTES
    # If even one query overfills shared memory, the compiler finds room: see `compiler.cuda.spill`.
    fitting = max(SHARED_BYTES // _bytes_per_query(space, shared, in_parts), 1)
    queries = min(space.choose("queries", WARP, [8, 64, 128]), 1 << fitting.bit_length() - 1)
    queries = min(queries, w.points or queries)
    if w.scatters:
        block = _scatter(space, last, queries, threads)
    else:
        loops = space.loops("out")
        tile = {name: space.extent(loop) or 1 for name, loop in loops.items() if name not in "ngq"} | {"q": queries}
        block, inner = block_each(space, loops, tile, threads)
        thread = spread(space, [*inner.values()], threads, 8)
    parts: dict[str, Loop] = {}  # for each stage of dot products, the loop over its parts
    for stage in reversed(stages):
        dots, _, lanes = stage.partition("_lanes")
        if stage not in own:
            loops = space.hold(stage, parts.get(dots, block), "shared")
            if in_parts and not lanes and any(each.startswith(f"{stage}_lanes") for each in stages):
                parts[stage], loops = _in_parts(space, loops)
            thread = spread(space, [*loops.values()], threads, 8)
        if over := space.summed(stage):
            space.accumulate(stage, thread, over, 8)


def _bytes_per_query(space: Space, stages: list[str], in_parts: bool) -> int:
    total = 0
    for stage in stages:
        elements = per_query(space, stage)
        if in_parts and "_lanes" in stage:
            taps = _taps(space, space.loops(stage))
            elements = elements // math.prod(taps.values()) * math.prod(_part(taps).values())
        total += elements * (8 if stage.startswith(("corner", "end")) else real_size(space.op))
    return total


def _taps(space: Space, loops: Loops) -> dict[str, int]:
    return {name: space.extent(loop) or 1 for name, loop in loops.items() if name[0] in "ktu"}


def _part(taps: dict[str, int]) -> dict[str, int]:
    """A part's size along the last axes of a window. All but the first of them are whole."""
    sizes: dict[str, int] = {}
    for name, extent in reversed(taps.items()):
        sizes = {name: even_tile(extent, PART // math.prod(sizes.values()))} | sizes
        if sizes[name] < extent:
            break
    return sizes


def _in_parts(space: Space, loops: Loops) -> tuple[Loop, Loops]:
    """Gives the last loop over the parts of a tile of dot products, and the loops within one."""
    name, size = next(iter(_part(_taps(space, loops)).items()))
    inner = dict([*loops.items()][[*loops].index(name) :])
    parts, inner[name] = space.sch.split(inner[name], [None, size])
    return parts, inner


def _scatter(space: Space, stage: str, queries: int, threads: int) -> Loop:
    w, sch = space.op, space.sch
    for result in w.results:
        if result.name != stage:
            thread_each(space, [*space.loops(result.name).values()], threads)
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
