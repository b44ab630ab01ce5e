"""Ending a loop where data says.

As defined, a sum runs over all that it might need, and each term asks whether the counter is below a stored number.
A `Bounded` loop reads that number once, and runs only so far.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvmpatch.schedules.primitives import Bounded

from .nests import changed, found_in, integer, loops_in, rewrite_loops, sequence, substitute


def bounded(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite_loops(body, Bounded, _bounded)


def _bounded(loop: tirx.For) -> tirx.Stmt:
    tests = [test for test in found_in(loop.body, tirx.LT) if test.a.same_as(loop.loop_var)]
    bound = next((test for test in tests if isinstance(test.b, tvm.ir.TensorLoad)), None)
    if bound is None:  # The loop has one iteration, and TVM has put 0 for its counter.
        return loop
    # The number is the same throughout the loop, though its index may not show that.
    inner = [each.loop_var for each in loops_in(loop.body)]
    inner += [each.node.var for each in found_in(loop.body, tirx.AttrStmt)]  # These are a GPU's threads.
    number = substitute(bound.b, dict.fromkeys(inner, integer(0)))

    def holds(test: tirx.LT) -> Any:
        return tirx.const(True) if tvm_ffi.structural_equal(test, bound) else test

    body = tvm_ffi.structural_map(loop.body, (tirx.LT, holds))
    if number.source.scope() != "shared":
        return changed(loop, extent=number, body=body)
    end = tirx.Var("end", "int64")  # TVM's barriers cannot take a load from shared memory in a loop's bound.
    return sequence(tirx.Bind(end, number), changed(loop, extent=end, body=body))
