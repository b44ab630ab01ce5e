"""Summing in blocks, and those in blocks, so that a long sum is as accurate as a short one.

A reduction's loop has a period for each level. After that many iterations, the level's sum
is carried into the next level and starts again from 0. The first level is the accumulator itself, so the work inside
the loop stays as it was scheduled.
"""

from typing import Any

from tvm import tirx

from tvmpatch.schedules.primitives import Cascade

from .nests import changed, integer, last_store, rewrite_loops, sequence, uses


def cascade(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite_loops(body, Cascade, _cascaded)


def _cascaded(loop: tirx.For) -> tirx.Stmt:
    """`put` and `get` reach one level's sum. Level 0 is the reduction's own, and the others are the carries."""
    total = last_store(loop)
    periods = Cascade.of(loop).periods
    tile = _tile(loop, total)
    counters = [each.loop_var for each in tile if isinstance(each, tirx.For)] or [integer(0)]
    shape = [each.extent for each in tile if isinstance(each, tirx.For)] or [integer(1)]
    carries = [tirx.decl_buffer(shape, total.buffer.dtype, "carry", scope="local") for _ in periods]
    levels = [(total.buffer, list(total.indices)), *((carry, counters) for carry in carries)]
    zero = tirx.const(0, total.buffer.dtype)

    def put(level: int, value: Any) -> tirx.Stmt:
        return tirx.BufferStore(levels[level][0], value, levels[level][1])

    def get(level: int) -> Any:
        return tirx.BufferLoad(*levels[level])

    def over_tile(*statements: tirx.Stmt) -> tirx.Stmt:
        body = sequence(*statements)
        for each in reversed(tile):
            body = changed(each, body=body) if isinstance(each, tirx.For) else tirx.IfThenElse(each, body, None)
        return body

    top = len(periods)
    carrying = sequence()
    for level, period in reversed(list(enumerate(periods))):
        carry = over_tile(put(level + 1, get(level + 1) + get(level)), put(level, zero))
        carrying = tirx.IfThenElse(loop.loop_var % period >= period - 1, sequence(carry, carrying), None)
    start = over_tile(put(top, get(0)), *(put(level, zero) for level in range(top)))
    summing = changed(loop, body=sequence(loop.body, carrying))
    finish = over_tile(put(0, sum(map(get, range(1, top + 1)), get(0))))
    return sequence(*map(tirx.AllocBuffer, carries), start, summing, finish)


def _tile(loop: tirx.For, total: tirx.BufferStore) -> list[Any]:
    """The loops and conditions, inside `loop`, that pick the accumulator's elements."""
    tile, summed, node = [], [loop.loop_var], loop
    while not isinstance(node, tirx.BufferStore):
        node = tirx.stmt_list(node.body if isinstance(node, tirx.For) else node.then_case)[-1]
        if isinstance(node, tirx.For) and any(uses(index, [node.loop_var]) for index in total.indices):
            tile.append(node)
        elif isinstance(node, tirx.For):
            summed.append(node.loop_var)
        elif isinstance(node, tirx.IfThenElse) and not uses(node.condition, summed):
            tile.append(node.condition)
    return tile
