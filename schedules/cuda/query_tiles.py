"""The moving windows that the faster strategies leave on a GPU: those with few channels, and scatters that must add in
order."""

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.core.geometry import of_kind
from tvmpatch.ops import Sample
from tvmpatch.ops.parts.roles import Role

from ..primitives import Atomic, BlockEach
from ..queries import has_channels_last, last_of_queries, per_query, split_off_clearing
from ..space import Loop, Space
from . import channel_vectors, points
from .common import block_each, spread, thread_each
from .hardware import WARP
from .passes import fitting_queries


def query_tiles(space: Space) -> None:
    """A block takes a few queries through every stage in shared memory, with its threads along the queries."""
    op = space.op
    last = last_of_queries(space)
    threads = space.choose("threads", 256, [64, 128])
    stages = [stage for stage in space.stages() if stage not in (last, "out")]
    in_registers = [] if op.scatters else space.with_role(Role.SUMS)
    queries = _queries_per_block(space, [stage for stage in stages if stage not in in_registers])
    if op.scatters:
        block = _scatter(space, last, queries, threads)
    else:
        block, thread = _gather(space, queries, threads)
    for stage in reversed(stages):
        if stage not in in_registers:
            thread = spread(space, list(space.hold(stage, block, "shared").values()), threads, 8)
        if space.summed(stage):
            space.accumulate(stage, thread, space.summed(stage), 8)


def is_legal(space: Space) -> bool:
    op = space.op
    has_a_faster_way = channel_vectors.is_legal(space) or (isinstance(op, Sample) and points.is_legal(space))
    return len(op.results) == 1 and not has_a_faster_way


def _queries_per_block(space: Space, shared: list[str]) -> int:
    nbytes = sum(per_query(space, stage) * DTYPES[space.dtype(stage)].size for stage in shared)
    return fitting_queries(space, space.choose("queries", WARP, [8, 64, 128]), nbytes)


def _gather(space: Space, queries: int, threads: int) -> tuple[Loop, Loop]:
    """This gives the loop over blocks, and the one over threads."""
    loops = space.loops("out")
    tile = {name: space.extent(loop) or 1 for name, loop in loops.items() if name not in ("n", "g", "q")}
    block, inner = block_each(space, loops, tile | {"q": queries}, threads)
    return block, spread(space, list(inner.values()), threads, 8)


def _scatter(space: Space, stage: str, queries: int, threads: int) -> Loop:
    """The threads add atomically. If they must add in order, each owns a channel and takes all the queries in turn.
    This gives the loop over tiles of queries."""
    op, sch = space.op, space.sch
    if stage != "out":
        thread_each(space, list(space.loops("out").values()), threads)
    cleared, loops = split_off_clearing(space, stage)
    thread_each(space, list(cleared.values()), threads)
    blocks, loops["q"] = sch.split(loops["q"], [None, queries])
    tasks = [loops.pop("n"), loops.pop("g")]
    places = [loops.pop(name) for name in of_kind(loops, "x")]
    fastest = "c" if has_channels_last(op.output) and not op.ordered else "q"
    terms = [*(loop for name, loop in loops.items() if name != fastest), loops[fastest]]
    sch.reorder(*tasks, blocks, *terms, *places)
    space.force_parallel(tasks if op.ordered else [*tasks, blocks])
    space.mark(tasks[0], BlockEach(threads))
    space.force_parallel(terms[:1] if op.ordered else terms)
    if not op.ordered:
        space.mark(terms[0], Atomic())
    return blocks
