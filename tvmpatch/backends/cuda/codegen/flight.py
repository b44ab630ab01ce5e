"""Keeping many loads in flight. Each has its own bounds test, and the compiler moves no load across a branch."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvmpatch.lowering.nests import found_in, integer, is_call, sequence


def without_branches(body: tirx.Stmt) -> tirx.Stmt:
    """A test becomes one predicate, unless its later parts need the earlier ones to hold."""

    def eager(both: tirx.And) -> Any:
        guards = any(load.source.scope() == "global" for load in _loads(both.b))
        return both if guards else tirx.bitwise_and(both.a, both.b)

    return tvm_ffi.structural_map(body, (tirx.And, eager))


def loads_first(copies: list[tirx.Stmt]) -> tirx.Stmt:
    """Do all the copies' loads into registers, and then all their stores. A conversion would wait for its load, so it
    goes with the store."""
    stores = [store for copy in copies for store in _stores(copy)]
    loads = [_loads(store.value) for store in stores if _loads(store.value)]
    if not loads:
        return sequence(*copies)
    converts = loads[0][0].source.dtype != stores[0].buffer.dtype and all(len(each) == 1 for each in loads)
    dtype = loads[0][0].source.dtype if converts else stores[0].buffer.dtype
    held = tirx.decl_buffer([len(stores)], dtype, "held", scope="local")

    def load(store: tirx.BufferStore, place: list[Any]) -> tirx.Stmt:
        return tirx.BufferStore(held, _raw(store.value, str(dtype)) if converts else store.value, place)

    def keep(store: tirx.BufferStore, place: list[Any]) -> tirx.Stmt:
        value = tirx.BufferLoad(held, place)
        whole = tvm_ffi.structural_map(store.value, (tvm.ir.TensorLoad, lambda _: value)) if converts else value
        return tirx.BufferStore(store.buffer, whole, store.indices)

    def half(change: Callable[[Any, list[Any]], tirx.Stmt]) -> list[tirx.Stmt]:
        places = iter(range(len(stores)))
        return [
            tvm_ffi.structural_map(copy, (tirx.BufferStore, lambda store: change(store, [integer(next(places))])))
            for copy in copies
        ]

    return sequence(tirx.AllocBuffer(held), *half(load), *half(keep))


def _raw(value: Any, dtype: str) -> Any:
    """A value's one load, under the conditions that guard that load."""
    guards = [each for each in found_in(value, tvm.ir.Call) if is_call(each, "if_then_else") and _loads(each)]
    raw = next(iter(_loads(value)), tirx.const(0, dtype))
    for guard in guards:  # The innermost comes first.
        sides = (raw, tirx.const(0, dtype)) if _loads(guard.args[1]) else (tirx.const(0, dtype), raw)
        raw = tirx.if_then_else(guard.args[0], *sides)
    return raw


def _loads(node: Any) -> list[Any]:
    return found_in(node, tvm.ir.TensorLoad)


def _stores(body: tirx.Stmt) -> list[tirx.BufferStore]:
    return found_in(body, tirx.BufferStore)
