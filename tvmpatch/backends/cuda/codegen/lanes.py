"""Passes for threads that share a pixel's channels. Each such thread is a *lane*.

A lane moves a run of adjacent channels as one vector, and the lanes add up their sums by warp shuffles. The C functions
that these passes call are in vectors.h and prelude.h.
"""

import itertools
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import sym, tirx

from tvmpatch.lowering.nests import (
    changed,
    find_loop,
    found_in,
    integer,
    is_call,
    last_store,
    nest,
    nested,
    rewrite_loops,
    sequence,
    substitute,
)
from tvmpatch.schedules.primitives import AcrossLanes, Tasks, WholeWarps, Wide


def shuffled(body: tirx.Stmt) -> tirx.Stmt:
    """Lower each `AcrossLanes` loop. It becomes the last loop over a block's threads."""
    return rewrite_loops(body, Tasks, _with_shuffles) if find_loop(body, AcrossLanes) else body


def _with_shuffles(tasks: tirx.For) -> tirx.Stmt:
    """Every lane sums its own share and takes part in the shuffles. Then the first lane goes on with the total."""
    loops, task = nest(tasks)
    statements = tirx.stmt_list(task)
    found = [i for i, each in enumerate(statements) if isinstance(each, tirx.For) and AcrossLanes.marks(each)]
    if not found:
        return tasks
    before = statements[: found[0]]
    lanes = statements[found[0]]
    after = statements[found[0] + 1 :]
    allocations = [each for each in before if isinstance(each, tirx.AllocBuffer)]
    set_up = [each for each in before if not isinstance(each, tirx.AllocBuffer)]

    sums = last_store(lanes).buffer
    dtype = str(sums.dtype)
    # A thread whose query lies past the last skips its sum, and must still offer a number to the shuffles.
    zeros = updated(sums, lambda _: tirx.const(0, dtype))
    totals = updated(sums, lambda own: tirx.call_extern(dtype, "sum_lanes", own, lanes.extent.value))
    in_first_lane = tirx.IfThenElse(lanes.loop_var <= 0, sequence(*after), None)

    task = sequence(*allocations, *zeros, *set_up, lanes.body, *totals, in_first_lane)
    task = nested(loops, changed(lanes, kind=tirx.ForKind.PARALLEL, body=task, annotations={}))
    return changed(task, annotations=dict([*task.annotations.items(), WholeWarps().annotation]))


def updated(buffer: Any, change: Callable[[Any], Any]) -> list[tirx.Stmt]:
    """A store for each element of a small buffer, whose new value is `change` of the old one."""
    stores = []
    for element in itertools.product(*(range(int(side)) for side in buffer.shape)):
        indices = list(map(integer, element))
        stores.append(tirx.BufferStore(buffer, change(tirx.BufferLoad(buffer, indices)), indices))
    return stores


def widened(body: tirx.Stmt) -> tirx.Stmt:
    """In a `Wide` loop, each run of global memory is loaded into registers, stored or added to as one vector."""
    return rewrite_loops(body, Wide, _widened)


def has_wide_accesses(body: tirx.Stmt) -> bool:
    return any(Wide.marks(loop) and loop.extent.value > 1 for loop in found_in(body, tirx.For))


def _widened(loop: tirx.For) -> tirx.Stmt:
    """The loop then works on registers alone. Vector loads go before it, and a vector store or atomic add after it."""
    statement = loop.body
    if loop.extent.value == 1 or not isinstance(statement, tirx.IfThenElse | tirx.BufferStore | tirx.Evaluate):
        return loop
    if isinstance(statement, tirx.IfThenElse):  # The schedule made all the iterations pass or fail together.
        inner = _widened(changed(loop, body=statement.then_case))
        return tirx.IfThenElse(_at_start(loop, statement.condition), inner, None)

    is_atomic_add = isinstance(statement, tirx.Evaluate)
    if is_atomic_add:
        _, address, value = statement.value.args
        buffer, indices = address.args[0].source, address.args[0].indices
    else:
        buffer, indices, value = statement.buffer, statement.indices, statement.value
    registers = _Registers(loop)
    value = registers.with_loaded_runs(value)

    after = []
    if _is_run(loop, buffer, indices):
        held = registers.allocate(buffer.dtype)
        write = "add_lanes" if is_atomic_add else "store_lanes"
        after.append(_call(write, _address(loop, buffer, indices), held.data))
        buffer, indices = held, [loop.loop_var]
    elif is_atomic_add:
        return loop
    in_registers = changed(loop, body=tirx.BufferStore(buffer, value, indices), annotations={})
    return sequence(*registers.statements, in_registers, *after)


class _Registers:
    """The vectors that a `Wide` loop keeps in registers, and the `statements` that allocate and load them."""

    def __init__(self, loop: tirx.For) -> None:
        self.loop = loop
        self.statements: list[tirx.Stmt] = []

    def allocate(self, dtype: Any) -> Any:
        vector = tirx.decl_buffer([self.loop.extent], dtype, "lanes", scope="local")
        self.statements.append(tirx.AllocBuffer(vector))
        return vector

    def with_loaded_runs(self, value: Any) -> Any:
        """`value`, reading each of its runs from registers."""
        value = tvm_ffi.structural_map(value, (tvm.ir.Call, self._without_guard))
        return self._loaded(value, tirx.const(True))

    def _without_guard(self, call: Any) -> Any:
        """`if_then_else(test, run, 0)` needs no branch, as `load_lanes` takes the test and gives zeros if it fails."""
        if not is_call(call, "if_then_else"):
            return call
        test, value, _ = call.args
        if any(_is_run(self.loop, load.source, load.indices) for load in found_in(value, tvm.ir.TensorLoad)):
            return self._loaded(value, _at_start(self.loop, test))
        return call

    def _loaded(self, value: Any, test: Any) -> Any:
        def from_registers(load: Any) -> Any:
            if not _is_run(self.loop, load.source, load.indices):
                return load
            held = self.allocate(load.source.dtype)
            address = _address(self.loop, load.source, load.indices)
            self.statements.append(_call("load_lanes", held.data, address, test))
            return tirx.BufferLoad(held, [self.loop.loop_var])

        return tvm_ffi.structural_map(value, (tvm.ir.TensorLoad, from_registers))


def _is_run(loop: tirx.For, buffer: Any, indices: Any) -> bool:
    """Whether the loop reaches adjacent elements of global memory here, and 16 bytes at most."""
    line = sym.detect_linear_equation(indices[0], [loop.loop_var])
    fits = loop.extent.value * buffer.dtype.bits <= 128
    return buffer.scope() == "global" and fits and bool(line) and getattr(line[0], "value", None) == 1


def _at_start(loop: tirx.For, expr: Any) -> Any:
    return substitute(expr, {loop.loop_var: integer(0)})


def _address(loop: tirx.For, buffer: Any, indices: Any) -> Any:
    return tirx.address_of(tirx.BufferLoad(buffer, [_at_start(loop, indices[0])]))


def _call(function: str, *arguments: Any) -> tirx.Stmt:
    return tirx.Evaluate(tirx.call_extern("int32", function, *arguments))
