"""Accesses of up to 16 bytes a thread, where TVM's vectorizer would not see them."""

from typing import Any

import tvm
import tvm_ffi
from tvm import sym, tirx

from tvmpatch.lowering.nests import changed, integer, last_store, loops_in, rewrite_loops, sequence, substitute
from tvmpatch.schedules.primitives import GatherLanes, WideReads


def is_shared(buffer: Any) -> bool:
    return buffer.scope() == "shared"


def needs_alignment(body: tirx.Stmt) -> bool:
    return any(map(_is_global_vector, loops_in(body)))


def _is_global_vector(loop: tirx.For) -> bool:
    return loop.kind == tirx.ForKind.VECTORIZED and not is_shared(last_store(loop).buffer)


def stores(body: tirx.Stmt, anywhere: bool) -> tirx.Stmt:
    """Split each `GatherLanes` store in two: its lanes collect in registers, and are stored at once. Vectors stay
    only in shared memory, unless they may go `anywhere`."""

    def lowered(loop: tirx.For) -> tirx.Stmt:
        if _is_global_vector(loop) and not anywhere:
            return changed(loop, kind=tirx.ForKind.UNROLLED, annotations={})
        return _gathered(loop) if GatherLanes.marks(loop) else loop

    return tvm_ffi.structural_map(body, (tirx.For, lowered))


def _gathered(loop: tirx.For) -> tirx.Stmt:
    """Compute a vector's elements one by one into registers, and then store them at once."""
    lane = loop.loop_var
    guard = loop.body if isinstance(loop.body, tirx.IfThenElse) else None
    store = loop.body if guard is None else guard.then_case

    def at_first_lane(expr: Any) -> Any:
        return substitute(expr, {lane: loop.min})

    # The schedule made the lanes dense and aligned, but TVM cannot always see that through a fused loop.
    start = at_first_lane(store.indices[0]) // loop.extent * loop.extent
    lanes = tirx.decl_buffer([loop.extent], store.buffer.dtype, "lanes", scope="local")
    gather = tirx.BufferStore(lanes, store.value, [lane])
    write = tirx.BufferStore(store.buffer, tirx.BufferLoad(lanes, [lane]), [start + lane])
    body = tirx.stmt_seq(
        tirx.AllocBuffer(lanes),
        tirx.For(lane, loop.min, loop.extent, tirx.ForKind.UNROLLED, gather),
        tirx.For(lane, loop.min, loop.extent, loop.kind, write),
    )
    return body if guard is None else tirx.IfThenElse(at_first_lane(guard.condition), body, None)


def reads(body: tirx.Stmt) -> tirx.Stmt:
    """In the unrolled body of a `WideReads` loop, load each 16 bytes of shared memory once, just before their first
    use."""
    return rewrite_loops(body, WideReads, lambda loop: changed(loop, body=_widened(loop.body, {})))


def _widened(body: tirx.Stmt, outer: dict[Any, Any]) -> tirx.Stmt:
    """Read shared memory in aligned vectors, each only once. The vectors in `outer` are in registers already."""
    loaded = dict(outer)
    statements = []
    analyzer = sym.Analyzer()

    def from_registers(load: Any) -> Any:
        if not is_shared(load.source):
            return load
        width = 128 // load.source.dtype.bits
        base, offset = _terms(load.indices[0])
        alignment = analyzer.modular_set(base)
        if alignment.coeff % width:
            return load
        first = offset - (offset + alignment.base) % width
        key = (load.source.name, tvm_ffi.structural_hash(base), first)
        if key not in loaded:
            lane = tirx.Var("lane", "int64")
            loaded[key] = tirx.decl_buffer([width], load.source.dtype, "wide", scope="local")
            copy = tirx.BufferStore(loaded[key], tirx.BufferLoad(load.source, [base + integer(first) + lane]), [lane])
            vector = tirx.For(lane, integer(0), integer(width), tirx.ForKind.VECTORIZED, copy)
            statements.extend([tirx.AllocBuffer(loaded[key]), vector])
        return tirx.BufferLoad(loaded[key], [integer(offset - first)])

    for statement in _merged(tirx.stmt_list(body)):
        if isinstance(statement, tirx.IfThenElse):  # Outside the test, a load could leave its tile.
            statement = tirx.IfThenElse(statement.condition, _widened(statement.then_case, loaded), None)
        else:
            statement = tvm_ffi.structural_map(statement, (tvm.ir.TensorLoad, from_registers))
        statements.append(statement)
    return sequence(*statements)


def _merged(statements: list[tirx.Stmt]) -> list[tirx.Stmt]:
    """Give neighbouring statements that have the same test one test."""
    merged: list[Any] = []
    for each in statements:
        tested = merged and isinstance(each, tirx.IfThenElse) and isinstance(merged[-1], tirx.IfThenElse)
        if tested and tvm_ffi.structural_equal(each.condition, merged[-1].condition):
            each = tirx.IfThenElse(each.condition, sequence(merged.pop().then_case, each.then_case), None)
        merged.append(each)
    return merged


def _terms(index: Any) -> tuple[Any, int]:
    """An index as its variable part, and its constant."""
    if isinstance(index, tirx.IntImm):
        return integer(0), index.value
    if not isinstance(index, tirx.Add | tirx.Sub):
        return index, 0
    (a, i), (b, j) = _terms(index.a), _terms(index.b)
    return (a + b, i + j) if isinstance(index, tirx.Add) else (a - b, i - j)
