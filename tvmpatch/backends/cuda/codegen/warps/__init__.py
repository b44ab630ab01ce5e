"""Lowering a `Warps` loop, in which each warp multiplies matrices in its registers.

As scheduled, a warp takes its 16 rows through one stage after another. Four passes make that a kernel:

1. `steps` makes all the `Steps` loops one, so that only one step's tiles are alive at a time.
2. `fragments` deals each tile's elements out to the warp's lanes.
3. `products` turns each `WarpProduct` into tensor-core instructions, or into shuffles and multiply-adds.
4. `pipeline` fetches the next step's shared tiles while the warps work on this step's.
"""

from tvm import tirx

from tvmpatch.lowering.nests import barrier, find_loop, last_store, rewrite_loops, sequence, substitute
from tvmpatch.lowering.retrying import checked, unconditional
from tvmpatch.schedules.cuda.hardware import WARP
from tvmpatch.schedules.primitives import Atomic, Optimistic, Warps

from ..grid import grid_axis
from . import fragments, pipeline, products, steps
from .pipeline import asynchronous
from .steps import Program

__all__ = ["asynchronous", "lowered"]

MOST_THREADS = 1024  # No block has more.


def lowered(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite_loops(body, Warps, _on_warps)


def _on_warps(warps: tirx.For) -> tirx.Stmt:
    """If any `Optimistic` sum of the block is not finite, the block starts again, with the conditions. What was added
    atomically had its conditions the first time."""
    program = Program.of(fragments.resized(pipeline.laid_out(steps.fused(warps.body), warps)))
    thread, same_thread = tirx.Var("thread", "int64"), tirx.Var("same_thread", "int64")
    body = _run(program._replace(work=[*map(unconditional, program.work)]), warps, thread)
    sums = [(last_store(each).buffer, ()) for each in program.work if _holds(each, Optimistic)]
    if sums:
        check, has_failed = checked(sums, tirx.ForKind.UNROLLED)
        any_has_failed = tirx.call_extern("int32", "__syncthreads_or", has_failed.astype("int32")) > 0
        # If the compiler knew this number, it would keep addresses in registers from the first run for the second.
        number = tirx.Bind(same_thread, tirx.call_extern("int32", "thread_number").astype("int64") % MOST_THREADS)
        again = _run(
            program._replace(work=[each for each in program.work if not _holds(each, Atomic)]), warps, same_thread
        )
        # The last barrier frees the shared tiles, in case the block goes on to other rows.
        body = sequence(body, check, tirx.IfThenElse(any_has_failed, sequence(number, again, barrier()), None))
    axis = grid_axis(thread, "threadIdx.x", warps.extent * WARP)
    return tirx.AttrStmt(axis, "thread_extent", axis.dom.extent, sequence(*program.allocations, body))


def _run(program: Program, warps: tirx.For, thread: tirx.Var) -> tirx.Stmt:
    lane = thread % WARP
    work = fragments.skipping([products.lowered(each, lane) for each in program.work])
    loop = pipeline.pipelined(program.loop, sequence(*program.fetches), work)
    body = sequence(*program.before, *program.starts, loop, *fragments.totals(program.work), *program.after)
    body = fragments.with_quick_powers(fragments.distributed(body, lane))
    return substitute(body, {warps.loop_var: thread // WARP})


def _holds(statement: tirx.Stmt, primitive: type) -> bool:
    return find_loop(statement, primitive) is not None
