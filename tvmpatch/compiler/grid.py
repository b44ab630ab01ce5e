"""Mapping a flattened CUDA schedule onto a grid of blocks and threads.

The outermost nest of parallel loops is the grid, on one axis, as only that one is long enough for any batch. Each of
its iterations is a thread if it is `ThreadEach`, and otherwise a block. A block's threads are those of
`BlockEach`, or the loops bound to them. They share the iterations of any parallel nest further in.
"""

from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from tvmpatch.schedules.primitives import (
    BlockEach,
    GatherLanes,
    Tasks,
    ThreadEach,
)

from .nests import merge, rewrite_loops, substitute


class Launch(NamedTuple):
    function: tirx.PrimFunc
    blocks: Any  # an expression of the free sizes
    threads: list[int]


def into_passes(function: tirx.PrimFunc) -> tuple[list[tirx.PrimFunc], list[Any]]:
    """A function for each outermost loop, to launch in turn; and the buffers between them, which are now their last
    parameters."""
    statements = tirx.stmt_list(function.body)
    scratch = [each.buffer for each in statements if isinstance(each, tirx.AllocBuffer)]
    pointers = [tirx.Var(buffer.name, tirx.buffer_data_pointer_type(buffer)) for buffer in scratch]
    declarations = [each for each in statements if isinstance(each, tirx.DeclBuffer)]
    declarations += [tirx.DeclBuffer(buffer, data=pointer) for buffer, pointer in zip(scratch, pointers)]
    loops = [each for each in statements if isinstance(each, tirx.For)]
    return [
        tirx.PrimFunc([*function.params, *pointers], tirx.SeqStmt([*declarations, loop])) for loop in loops
    ], scratch


def on_grid(function: tirx.PrimFunc) -> Launch:
    *declarations, loop = function.body.seq
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
    if ThreadEach.marks(loop):
        count = ThreadEach.of(loop).threads
        tasks, body = _guarded(loop, block * count + thread)
        blocks, axes = (tasks + (count - 1)) // count, [_axis(thread, "threadIdx.x", count)]
    else:
        blocks, bindings, body = merge(loop, block)
        axes = [_axis(thread, "threadIdx.x", BlockEach.of(loop).threads)] if BlockEach.marks(loop) else []
        while isinstance(body, tirx.AttrStmt):
            axes.append(body.node)
            body = body.body
        body = tirx.stmt_seq(*bindings, _shared_out(body, axes))
    for axis in reversed([_axis(block, "blockIdx.x", blocks), *axes]):
        body = tirx.AttrStmt(axis, "thread_extent", axis.dom.extent, body)
    threads = [int(axis.dom.extent) for axis in reversed(axes)]
    return Launch(function.with_body(tirx.stmt_seq(*declarations, body)), blocks, threads)


def gather_then_store(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Split each `GatherLanes` store in two: its lanes collect in registers, and are stored at once."""

    def split(loop: tirx.For) -> tirx.Stmt:
        lane, guard = loop.loop_var, loop.body if isinstance(loop.body, tirx.IfThenElse) else None
        store = loop.body if guard is None else guard.then_case

        def at_first_lane(expr: Any) -> Any:
            return substitute(expr, {lane: loop.min})

        # The schedule made the lanes dense and aligned, but TVM cannot always see that through a fused loop.
        start = at_first_lane(store.indices[0]) // loop.extent * loop.extent
        lanes = tirx.decl_buffer([loop.extent], store.buffer.dtype, "lanes", scope="local")
        gather = tirx.BufferStore(lanes, store.value, [lane])
        write = tirx.BufferStore(store.buffer, tirx.BufferLoad(lanes, [lane]), [start + lane])
        body = tirx.stmt_seq(
            tirx.AllocBuffer(lanes),
            tirx.For(lane, loop.min, loop.extent, tirx.ForKind.UNROLLED, gather),
            tirx.For(lane, loop.min, loop.extent, loop.kind, write),
        )
        return body if guard is None else tirx.IfThenElse(at_first_lane(guard.condition), body, None)

    return function.with_body(rewrite_loops(function.body, GatherLanes, split))


def _shared_out(body: tirx.Stmt, axes: list[tirx.IterVar]) -> tirx.Stmt:
    thread, count = 0, 1
    for axis in axes:
        thread, count = thread * axis.dom.extent + axis.var, count * int(axis.dom.extent)

    def share(loop: tirx.For) -> tirx.Stmt:
        if not Tasks.marks(loop):
            return loop
        step = tirx.Var("step", "int64")
        tasks, guarded = _guarded(loop, step * count + thread)
        return tirx.For(step, loop.min, (tasks + (count - 1)) // count, tirx.ForKind.SERIAL, guarded)

    return tvm_ffi.structural_map(body, (tirx.For, share))


def _guarded(loop: tirx.For, counter: Any) -> tuple[Any, tirx.Stmt]:
    tasks, bindings, body = merge(loop, counter)
    return tasks, tirx.IfThenElse(counter < tasks, tirx.stmt_seq(*bindings, body), None)


def _axis(variable: Any, tag: str, extent: Any) -> tirx.IterVar:
    zero = tirx.IntImm("int64", 0)
    return tirx.IterVar(tvm.ir.Range.from_min_extent(zero, zero + extent), variable, tirx.IterVar.ThreadIndex, tag)
