"""Keeping a tile's rows in a ring, so that the next task down the image adds only the rows that are new.

TVM's `rolling_buffer` needs a serial loop. Here the loop is parallel, and each thread takes a run of its tasks, whose
length is chosen when the number of threads is known.
"""

from typing import Any

from tvm import sym, tirx

from tvmpatch.lowering.nests import find_loop, integer, last_store, merge, nest, reindex, rewrite_loops, sequence
from tvmpatch.schedules.primitives import Ring, Rolls

from .tasks import SLOTS, shared_out, threads

RUN = 4  # A run advances by at least this many tiles' heights, as its first task fills a whole one.


def wrap_rows(body: tirx.Stmt) -> tirx.Stmt:
    """Turn the tile's rows by those that the tasks above have advanced. Its indices must not be flat yet."""
    tasks = find_loop(body, Rolls)
    if tasks is None:
        return body
    rows = find_loop(body, Ring)
    fill = last_store(rows)
    axis = [sym.Analyzer().simplify(index).same_as(rows.loop_var) for index in fill.indices].index(True)

    def in_ring(indices: list[Any]) -> list[Any]:
        row = (indices[axis] + tasks.loop_var * Rolls.of(tasks).rows) % rows.extent
        return [*indices[:axis], row, *indices[axis + 1 :]]

    return reindex(body, fill.buffer.same_as, in_ring)


def in_runs(loop: tirx.For) -> tirx.Stmt:
    """A nest of tasks that rolls, as a parallel loop over runs of them, each with one ring."""
    run, task, begin, runs = (tirx.Var(name, "int64") for name in ("run", "task", "begin", "runs"))
    down = nest(loop)[0][-1]
    tasks, bindings, body = merge(loop, task)
    advance = Rolls.of(down).rows
    height = int(find_loop(body, Ring).extent)

    def new_rows(rows: tirx.For) -> tirx.Stmt:
        kept = tirx.Select(tirx.all(task > begin, down.loop_var > 0), integer(height - advance), integer(0))
        return tirx.For(rows.loop_var, kept, rows.extent - kept, rows.kind, rows.body)

    statements = tirx.stmt_list(rewrite_loops(body, Ring, new_rows))
    tiles = [each for each in statements if isinstance(each, tirx.AllocBuffer)]
    work = sequence(*bindings, *(each for each in statements if not isinstance(each, tirx.AllocBuffer)))
    in_turn = tirx.For(task, begin, tirx.truncdiv(tasks * (run + 1), runs) - begin, tirx.ForKind.SERIAL, work)
    one_run = sequence(tirx.Bind(begin, tirx.truncdiv(tasks * run, runs)), *tiles, in_turn)

    shortest = tirx.min(down.extent, integer(RUN * height // advance))
    each = tirx.max(tirx.min(tirx.truncdiv(tasks, threads() * shortest), integer(SLOTS)), integer(1))
    return sequence(tirx.Bind(runs, tirx.min(threads() * each, tasks)), shared_out(run, runs, one_run))
