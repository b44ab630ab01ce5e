"""`torch.onnx.export`, by either exporter. Each is handed the nodes of `ops.onnx`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import symbol
from ...core.geometry import Dim
from ...core.op import Op
from ...core.plan import Plan, Spec
from ...ops.onnx.values import CODES, expressed
from . import ops, private
from .tensors import TENSORS


def is_exporting() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


class _Exported:
    """The default exporter decomposes the operators that it does not know."""

    def __init__(self) -> None:
        self.opset = private.exported_opset()

    def node(self, kind: str, inputs: Sequence[Any], dtype: str, shape: Sequence[Dim], **attributes: Any) -> Tensor:
        return torch.onnx.ops.symbolic(kind, inputs, attributes, dtype=getattr(torch, dtype), shape=shape)

    def sizes(self, dims: Sequence[Dim]) -> Tensor:
        if all(type(dim) is int for dim in dims):
            return self.node("Constant", [], "int64", [len(dims)], value_ints=list(dims))
        return torch.stack([torch.scalar_tensor(dim, dtype=torch.int64) for dim in dims])

    def constant(self, array: np.ndarray) -> Tensor:
        """A decomposition cannot make tensors of data, and a node's attributes are lists of int64 or float32."""
        if array.ndim > 1:
            flat = self.constant(array.ravel())
            return self.node("Reshape", [flat, self.sizes(array.shape)], array.dtype.name, array.shape)
        with np.errstate(over="ignore"):
            narrow = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        kind = "value_float" if array.dtype.kind == "f" else "value_int"
        if array.dtype.kind == "f" and not np.array_equal(narrow, array, equal_nan=True):
            fraction, exponent = np.frexp(array)
            digits, two, power = (
                self._as(self.constant(np.array(each, np.int64)), "float64")
                for each in (fraction * 2**53, 2, exponent - 53)
            )
            return self.node(
                "Mul", [digits, self.node("Pow", [two, power], "float64", array.shape)], "float64", array.shape
            )
        attribute = f"{kind}s" if array.ndim else kind
        made = self.node("Constant", [], narrow.dtype.name, array.shape, **{attribute: narrow.tolist()})
        return self._as(made, array.dtype.name)

    def _as(self, x: Tensor, dtype: str) -> Tensor:
        return x if TENSORS.dtype(x) == dtype else self.node("Cast", [x], dtype, x.shape, to=CODES[dtype])


class _Unbuilt(_Exported):
    """For finding out whether an operator can be expressed."""

    def node(self, *arguments: Any, **attributes: Any) -> Any:
        return None

    sizes = constant = node


def check(op: Op, inputs: Sequence[Tensor]) -> None:
    """The default exporter would only refuse it later, when the function's name is lost."""
    if not hasattr(torch.onnx, "ops"):
        raise ValueError(f"ONNX export with dynamo=True needs PyTorch 2.8, and this is {torch.__version__}")
    expressed(_Unbuilt(), op, _with_specs(op, inputs))


def _with_specs(op: Op, inputs: Sequence[Tensor]) -> list[tuple[Tensor, Spec]]:
    return [(x, Spec(buffer.shape, TENSORS.dtype(x))) for x, buffer in zip(inputs, op.inputs)]


def _decomposition(name: str) -> Callable[..., Any]:
    def decompose(inputs: list[Tensor], family: str, dims: list[Dim]) -> Any:
        if not is_exporting():
            return NotImplemented
        op = ops.unpack(family, dims)
        results = expressed(_Exported(), op, _with_specs(op, inputs))
        return results if name == "any" else results[0]

    return decompose


for _name in ops.NAMES:
    private.register_for_onnx(getattr(torch.ops.tvmpatch, _name).default, _decomposition(_name))


class _Node(torch.autograd.Function):
    """The older exporter traces a run, and then asks each of these for its node."""

    @staticmethod
    def forward(
        ctx: Any, kind: str, attributes: dict[str, Any], result: Callable[[], Tensor], *inputs: Tensor
    ) -> Tensor:
        return result()

    @staticmethod
    def symbolic(g: Any, kind: str, attributes: dict[str, Any], result: Any, *inputs: Any) -> Any:
        return g.op(
            kind, *inputs, **{f"{key}_{'s' if type(each) is str else 'i'}": each for key, each in attributes.items()}
        )


class _Traced:
    @property
    def opset(self) -> int:
        return private.traced_opset()

    def node(self, kind: str, inputs: Sequence[Any], dtype: str, shape: Sequence[Dim], **attributes: Any) -> Tensor:
        """Only its shape matters to the trace."""
        hints = list(map(symbol.hint, shape))
        return _Node.apply(
            kind, attributes, lambda: torch.zeros((), dtype=getattr(torch, dtype)).expand(hints), *inputs
        )

    def sizes(self, dims: Sequence[Dim]) -> Tensor:
        if all(type(dim) is int for dim in dims):
            return self.constant(np.array(dims))
        return torch.stack([self.constant(np.array(dim)) if type(dim) is int else dim.value for dim in dims])

    def constant(self, array: np.ndarray) -> Tensor:
        with private.untraced():
            return torch.tensor(array)


def traced(planned: Plan, inputs: Sequence[tuple[Tensor, Spec]], results: Sequence[Tensor]) -> list[Tensor]:
    """Record the nodes. The rest of the run goes on with the true `results`."""
    nodes = expressed(_Traced(), planned.op, inputs, [spec.shape for spec in planned.results])  # type: ignore[arg-type]
    return [_Node.apply("Identity", {}, result.clone, node) for node, result in zip(nodes, results)]
