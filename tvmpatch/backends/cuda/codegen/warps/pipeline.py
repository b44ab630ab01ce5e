"""Fetching a step's shared tiles during the step before. Each tile has two halves, which the steps use in turn."""

import functools
from typing import Any

import tvm
from tvm import tirx

from tvmpatch.lowering.nests import (
    barrier,
    changed,
    find_loop,
    found_in,
    integer,
    is_call,
    rewrite_loops,
    sequence,
    substitute,
)
from tvmpatch.lowering.tiles import reshaped
from tvmpatch.schedules.cuda.hardware import VECTOR_BYTES
from tvmpatch.schedules.primitives import Asynchronous, Rows, Tasks

from ..wide import is_shared
from .steps import Program


def laid_out(program: Program, warps: tirx.For) -> tirx.Stmt:
    """Give each fetched tile its two halves, and each warp its own tiles. A line of a tile gets an odd number of
    vectors, so that 8 lines in a row meet in no bank."""
    body = program.body
    for statement in (*program.fetches, *program.work):
        tiles = [store.buffer for store in found_in(statement, tirx.BufferStore) if is_shared(store.buffer)]
        if not tiles:
            continue
        leading = {}
        if find_loop(statement, Rows) is None:
            leading[program.loop.loop_var % 2] = 2
        if find_loop(statement, Tasks) is None:
            leading[warps.loop_var] = warps.extent.value
        *lines, length = map(int, tiles[0].shape)
        vector = VECTOR_BYTES * 8 // tiles[0].dtype.bits
        shape = [*leading.values(), *lines, (-(-length // vector) | 1) * vector]
        body = reshaped(body, tiles[0], shape, list(leading).__add__)
    return body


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
