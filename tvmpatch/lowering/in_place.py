"""Updating an array in place, which `te.compute` cannot say.

A definition with a parameter named "canvas" reads one element of it for each element of its result. The new value is
stored there, and the result's own parameter goes. A scatter that works in place is simply not cleared.
"""

import tvm
import tvm_ffi
from tvm import tirx

from .nests import found_in, sequence


def in_place(function: tirx.PrimFunc) -> tirx.PrimFunc:
    parameters = {parameter.name: parameter for parameter in function.params}
    if "in_place" not in function.attrs:
        return function
    if "canvas" not in parameters:
        return function.with_body(sequence(*(each for each in tirx.stmt_list(function.body) if not _clears(each))))
    out = parameters.pop("out")
    canvas = parameters["canvas"]

    def redirected(store: tirx.BufferStore) -> tirx.Stmt:
        if not store.buffer.same_as(out):
            return store
        old = next(load for load in found_in(store.value, tvm.ir.TensorLoad) if load.source.same_as(canvas))
        return tirx.BufferStore(canvas, store.value, old.indices)

    body = tvm_ffi.structural_map(function.body, (tirx.BufferStore, redirected))
    return tirx.PrimFunc(list(parameters.values()), body, attrs=function.attrs)


def _clears(statement: tirx.Stmt) -> bool:
    stores = found_in(statement, tirx.BufferStore)
    return len(stores) == 1 and stores[0].buffer.name == "out" and isinstance(stores[0].value, tirx.FloatImm)
