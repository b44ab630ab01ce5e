"""Skipping the parts of a tile that lie wholly past the result's edge."""

from tvm import tirx

from tvmpatch.lowering.nests import changed, conjuncts, integer, linear, rewrite_loops, substitute
from tvmpatch.schedules.primitives import Overshoots


def skip_overshoot(body: tirx.Stmt) -> tirx.Stmt:
    """Such a loop ends by storing under the tests of its splits. Those are upper bounds, so if they fail for an
    iteration's first element, it stores nothing. Vectors are then skipped, and a plain loop stops there."""

    def guarded(loop: tirx.For) -> tirx.Stmt:
        node, first = loop, {}
        while isinstance(node, tirx.For):
            first[node.loop_var] = integer(0)
            node = tirx.stmt_list(node.body)[-1]
        if not isinstance(node, tirx.IfThenElse):
            return loop
        if loop.kind != tirx.ForKind.SERIAL:
            return tirx.IfThenElse(substitute(node.condition, first), loop, None)
        for slope, rest in (linear(each, loop.loop_var) for each in conjuncts(node.condition)):
            loop = changed(loop, extent=tirx.min(loop.extent, substitute(rest, first) + 1)) if slope == -1 else loop
        return loop

    return rewrite_loops(body, Overshoots, guarded)
