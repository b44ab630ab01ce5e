"""Fetching a step's shared tiles during the step before. Each tile has two halves, which the steps use in turn."""

import functools
from typing import Any

import tvm
from tvm import tirx

from tvmpatch.lowering.nests import (
    barrier,
    changed,
    found_in,
    integer,
    is_call,
    rewrite_loops,
    sequence,
    substitute,
)
from tvmpatch.lowering.tiles import reshaped
from tvmpatch.schedules.cuda.hardware import VECTOR_BYTES
from tvmpatch.schedules.primitives import Asynchronous, Steps

from ..wide import is_shared


def doubled(body: tirx.Stmt) -> tirx.Stmt:
    """A line of a tile also gets an odd number of vectors, so that 8 lines in a row meet in no bank."""
    (step,) = (loop.loop_var for loop in found_in(body, tirx.For) if Steps.marks(loop))
    for tile in filter(is_shared, [each.buffer for each in found_in(body, tirx.AllocBuffer)]):
        *lines, length = map(int, tile.shape)
        vector = VECTOR_BYTES * 8 // tile.dtype.bits
        padded = (-(-length // vector) | 1) * vector
        body = reshaped(body, tile, [2, *lines, padded], functools.partial(_in_half, step))
    return body


def _in_half(step: tirx.Var, indices: list[Any]) -> list[Any]:
    return [step % 2, *indices]


def pipelined(loop: tirx.For, fetch: tirx.Stmt, work: tirx.Stmt) -> tirx.Stmt:
    """One barrier in each step says both that its tiles have come, and that the other halves are free."""
    step = loop.loop_var
    ahead = tirx.IfThenElse(step + 1 < loop.extent, substitute(fetch, {step: step + 1}), None)
    wait = tirx.Evaluate(tirx.call_extern("int32", "wait_for_copies"))
    body = sequence(wait, barrier(), ahead, work)
    return sequence(substitute(fetch, {step: integer(0)}), changed(loop, body=body))


def asynchronous(body: tirx.Stmt) -> tirx.Stmt:
    """Lower each `Asynchronous` loop. The arrays must be aligned."""
    return rewrite_loops(body, Asynchronous, _started)


def _started(loop: tirx.For) -> tirx.Stmt:
    if isinstance(loop.body, tirx.IfThenElse):  # The schedule made all the iterations pass or fail together.
        test = substitute(loop.body.condition, {loop.loop_var: integer(0)})
        return tirx.IfThenElse(test, _started(changed(loop, body=loop.body.then_case)), None)
    return _copy(loop, loop.body.value)


def _copy(loop: tirx.For, value: Any) -> tirx.Stmt:
    """The value is a load, a constant, or a choice between those that is the same for the whole loop."""
    store = loop.body
    at_start = functools.partial(substitute, values={loop.loop_var: integer(0)})
    if is_call(value, "if_then_else"):
        test, chosen, otherwise = value.args
        return tirx.IfThenElse(at_start(test), _copy(loop, chosen), _copy(loop, otherwise))
    if not isinstance(value, tvm.ir.TensorLoad):
        return changed(loop, body=tirx.BufferStore(store.buffer, value, store.indices), annotations={})
    nbytes = loop.extent.value * store.buffer.dtype.bits // 8
    addresses = (tirx.address_of(at_start(each)) for each in (tirx.BufferLoad(store.buffer, store.indices), value))
    return tirx.Evaluate(tirx.call_extern("int32", f"start_copy<{nbytes}>", *addresses))
