"""Turning a scatter round.

As defined, each element looks for the terms that name it. A `Scatter` loop goes, and the term's own place stands for
its counter. On a CPU, the `Tasks` around it own separate elements and take their terms in order, so results repeat.
On a GPU every term is a thread, and adds atomically.
"""

import tvm_ffi
from tvm import sym, tirx

from tvmpatch.schedules.primitives import Atomic, Scatter, Tasks, ThreadEach

from .nests import changed, conditions_of, last_store, rewrite_loops, substitute, uses


def scatter(body: tirx.Stmt) -> tirx.Stmt:
    def tasks(loop: tirx.For) -> tirx.Stmt:
        return changed(loop, kind=tirx.ForKind.PARALLEL) if loop.kind == tirx.ForKind.SERIAL else loop

    return rewrite_loops(rewrite_loops(rewrite_loops(body, Scatter, _turned), Tasks, tasks), Atomic, _atomic)


def _turned(loop: tirx.For) -> tirx.Stmt:
    for condition in conditions_of(last_store(loop)):
        if isinstance(condition, tirx.EQ) and uses(condition, [loop.loop_var]):
            slope, rest = sym.detect_linear_equation(condition.a - condition.b, [loop.loop_var])
            place = rest * -int(slope)
            inside = tirx.all(place >= 0, place < loop.extent)
            return tirx.IfThenElse(inside, substitute(loop.body, {loop.loop_var: place}), None)
    return loop  # of one element, so TVM left its counter out


def _atomic(outermost: tirx.For) -> tirx.Stmt:
    def add(store: tirx.BufferStore) -> tirx.Stmt:
        address = tirx.address_of(tirx.BufferLoad(store.buffer, store.indices))
        return tirx.Evaluate(tirx.call_extern(str(store.buffer.dtype), "atomicAdd", address, store.value.b))

    def thread(loop: tirx.For) -> tirx.Stmt:
        return changed(loop, kind=tirx.ForKind.PARALLEL, annotations={})

    nest = tvm_ffi.structural_map(outermost, [(tirx.BufferStore, add), (tirx.For, thread)])
    return changed(nest, annotations=dict([ThreadEach(Atomic.of(outermost).threads).annotation]))
