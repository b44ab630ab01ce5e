"""Skipping the vectors of a tile that lie wholly past the result's edge."""

from tvm import tirx

from tvmpatch.schedules.primitives import (
    Overshoots,
)

from .nests import integer, rewrite_loops, substitute


def skip_overshoot(body: tirx.Stmt) -> tirx.Stmt:
    """Such a loop sums with no test, and ends by storing under the tests of its splits.
    Those are upper bounds, so if they fail for its first element, it stores nothing."""

    def guarded(loop: tirx.For) -> tirx.Stmt:
        node, first = loop, {}
        while isinstance(node, tirx.For):
            first[node.loop_var] = integer(0)
            node = tirx.stmt_list(node.body)[-1]
        return (
            tirx.IfThenElse(substitute(node.condition, first), loop, None)
            if isinstance(node, tirx.IfThenElse)
            else loop
        )

    return rewrite_loops(body, Overshoots, guarded)
