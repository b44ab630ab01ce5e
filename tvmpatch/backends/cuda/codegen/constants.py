"""Constants that TVM would print wrongly: it keeps 15 decimal places of a double, and takes the address of one whose
bits are wanted."""

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx


def exactly(body: tirx.Stmt) -> tirx.Stmt:
    return tvm_ffi.structural_map(tvm_ffi.structural_map(body, (tvm.ir.Call, _folded)), (tirx.FloatImm, _by_bits))


def _folded(call: Any) -> Any:
    if call.op.name.endswith("reinterpret") and isinstance(call.args[0], tirx.FloatImm):
        return _bits(call.args[0], str(call.ty.dtype))
    return call


def _by_bits(number: tirx.FloatImm) -> Any:
    if str(number.ty.dtype) != "float64" or number.value == 0:
        return number
    return tirx.call_pure_extern("float64", "__longlong_as_double", _bits(number, "int64"))


def _bits(number: tirx.FloatImm, dtype: str) -> Any:
    return tirx.const(np.array(number.value, str(number.ty.dtype)).view(dtype).item(), dtype)
