"""Skipping the iterations of a reduction that have no terms.

Its loops are `Sparse`, and its term is conditional. Each condition moves out to the innermost loop that
it depends on. There it narrows the loop's range if it is a bound, and otherwise guards the loops further in.
"""

from typing import Any

from tvm import tirx

from tvmpatch.schedules.primitives import Sparse

from .nests import changed, conditions_of, last_store, linear, loops_in, rewrite_loops, uses, with_stores


def skip_missing_terms(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite_loops(body, Sparse, _narrowed)


def _narrowed(loop: tirx.For) -> tirx.Stmt:
    inner = [each.loop_var for each in loops_in(loop.body)]
    start = loop.min
    stop = loop.extent
    guards = []
    conditions = conditions_of(last_store(loop))
    own = [each for each in conditions if uses(each, [loop.loop_var]) and not uses(each, inner)]
    for condition in own:
        slope, rest = linear(condition, loop.loop_var) if loop.kind == tirx.ForKind.SERIAL else (0, 0)
        if slope == 1:
            start = tirx.max(start, -rest)
        elif slope == -1:
            stop = tirx.min(stop, rest + 1)
        else:
            guards.append(condition)
    outside = [each for each in conditions if Sparse.of(loop).outermost and not uses(each, [loop.loop_var, *inner])]
    body = loop.body
    if Sparse.of(loop).tests_once:
        body = _without([*own, *outside], body)
    if guards:
        body = tirx.IfThenElse(tirx.all(*guards), body, None)
    narrowed = changed(loop, min=start, extent=stop - start, body=body)
    return tirx.IfThenElse(tirx.all(*outside), narrowed, None) if outside else narrowed


def _without(known: list[Any], body: tirx.Stmt) -> tirx.Stmt:
    """Take the `known` conditions out of the term."""
    total = last_store(body)
    if not known:
        return body
    left = [each for each in conditions_of(total) if not any(map(each.same_as, known))]
    _, term, zero = total.value.b.args
    value = total.value.a + (tirx.if_then_else(tirx.all(*left), term, zero) if left else term)
    return with_stores(
        body, lambda old: tirx.BufferStore(old.buffer, value, old.indices) if old.same_as(total) else old
    )
