"""Updating an array in place, which `te.compute` cannot say.

A definition with a parameter named "canvas" reads one element of it for each element of its result. The new value is
stored there, and the result's own parameter goes.
"""

import tvm
import tvm_ffi
from tvm import tirx

from .nests import found_in


def in_place(function: tirx.PrimFunc) -> tirx.PrimFunc:
    parameters = {parameter.name: parameter for parameter in function.params}
    if "canvas" not in parameters:
        return function
    out, canvas = parameters.pop("out"), parameters["canvas"]

    def redirected(store: tirx.BufferStore) -> tirx.Stmt:
        if not store.buffer.same_as(out):
            return store
        old = next(load for load in found_in(store.value, tvm.ir.TensorLoad) if load.source.same_as(canvas))
        return tirx.BufferStore(canvas, store.value, old.indices)

    body = tvm_ffi.structural_map(function.body, (tirx.BufferStore, redirected))
    return tirx.PrimFunc([*parameters.values()], body, attrs=function.attrs)
