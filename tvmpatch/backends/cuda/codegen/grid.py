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
    """One GPU kernel with the size of its grid."""

    function: tirx.PrimFunc
    blocks: Any  # This is an expression of the dynamic sizes.
    threads: int
    resident: int = 1  # So many blocks must fit a multiprocessor's registers.
    shared_bytes: int = 0  # It asks for so much dynamic shared memory.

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
    parameters = [*function.params, *pointers]
    passes = [tirx.PrimFunc(parameters, tirx.SeqStmt([*declarations, loop])) for loop in loops]
    return passes, scratch


def on_grid(function: tirx.PrimFunc) -> Launch:
    """Replace a function's parallel loops by the numbers of the block and the thread."""
    *declarations, loop = function.body.seq
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
    if ThreadEach.marks(loop):
        threads = ThreadEach.of(loop).threads
        tasks, body = _task(loop, block * threads + thread)
        blocks = (tasks + (threads - 1)) // threads
        if InFlight.marks(loop):
            body = loads_first([body])
    else:
        threads = BlockEach.of(loop).threads
        blocks, bindings, body = merge(loop, block)
        body = tvm_ffi.structural_map(body, (tirx.AttrStmt, lambda bound: _unbound(bound, thread)))
        body = rewrite_loops(body, Tasks, lambda inner: _shared_out(inner, thread, threads, Lean.marks(loop)))
        body = sequence(*bindings, body)
    for axis in (grid_axis(thread, "threadIdx.x", threads), grid_axis(block, "blockIdx.x", blocks)):
        body = tirx.AttrStmt(axis, "thread_extent", axis.dom.extent, body)
    function = function.with_body(tirx.stmt_seq(*declarations, body))
    return Launch(function, blocks, threads, lean.resident(loop, threads))


def _unbound(bound: tirx.AttrStmt, thread: tirx.Var) -> tirx.Stmt:
    """A loop that the schedule bound to the threads takes the grid's own thread number."""
    return substitute(bound.body, {bound.node.var: thread}) if bound.attr_key == "thread_extent" else bound


def _shared_out(loop: tirx.For, thread: tirx.Var, threads: int, is_lean: bool) -> tirx.Stmt:
    """Share a nest's tasks among a block's threads. In each step, neighbouring threads take neighbouring tasks."""
    step = tirx.Var("step", "int64")
    tasks = merge(loop, thread)[0]
    steps = (tasks + (threads - 1)) // threads
    is_constant = isinstance(tasks, tirx.IntImm)
    if WholeWarps.marks(loop) and tasks.value % WARP:  # The spare threads of the last warp repeat the first tasks.
        counter = step * threads + thread
        _, task = _task(loop, tirx.truncmod(counter, tasks), exists=True)
        return serial(step, steps, tirx.IfThenElse(counter < tasks + -tasks.value % WARP, task, None))
    if InFlight.marks(loop) and is_constant:
        return _in_rounds(loop, thread, threads, tasks.value)
    # Only a lean kernel drops this test, as the others were timed and tuned with it.
    all_exist = is_lean and is_constant and tasks.value % threads == 0
    _, task = _task(loop, step * threads + thread, all_exist)
    return serial(step, steps, task)


def _in_rounds(loop: tirx.For, thread: tirx.Var, threads: int, tasks: int) -> tirx.Stmt:
    """In each round, a thread starts the loads of several steps before it waits for any of them."""
    steps = -(-tasks // threads)
    most_steps = max(MOST_IN_FLIGHT // len(found_in(loop, tirx.BufferStore)), 1)
    rounds = -(-steps // most_steps)
    steps_per_round = -(-steps // rounds)
    counter = tirx.Var("step", "int64")
    first = counter * steps_per_round if rounds > 1 else integer(0)
    statements = []
    for i in range(steps_per_round):
        # A step that is whole even in the last round needs no test.
        is_whole = ((rounds - 1) * steps_per_round + i + 1) * threads <= tasks
        statements.append(_task(loop, (first + i) * threads + thread, is_whole)[1])
    body = loads_first(statements)
    return serial(counter, rounds, body) if rounds > 1 else body


def _task(loop: tirx.For, counter: Any, exists: bool = False) -> tuple[Any, tirx.Stmt]:
    """The number of a nest's tasks, and the task with that `counter`. Unless it surely `exists`, it is tested."""
    tasks, bindings, body = merge(loop, counter)
    body = sequence(*bindings, body)
    return tasks, body if exists else tirx.IfThenElse(counter < tasks, body, None)


def grid_axis(variable: Any, tag: str, extent: Any) -> tirx.IterVar:
    zero = tirx.IntImm("int64", 0)
    return tirx.IterVar(tvm.ir.Range.from_min_extent(zero, zero + extent), variable, tirx.IterVar.ThreadIndex, tag)
