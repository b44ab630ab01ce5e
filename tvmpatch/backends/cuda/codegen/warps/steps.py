"""Making a warp's `Steps` loops one loop.

A softmax cannot be fused as it stands, since its exponentials need the peak of all the steps. They take the peak so far
instead. Whenever that rises, every sum so far shrinks by the same factor. The results do not depend on the peak, which
only keeps the exponentials in range. So it rises only when a score lies well above it, and that is seldom.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from tvmpatch.lowering.nests import (
    changed,
    find_loop,
    found_in,
    integer,
    last_store,
    sequence,
    substitute,
    with_stores,
)
from tvmpatch.lowering.tiles import replaced, reshaped
from tvmpatch.schedules.primitives import Rows, RunningPeak, Skips, Steps

from ..wide import is_shared
from .fragments import QUAD, in_any_row

SLACK = 3  # A score may lie so far above the peak.


class Program(NamedTuple):
    """A warp's statements, sorted by when they run."""

    allocations: list[tirx.Stmt]
    before: list[tirx.Stmt]
    starts: list[tirx.Stmt]  # These give the sums their first values.
    loop: tirx.For
    fetches: list[tirx.Stmt]  # In each step, these fill shared tiles.
    work: list[tirx.Stmt]  # This is the rest of a step.
    after: list[tirx.Stmt]

    @classmethod
    def of(cls, body: tirx.Stmt) -> "Program":
        """A statement outside the `Steps` loops comes after them if it needs anything that they give."""
        allocations, others = _parted(tirx.stmt_list(body), lambda each: isinstance(each, tirx.AllocBuffer))
        loops, others = _parted(others, lambda each: isinstance(each, tirx.For) and Steps.marks(each))
        counter = loops[0].loop_var
        step = [each for loop in loops for each in tirx.stmt_list(substitute(loop.body, {loop.loop_var: counter}))]
        inner, step = _parted(step, lambda each: isinstance(each, tirx.AllocBuffer))
        given = {name for each in step for name in _written(each)}
        starts, others = _parted(others, lambda each: bool(_written(each) & given))
        before, after = [], []
        for each in others:
            if _read(each) & given:
                given |= _written(each)
                after.append(each)
            else:
                before.append(each)
        fetches, work = _parted(step, _is_fetch)
        return cls([*allocations, *inner], before, starts, loops[0], fetches, work, after)

    @property
    def body(self) -> tirx.Stmt:
        loop = changed(self.loop, body=sequence(*self.fetches, *self.work))
        return sequence(*self.allocations, *self.before, *self.starts, loop, *self.after)


def fused(body: tirx.Stmt) -> Program:
    program = Program.of(body)
    tests, work = _parted(program.work, lambda each: find_loop(each, Skips) is not None)
    program = _with_running_peak(program._replace(work=[*tests, *work]))
    body = program.body
    for tile, axis in _tiles_of_steps(program):
        shape = [1 if i == axis else side for i, side in enumerate(tile.shape)]
        body = reshaped(body, tile, shape, functools.partial(_first_along, axis))
    return Program.of(body)


def _tiles_of_steps(program: Program) -> list[tuple[Any, int]]:
    """The tiles that have a part for each step, and the axis that those lie along."""
    found = {}
    for store in found_in(sequence(*program.fetches, *program.work), tirx.BufferStore):
        for axis, index in enumerate(store.indices):
            if index.same_as(program.loop.loop_var) and store.buffer.scope() != "global":
                found[store.buffer.name] = store.buffer, axis
    return list(found.values())


def _first_along(axis: int, indices: list[Any]) -> list[Any]:
    return [integer(0) if i == axis else index for i, index in enumerate(indices)]


def _with_running_peak(program: Program) -> Program:
    found = [i for i, each in enumerate(program.work) if find_loop(each, RunningPeak)]
    if not found:
        return program
    (place,) = found
    peak = last_store(program.work[place]).buffer
    (start,), sums = _parted(program.starts, lambda each: peak.name in _written(each))
    indices = last_store(start).indices
    top, factor = (tirx.decl_buffer(peak.shape, peak.dtype, name, scope="local") for name in ("top", "shrink"))
    old, new = (tirx.BufferLoad(tile, indices) for tile in (peak, top))

    def for_each_row(tile: Any, value: Any) -> tirx.Stmt:
        return with_stores(start, lambda _: tirx.BufferStore(tile, value, indices))

    def shrunk(nest: tirx.Stmt) -> tirx.Stmt:
        store = last_store(nest)
        own_row = {find_loop(start, Rows).loop_var: find_loop(nest, Rows).loop_var}
        value = tirx.BufferLoad(store.buffer, store.indices) * substitute(tirx.BufferLoad(factor, indices), own_row)
        return with_stores(nest, lambda _: tirx.BufferStore(store.buffer, value, store.indices))

    rise = sequence(
        for_each_row(top, tirx.call_extern(str(peak.dtype), "max_lanes", new, QUAD)),
        for_each_row(factor, tirx.exp2(old - new)),
        for_each_row(peak, new),
        *map(shrunk, sums),
    )
    is_far_above = new > old + tirx.const(SLACK, peak.dtype)
    update = [
        for_each_row(top, old),
        replaced(program.work[place], peak, top, list, tirx.Evaluate(0)),
        tirx.IfThenElse(in_any_row(find_loop(start, Rows), is_far_above.astype("int32")), rise, None),
    ]
    allocations = [*program.allocations, *map(tirx.AllocBuffer, (top, factor))]
    return program._replace(allocations=allocations, work=[*program.work[:place], *update, *program.work[place + 1 :]])


def _is_fetch(statement: tirx.Stmt) -> bool:
    fills_shared = any(is_shared(store.buffer) for store in found_in(statement, tirx.BufferStore))
    return fills_shared and find_loop(statement, Rows) is None


def _written(statement: tirx.Stmt) -> set[str]:
    return {store.buffer.name for store in found_in(statement, tirx.BufferStore)}


def _read(statement: tirx.Stmt) -> set[str]:
    return {load.source.name for load in found_in(statement, tvm.ir.TensorLoad)}


def _parted(statements: list[Any], is_chosen: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
    return [each for each in statements if is_chosen(each)], [each for each in statements if not is_chosen(each)]
