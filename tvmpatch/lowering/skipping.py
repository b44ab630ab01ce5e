"""Skipping the iterations of a reduction that have no terms.

Its loops are `Sparse`, and its term is conditional. Each condition moves out to the innermost loop that
it depends on. There it narrows the loop's range if it is a bound, and otherwise guards the loops further in.
"""

from tvm import tirx

from tvmpatch.schedules.primitives import Sparse

from .nests import changed, conditions_of, last_store, linear, loops_in, rewrite_loops, uses


def skip_missing_terms(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite_loops(body, Sparse, _narrowed)


def _narrowed(loop: tirx.For) -> tirx.Stmt:
    inner = [each.loop_var for each in loops_in(loop.body)]
    start = loop.min
    stop = loop.extent
    guards = []
    conditions = conditions_of(last_store(loop))
    for condition in conditions:
        if not uses(condition, [loop.loop_var]) or uses(condition, inner):
            continue
        slope, rest = linear(condition, loop.loop_var) if loop.kind == tirx.ForKind.SERIAL else (0, 0)
        if slope == 1:
            start = tirx.max(start, -rest)
        elif slope == -1:
            stop = tirx.min(stop, rest + 1)
        else:
            guards.append(condition)
    body = tirx.IfThenElse(tirx.all(*guards), loop.body, None) if guards else loop.body
    narrowed = changed(loop, min=start, extent=stop - start, body=body)
    outside = [each for each in conditions if Sparse.of(loop).outermost and not uses(each, [loop.loop_var, *inner])]
    return tirx.IfThenElse(tirx.all(*outside), narrowed, None) if outside else narrowed
