"""PyTorch models with our layers, through TVM's Relax. Once this is imported, the VM can call our kernels."""

import functools
import json
from collections.abc import Callable
from typing import Any

from . import compiler  # noqa: F401  # It imports TVM with care.

# isort: split
import tvm_ffi
from tvm import ir, relax, tirx

from . import jit
from .backends import HOST
from .core.op import OPS, Op
from .core.plan import REMEMBERED
from .frontends.numpy import NUMPY

RUN = "tvmpatch.run"


def convert_map() -> dict[str, Callable[..., relax.Var]]:
    """The `custom_convert_map` for `from_exported_program`."""
    return {f"{name}.default": _convert for name in (*OPS, "any")}


def _convert(node: Any, importer: Any) -> relax.Var:
    inputs, family, dims = importer.retrieve_args(node)
    builder = importer.block_builder
    op = Op.from_json(json.loads(family)).with_dims(dims)
    typed = [
        x if str(x.ty.dtype) == b.dtype else builder.emit(relax.op.astype(x, b.dtype))
        for x, b in zip(inputs, op.inputs)
    ]
    sizes = [tirx.IntImm("int64", dim) if isinstance(dim, int) else dim for dim in dims]
    results = [relax.TensorType(list(each.shape), each.dtype) for each in op.results]
    return builder.emit(relax.call_dps_packed(RUN, [ir.StringImm(family), *sizes, *typed], results))


@functools.lru_cache(REMEMBERED)
def _op(family: str, dims: tuple[int, ...]) -> tuple[Op, list[Any]]:
    op = Op.from_json(json.loads(family)).with_dims(dims)
    op.check_fields()
    return op, [(buffer.shape, buffer.dtype) for buffer in (*op.inputs, *op.results)]


@tvm_ffi.register_global_func(RUN, override=True)
def _run(family: str, *arguments: Any) -> None:
    """The sizes, the inputs, then the results."""
    dims = tuple(each for each in arguments if isinstance(each, int))
    op, needed = _op(str(family), dims)
    tensors = arguments[len(dims) :]
    given = [(tuple(x.shape), str(x.dtype)) for x in tensors]
    if given != needed:
        raise ValueError(f"{op.name} needs the arrays {needed}, got {given}")
    if any(x.device.type != "cpu" or not x.is_contiguous() for x in tensors):
        raise ValueError(f"in Relax, {op.name} takes contiguous tensors on the CPU, got some on {tensors[0].device}")
    if 0 not in needed[-1][0]:
        jit.prepared(op, HOST).run(NUMPY.context(None), *(x.data_ptr() for x in tensors))
