"""Turning a scatter round.

As defined, each element looks for the terms that name it. Here a `Scatter` loop goes, and the term's own place stands
for its counter. The parallel loops around it own separate elements and take their terms in order, so results repeat. On
a GPU the terms may run in parallel too, and are then added atomically.
"""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import sym, tirx

from tvmpatch.schedules.primitives import Atomic, ForceParallel, NoCollisions, Once, Scatter

from .nests import barrier, changed, conditions_of, found_in, last_store, rewrite_loops, sequence, substitute, uses


def scatter(body: tirx.Stmt) -> tirx.Stmt:
    for primitive, lowered in ((Scatter, _to_own_place), (Once, _stored), (Atomic, _atomic), (NoCollisions, _alone)):
        body = rewrite_loops(body, primitive, lowered)
    return rewrite_loops(body, ForceParallel, lambda loop: changed(loop, kind=tirx.ForKind.PARALLEL))


def _to_own_place(loop: tirx.For) -> tirx.Stmt:
    """Replace a loop that searches for a term's place by the one iteration that finds it."""
    for condition in conditions_of(last_store(loop)):
        if isinstance(condition, tirx.EQ) and uses(condition, [loop.loop_var]):
            slope, rest = sym.detect_linear_equation(condition.a - condition.b, [loop.loop_var])
            place = rest * -int(slope)
            named = loop.loop_var  # The place gets a name, as TVM's barriers cannot take a load in a test.
            term = substitute(loop.body, {named: place})
            return sequence(
                tirx.Bind(named, place), tirx.IfThenElse(tirx.all(named >= 0, named < loop.extent), term, None)
            )
    return loop  # It has one element, so TVM left its counter out.


def _stored(loop: tirx.For) -> tirx.Stmt:
    """Each term that counts replaces the addition, and the clearing before it goes."""
    total = last_store(loop)

    def store(old: tirx.BufferStore) -> tirx.Stmt:
        if not old.buffer.same_as(total.buffer):
            return old
        if not conditions_of(old):
            return tirx.Evaluate(0)
        return _if_it_counts(old, lambda term: tirx.BufferStore(old.buffer, term, old.indices))

    def pruned(branch: tirx.IfThenElse) -> tirx.Stmt:
        return branch if found_in(branch, tirx.BufferStore) else tirx.Evaluate(0)

    changes = [(tirx.BufferStore, store), (tirx.IfThenElse, pruned), (tirx.SeqStmt, lambda each: sequence(*each.seq))]
    return tvm_ffi.structural_map(loop, changes)


def _if_it_counts(total: tirx.BufferStore, use: Callable[[Any], tirx.Stmt]) -> tirx.Stmt:
    """Do something else with the term that a store adds."""
    conditions = conditions_of(total)
    if not conditions:
        return use(total.value.b)
    return tirx.IfThenElse(tirx.all(*conditions), use(total.value.b.args[1]), None)


def _atomic(outermost: tirx.For) -> tirx.Stmt:
    return _by_calls(outermost, "atomicAdd", "global")


def _alone(outermost: tirx.For) -> tirx.Stmt:
    """TVM would put a barrier between any two stores whose places data gives. One after them all is enough."""
    return sequence(_by_calls(outermost, "put", "shared"), barrier())


def _by_calls(loop: tirx.For, function: str, scope: str) -> tirx.Stmt:
    """Hand each term that counts to that function, with its place in that scope."""

    def call(store: tirx.BufferStore) -> tirx.Stmt:
        if store.buffer.scope() != scope:
            return store
        address = tirx.address_of(tirx.BufferLoad(store.buffer, store.indices))
        dtype = str(store.buffer.dtype)
        return _if_it_counts(store, lambda term: tirx.Evaluate(tirx.call_extern(dtype, function, address, term)))

    return tvm_ffi.structural_map(loop, (tirx.BufferStore, call))
