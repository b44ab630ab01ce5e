"""Mapping a flattened CUDA schedule onto a grid of blocks and threads.

The outermost nest of parallel loops is the grid, on one axis, as only that one is long enough for any batch. Each of
its iterations is a thread if it is `ThreadEach`, and a block if it is `BlockEach`. A block's threads share the
iterations of any parallel nest further in, and one loop may be bound to them.
"""

from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from tvmpatch.lowering.nests import found_in, integer, merge, rewrite_loops, sequence, serial, substitute
from tvmpatch.schedules.cuda.hardware import WARP
from tvmpatch.schedules.primitives import BlockEach, InFlight, Lean, Tasks, ThreadEach, WholeWarps

from . import lean
from .flight import loads_first

MOST_IN_FLIGHT = 32  # Each load in flight takes a register.


class Launch(NamedTuple):
    function: tirx.PrimFunc
    blocks: Any  # This is an expression of the dynamic sizes.
    threads: int
    resident: int = 1  # So many blocks must fit a multiprocessor's registers.

    @property
    def name(self) -> str:
        return str(self.function.attrs["global_symbol"])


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
        tasks, body = _task(loop, block * count + thread)
        blocks, body = (tasks + (count - 1)) // count, loads_first([body]) if InFlight.marks(loop) else body
    else:
        count = BlockEach.of(loop).threads
        blocks, bindings, body = merge(loop, block)
        body = tvm_ffi.structural_map(body, (tirx.AttrStmt, lambda bound: _unbound(bound, thread)))
        body = sequence(
            *bindings, rewrite_loops(body, Tasks, lambda inner: _shared_out(inner, thread, count, Lean.marks(loop)))
        )
    for axis in (grid_axis(thread, "threadIdx.x", count), grid_axis(block, "blockIdx.x", blocks)):
        body = tirx.AttrStmt(axis, "thread_extent", axis.dom.extent, body)
    return Launch(function.with_body(tirx.stmt_seq(*declarations, body)), blocks, count, lean.resident(loop, count))


def _unbound(bound: tirx.AttrStmt, thread: tirx.Var) -> tirx.Stmt:
    return substitute(bound.body, {bound.node.var: thread}) if bound.attr_key == "thread_extent" else bound


def _shared_out(loop: tirx.For, thread: tirx.Var, count: int, is_lean: bool) -> tirx.Stmt:
    """A thread takes every `count`-th task."""
    step, tasks = tirx.Var("step", "int64"), merge(loop, thread)[0]
    steps = (tasks + (count - 1)) // count
    if WholeWarps.marks(loop) and tasks.value % WARP:  # The spare threads of the last warp repeat the first tasks.
        counter = step * count + thread
        task = _task(loop, tirx.truncmod(counter, tasks), exists=True)[1]
        return serial(step, steps, tirx.IfThenElse(counter < tasks + -tasks.value % WARP, task, None))
    if not (InFlight.marks(loop) and isinstance(tasks, tirx.IntImm)):
        all_exist = is_lean and isinstance(tasks, tirx.IntImm) and tasks.value % count == 0
        return serial(step, steps, _task(loop, step * count + thread, all_exist)[1])
    together = max(MOST_IN_FLIGHT // len(found_in(loop, tirx.BufferStore)), 1)
    rounds = -(-steps.value // together)
    each = -(-steps.value // rounds)
    first = step * each if rounds > 1 else integer(0)
    # A step that is whole in every round needs no test.
    whole = [((rounds - 1) * each + i + 1) * count <= tasks.value for i in range(each)]
    body = loads_first([_task(loop, (first + i) * count + thread, whole[i])[1] for i in range(each)])
    return serial(step, rounds, body) if rounds > 1 else body


def _task(loop: tirx.For, counter: Any, exists: bool = False) -> tuple[Any, tirx.Stmt]:
    """The number of a nest's tasks, and one of them."""
    tasks, bindings, body = merge(loop, counter)
    body = sequence(*bindings, body)
    return tasks, body if exists else tirx.IfThenElse(counter < tasks, body, None)


def grid_axis(variable: Any, tag: str, extent: Any) -> tirx.IterVar:
    zero = tirx.IntImm("int64", 0)
    return tirx.IterVar(tvm.ir.Range.from_min_extent(zero, zero + extent), variable, tirx.IterVar.ThreadIndex, tag)
