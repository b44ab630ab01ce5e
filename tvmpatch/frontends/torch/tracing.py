"""A call under `torch.jit.trace`, where sizes are tensors. The plan's arithmetic on them is traced too, so that the
result serves other sizes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import symbol
from ...core.geometry import Dim
from ...core.plan import Plan, Spec, plan
from . import autograd, onnx, ops, private
from .tensors import TENSORS


class _Size(symbol.Symbol):
    floor_divide = functools.partial(torch.div, rounding_mode="floor")  # The ONNX exporter would truncate.

    @classmethod
    def of(cls, size: Any) -> Any:
        if not isinstance(size, Tensor) or size.dim() or size.dtype != torch.int64:
            return size
        with private.untraced():
            return cls(size, int(size))


class _Argument(_Size):
    def __index__(self) -> int:
        return int(self.value)  # The tracer then warns that it has become a constant.


def traced_plan(name: str, tensors: dict[str, Tensor], options: dict[str, Any]) -> Plan:
    specs = {key: _spec(x) for key, x in tensors.items()}
    return plan(name, specs, {key: symbol.mapped(_Argument.of, each) for key, each in options.items()})


def execute(planned: Plan, tensors: dict[str, Tensor]) -> list[Tensor]:
    op, operands, wanted = planned
    if onnx.is_exporting():
        return _in_onnx(planned, [tensors[operand] for operand in operands])
    inputs = [_shaped(tensors[operand], buffer.shape) for operand, buffer in zip(operands, op.inputs)]
    family, dims = ops.pack(op)
    with private.untraced():
        sizes = [torch.tensor(dim) if type(dim) is int else dim.value for dim in dims]
    results = torch.ops.tvmpatch.traced(inputs, family, sizes)
    return [_shaped(x, spec.shape) for x, spec in zip(results, wanted)]


def _in_onnx(planned: Plan, inputs: Sequence[Tensor]) -> list[Tensor]:
    family, dims = ops.pack(planned.op)
    with private.untraced(), torch.no_grad():
        shaped = [x.reshape(_hints(buffer.shape)) for x, buffer in zip(inputs, planned.op.inputs)]
        results = _run(shaped, family, _hints(dims))
        results = [x.reshape(_hints(spec.shape)) for x, spec in zip(results, planned.results)]
    return onnx.traced(planned, [(x, _spec(x)) for x in inputs], results)


def _spec(x: Tensor) -> Spec:
    return Spec(tuple(map(_Size.of, x.shape)), TENSORS.dtype(x))


def _hints(dims: Sequence[Dim]) -> list[int]:
    return list(map(symbol.hint, dims))


def _shaped(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """If it has that shape already, a reshape would only hide a wrong one in a later run."""
    with private.untraced():
        has_it = list(x.shape) == _hints(shape)
    return x if has_it else x.reshape(list(map(symbol.value, shape)))


def _run(inputs: list[Tensor], family: str, dims: Sequence[Any]) -> list[Tensor]:
    sizes = list(map(int, dims))
    ops.unpack(family, sizes).check_fields()  # This comes first, as it names the cause.
    op, wanted = ops.checked(inputs, family, sizes)
    return list(autograd.run(op, inputs, wanted, TENSORS.is_plain(*inputs)))


ops.library.define("traced(Tensor[] inputs, str family, Tensor[] dims) -> Tensor[]")
ops.library.impl("traced", _run, "CompositeImplicitAutograd")
