"""Threads that share a pixel's channels: each moves a vector of them at once, and they add up their sums by shuffles.

The functions that these passes call are in vectors.h and prelude.h.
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
    last_store,
    nest,
    nested,
    rewrite_loops,
    sequence,
    substitute,
)
from tvmpatch.schedules.primitives import AcrossLanes, Tasks, WholeWarps, Wide


def shuffled(body: tirx.Stmt) -> tirx.Stmt:
    """An `AcrossLanes` loop becomes the last loop over a block's threads. All of them take part in the shuffles, and
    the first goes on with the total."""

    def with_lanes(tasks: tirx.For) -> tirx.Stmt:
        loops, task = nest(tasks)
        statements = tirx.stmt_list(task)
        found = [i for i, each in enumerate(statements) if isinstance(each, tirx.For) and AcrossLanes.marks(each)]
        if not found:
            return tasks
        before, lanes, after = statements[: found[0]], statements[found[0]], statements[found[0] + 1 :]
        first = tirx.IfThenElse(lanes.loop_var <= 0, sequence(*after), None)
        # A thread whose query lies past the last skips its sum, and must still have something to offer.
        sums = last_store(lanes).buffer
        allocations = [each for each in before if isinstance(each, tirx.AllocBuffer)]
        others = [each for each in before if not isinstance(each, tirx.AllocBuffer)]
        zeros = _each(sums, lambda _: tirx.const(0, str(sums.dtype)))
        totals = _each(sums, lambda own: tirx.call_extern(str(sums.dtype), "sum_lanes", own, lanes.extent.value))
        task = sequence(*allocations, *zeros, *others, lanes.body, *totals, first)
        task = changed(lanes, kind=tirx.ForKind.PARALLEL, body=task, annotations={})
        task = nested(loops, task)
        return changed(task, annotations=dict([*task.annotations.items(), WholeWarps().annotation]))

    return rewrite_loops(body, Tasks, with_lanes) if find_loop(body, AcrossLanes) else body


def _each(sums: Any, change: Callable[[Any], Any]) -> list[tirx.Stmt]:
    elements = ([*map(integer, index)] for index in itertools.product(*(range(int(side)) for side in sums.shape)))
    return [tirx.BufferStore(sums, change(tirx.BufferLoad(sums, at)), at) for at in elements]


def widened(body: tirx.Stmt) -> tirx.Stmt:
    """In a `Wide` loop, each run of global memory is loaded into registers, stored or added to as one vector."""
    return rewrite_loops(body, Wide, _widened)


def has_wide_accesses(body: tirx.Stmt) -> bool:
    return any(Wide.marks(loop) and loop.extent.value > 1 for loop in found_in(body, tirx.For))


def _widened(loop: tirx.For) -> tirx.Stmt:
    if loop.extent.value == 1 or not isinstance(loop.body, tirx.IfThenElse | tirx.BufferStore | tirx.Evaluate):
        return loop
    if isinstance(loop.body, tirx.IfThenElse):  # The schedule made the lanes pass or fail together.
        inner = _widened(changed(loop, body=loop.body.then_case))
        return tirx.IfThenElse(_first(loop, loop.body.condition), inner, None)
    statement, before, after = loop.body, [], []

    def registers(like: Any) -> Any:
        before.append(tirx.AllocBuffer(tirx.decl_buffer([loop.extent], like.dtype, "lanes", scope="local")))
        return before[-1].buffer

    def loaded(value: Any, wanted: Any) -> Any:
        """With its runs in registers. They hold zeros unless they are `wanted`."""

        def from_registers(load: Any) -> Any:
            if not _is_run(loop, load.source, load.indices):
                return load
            held = registers(load.source)
            before.append(_call("load_lanes", held.data, _address(loop, load.source, load.indices), wanted))
            return tirx.BufferLoad(held, [loop.loop_var])

        return tvm_ffi.structural_map(value, (tvm.ir.TensorLoad, from_registers))

    def unguarded(call: Any) -> Any:
        is_guard = call.op.name.endswith("if_then_else")
        if is_guard and any(_is_run(loop, x.source, x.indices) for x in found_in(call.args[1], tvm.ir.TensorLoad)):
            return loaded(call.args[1], _first(loop, call.args[0]))
        return call

    if isinstance(statement, tirx.BufferStore):
        write, buffer, indices, value = "store_lanes", statement.buffer, statement.indices, statement.value
    else:
        _, address, value = statement.value.args
        write, buffer, indices = "add_lanes", address.args[0].source, address.args[0].indices
    value = loaded(tvm_ffi.structural_map(value, (tvm.ir.Call, unguarded)), tirx.const(True))
    if _is_run(loop, buffer, indices):
        held = registers(buffer)
        after.append(_call(write, _address(loop, buffer, indices), held.data))
        buffer, indices = held, [loop.loop_var]
    elif write == "add_lanes":
        return loop
    return sequence(*before, changed(loop, body=tirx.BufferStore(buffer, value, indices), annotations={}), *after)


def _is_run(loop: tirx.For, buffer: Any, indices: Any) -> bool:
    line = sym.detect_linear_equation(indices[0], [loop.loop_var])
    fits = loop.extent.value * buffer.dtype.bits <= 128
    return buffer.scope() == "global" and fits and bool(line) and getattr(line[0], "value", None) == 1


def _first(loop: tirx.For, expr: Any) -> Any:
    return substitute(expr, {loop.loop_var: integer(0)})


def _address(loop: tirx.For, buffer: Any, indices: Any) -> Any:
    return tirx.address_of(tirx.BufferLoad(buffer, [_first(loop, indices[0])]))


def _call(function: str, *arguments: Any) -> tirx.Stmt:
    return tirx.Evaluate(tirx.call_extern("int32", function, *arguments))
