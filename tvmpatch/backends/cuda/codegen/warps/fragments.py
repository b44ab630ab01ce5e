"""Dealing a warp's tiles out to its lanes, as tensor cores want them. A lane's share of a tile is its *fragment*.

Of a tile's 16 rows, lane `l` has `l // 4` and the one 8 below. Of every 8 columns it has the pair from `l % 4 * 2`. So
four neighbouring lanes, a *quad*, share two rows, and all four hold a tile that has only rows.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvmpatch.lowering.nests import (
    accesses,
    changed,
    find_loop,
    found_in,
    integer,
    is_call,
    last_store,
    loops_in,
    reindex,
    rewrite_loops,
    sequence,
    substitute,
    unrolled,
    uses,
)
from tvmpatch.lowering.tiles import reshaped
from tvmpatch.schedules.cuda.hardware import WARP
from tvmpatch.schedules.primitives import Atomic, Columns, Rows, RunningPeak, Skips, WarpProduct, WarpTasks, Wide

from ..lanes import updated
from ..wide import is_shared

QUAD = 4


def is_fragment(buffer: Any) -> bool:
    return buffer.scope() == "local"


def resized(body: tirx.Stmt) -> tirx.Stmt:
    """Shrink each tile in registers to a fragment. The loops that first fill it tell its rows from its columns."""
    loops = loops_in(body)
    for tile in filter(is_fragment, [each.buffer for each in found_in(body, tirx.AllocBuffer)]):
        shape = []
        for side, index in zip(map(int, tile.shape), accesses(body, tile)[0].indices):
            along = [loop for loop in loops if uses(index, [loop.loop_var])]
            if any(map(Rows.marks, along)):
                side = 2
            elif any(map(Columns.marks, along)):
                side = -(-side // 8) * 2
            shape.append(side)
        body = reshaped(body, tile, shape, list)
    return body


def in_fragments(node: Any, counter: tirx.Var, own: Any) -> Any:
    """Where the counter indexes a fragment, put the number of the lane's `own` element."""
    return reindex(node, is_fragment, lambda indices: [substitute(index, {counter: own}) for index in indices])


def distributed(body: tirx.Stmt, lane: Any) -> tirx.Stmt:
    """Have each lane run only its own iterations of the `Rows`, `Columns` and `WarpTasks` loops."""
    body = rewrite_loops(body, WarpTasks, functools.partial(_own_tasks, lane))
    body = rewrite_loops(body, Rows, functools.partial(_own_rows, lane))
    return rewrite_loops(body, Columns, functools.partial(_own_columns, lane))


def _own_tasks(lane: Any, loop: tirx.For) -> tirx.Stmt:
    """Tasks that read shared memory first wait for the lanes that filled it."""
    outer = loop
    inner = loop.body
    turn = tirx.Var("turn", "int64")
    task = turn * WARP + lane
    if isinstance(inner, tirx.For) and not inner.annotations:
        count = outer.extent.value * inner.extent.value
        body = substitute(inner.body, {outer.loop_var: task // inner.extent, inner.loop_var: task % inner.extent})
    else:
        count = outer.extent.value
        body = substitute(inner, {outer.loop_var: task})
    tasks = unrolled(turn, -(-count // WARP), tirx.IfThenElse(task < count, body, None))
    if any(is_shared(load.source) for load in found_in(body, tvm.ir.TensorLoad)):
        return sequence(tirx.Evaluate(tirx.call_extern("int32", "__syncwarp")), tasks)
    return tasks


def _own_rows(lane: Any, loop: tirx.For) -> tirx.Stmt:
    half = tirx.Var("half_tile", "int64")
    body = in_fragments(loop.body, loop.loop_var, half)
    return unrolled(half, 2, substitute(body, {loop.loop_var: half * 8 + lane // QUAD}))


def _own_columns(lane: Any, loop: tirx.For) -> tirx.Stmt:
    eight, in_pair = tirx.Var("eight", "int64"), tirx.Var("in_pair", "int64")
    body = in_fragments(loop.body, loop.loop_var, eight * 2 + in_pair)
    if loop.extent.value % 8:
        body = tirx.IfThenElse(loop.loop_var < loop.extent, body, None)
    pair = unrolled(in_pair, 2, substitute(body, {loop.loop_var: eight * 8 + lane % QUAD * 2 + in_pair}))
    if Columns.of(loop).paired:
        pair = changed(pair, annotations=dict([Wide().annotation]))
    return unrolled(eight, -(-loop.extent.value // 8), pair)


def totals(work: Sequence[tirx.Stmt]) -> list[tirx.Stmt]:
    """Each lane sums its own columns of a row, and the quad adds up those sums after the last step."""
    found = []
    for fragment in (last_store(statement).buffer for statement in work if _sums_a_row(statement)):
        found += updated(fragment, lambda own: tirx.call_extern(str(own.ty.dtype), "sum_lanes", own, QUAD))
    return found


def _sums_a_row(statement: tirx.Stmt) -> bool:
    columns = find_loop(statement, Columns)
    if (
        columns is None
        or not isinstance(statement, tirx.For)
        or any(find_loop(statement, kind) for kind in (RunningPeak, WarpProduct, Atomic))
    ):
        return False
    store = last_store(statement)
    return is_fragment(store.buffer) and not any(uses(index, [columns.loop_var]) for index in store.indices)


def in_any_row(rows: tirx.For, flag: Any) -> Any:
    """Whether a flag that reads fragments is set in any iteration of that loop."""
    upper, lower = (substitute(flag, {rows.loop_var: integer(half)}) for half in (0, 1))
    return tirx.call_extern("int32", "any_lane", upper | lower) > 0


def skipping(work: list[tirx.Stmt]) -> tirx.Stmt:
    """If a step starts with a test that `Skips`, the rest runs only if some row passes, and takes it as passed."""
    test, *others = work
    rows = find_loop(test, Skips)
    if rows is None:
        return sequence(*work)
    store = last_store(test)

    def passed(load: Any) -> Any:
        return tirx.const(1, "int32") if load.source.same_as(store.buffer) else load

    rest = tvm_ffi.structural_map(sequence(*others), (tvm.ir.TensorLoad, passed))
    return sequence(test, tirx.IfThenElse(in_any_row(rows, tirx.BufferLoad(store.buffer, store.indices)), rest, None))


def with_quick_powers(body: tirx.Stmt) -> tirx.Stmt:
    """CUDA's own `exp2f` spends three more instructions on results below 2^-126, which no softmax needs."""

    def quick(call: Any) -> Any:
        is_float32_power = is_call(call, "exp2") and str(call.ty.dtype) == "float32"
        return tirx.call_extern("float32", "power_of_two", call.args[0]) if is_float32_power else call

    return tvm_ffi.structural_map(body, (tvm.ir.Call, quick))
