"""`exp2` as a series, since the C library's has no vectors. Definitions use it only below a peak, so at or under 0."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvmpatch.lowering.nests import is_call
from tvmpatch.ops.parts.numerics import halving


def with_series(body: tirx.Stmt) -> tirx.Stmt:
    def replaced(call: Any) -> Any:
        return halving(call.args[0]) if is_call(call, "exp2") and str(call.ty.dtype) == "float32" else call

    return tvm_ffi.structural_map(body, (tvm.ir.Call, replaced))
