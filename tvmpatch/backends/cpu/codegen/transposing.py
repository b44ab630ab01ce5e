"""Storing along another axis than the one that vectors read along.

The values of a few iterations collect in registers, a vector each. A nested vectorized loop then stores them, which
`simd.columns` does by transposing them.
"""

import functools
import math
from typing import Any

import tvm_ffi
from tvm import tirx

from tvmpatch.lowering.nests import changed, conjuncts, integer, rewrite_loops, sequence, uses
from tvmpatch.schedules.primitives import Transposed


def transpose(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite_loops(body, Transposed, _through_registers)


def _through_registers(outermost: tirx.For) -> tirx.Stmt:
    """Split a nest in two. The first collects the values in `held`, and the second stores them by vectors."""
    loops, conditions, node = [], [], outermost
    while not isinstance(node, tirx.BufferStore):
        if isinstance(node, tirx.For):
            loops.append(node)
        else:
            conditions += conjuncts(node.condition)
        node = tirx.stmt_list(node.body if isinstance(node, tirx.For) else node.then_case)[-1]
    own = [each for each in conditions if uses(each, [loop.loop_var for loop in loops])]
    slot = functools.reduce(lambda slot, loop: slot * loop.extent + loop.loop_var, loops, integer(0))
    held = tirx.decl_buffer([math.prod(loop.extent for loop in loops)], node.buffer.dtype, "held", scope="local")

    def collected(store: tirx.BufferStore) -> tirx.Stmt:
        return tirx.BufferStore(held, store.value, [slot]) if store.buffer.same_as(node.buffer) else store

    def relieved(test: tirx.IfThenElse) -> tirx.Stmt:
        """Drop from a test the conditions that all the iterations share, as those are tested once."""
        guards_it = isinstance(test.then_case, tirx.BufferStore) and test.then_case.buffer.same_as(held)
        return _under(own, test.then_case) if guards_it else test

    collecting = tvm_ffi.structural_map(outermost, [(tirx.BufferStore, collected), (tirx.IfThenElse, relieved)])
    storing = _under(own, tirx.BufferStore(node.buffer, tirx.BufferLoad(held, [slot]), node.indices))
    for loop in reversed(loops):
        storing = changed(loop, kind=tirx.ForKind.VECTORIZED, body=storing)
    shared = [each for each in conditions if not any(map(each.same_as, own))]
    return _under(shared, sequence(tirx.AllocBuffer(held), collecting, storing))


def _under(conditions: list[Any], body: tirx.Stmt) -> tirx.Stmt:
    return tirx.IfThenElse(tirx.all(*conditions), body, None) if conditions else body
