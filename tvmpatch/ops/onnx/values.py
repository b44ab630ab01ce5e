"""ONNX's operators on values with named axes. Sizes are compared only if they are numbers, so they may be any
exporter's symbols."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ...core.geometry import Dim, positive
from ...core.op import Op
from ...core.plan import Shape, Spec

# ONNX's numbers for the types.
CODES = {"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "bool": 9}
CODES |= {"float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16}
# The types that runtimes have no padding or no arithmetic for, and those that stand in.
WIDER = {"float16": "float32", "bfloat16": "float32", "int16": "int32", "uint16": "int32", "uint32": "int64"}


class Graph(Protocol):
    """What an exporter provides."""

    opset: int

    def node(self, kind: str, inputs: Sequence[Any], dtype: str, shape: Sequence[Dim], **attributes: Any) -> Any: ...

    def sizes(self, dims: Sequence[Dim]) -> Any:
        """Those sizes as a vector of int64."""

    def constant(self, array: np.ndarray) -> Any: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A value in an ONNX graph, whose axes have names. Its operators add nodes, and broadcast by those names."""

    graph: Graph
    source: Any  # This is the exporter's own value.
    dtype: str
    axes: dict[str, Dim]
    # A reshape waits until a node reads it, so that several in a row make one node, or none. This is the shape before.
    source_shape: list[Dim] | None = None

    @functools.cached_property
    def handle(self) -> Any:
        """The exporter's value, in this shape."""
        shape = list(self.axes.values())
        if self.source_shape is None or _are_the_same(self.source_shape, shape):
            return self.source
        return self.graph.node("Reshape", [self.source, self.graph.sizes(shape)], self.dtype, shape)

    def _node(
        self, kind: str, axes: dict[str, Dim], /, *others: Any, dtype: str | None = None, **attributes: Any
    ) -> "Value":
        """Lists among the `others` are sizes."""
        inputs = [self.graph.sizes(each) if type(each) is list else each.handle for each in (self, *others)]
        dtype = dtype or self.dtype
        return Value(self.graph, self.graph.node(kind, inputs, dtype, list(axes.values()), **attributes), dtype, axes)

    def _number(self, name: str) -> int:
        return list(self.axes).index(name)

    def constant(self, values: Any, names: Iterable[str] = ()) -> "Value":
        """A constant in the same graph, and of the same type."""
        array = np.array(values, self.dtype)
        return Value(self.graph, self.graph.constant(array), array.dtype.name, dict(zip(names, array.shape)))

    def size(self, dim: Dim) -> "Value":
        if are_known(dim):
            return Value(self.graph, self.graph.constant(np.array(dim, np.int64)), "int64", {})
        return self.sizes([dim], "_")._node("Squeeze", {}, [0])

    def sizes(self, dims: Sequence[Dim], name: str) -> "Value":
        return Value(self.graph, self.graph.sizes(dims), "int64", {name: len(dims)})

    def count(self, name: str, start: Dim, length: Dim) -> "Value":
        """The integers from `start`."""
        return self.size(start)._node("Range", {name: length}, self.size(start + length), self.size(1))

    def zeros(self, axes: dict[str, Dim]) -> "Value":
        """Exporters leave this to the runtime, where they would store any other constant."""
        made = self.graph.node(
            "ConstantOfShape", [self.graph.sizes(list(axes.values()))], "float32", list(axes.values())
        )
        return Value(self.graph, made, "float32", axes).cast(self.dtype)

    def cast(self, dtype: str) -> "Value":
        return self if dtype == self.dtype else self._node("Cast", self.axes, dtype=dtype, to=CODES[dtype])

    def renamed(self, old: str, new: str) -> "Value":
        return dataclasses.replace(self, axes={new if name == old else name: n for name, n in self.axes.items()})

    def reshape(self, axes: dict[str, Dim]) -> "Value":
        before = list(self.axes.values()) if self.source_shape is None else self.source_shape
        return Value(self.graph, self.source, self.dtype, axes, before)

    def merged(self, name: str, *others: str) -> "Value":
        """The axes that follow that one become part of it."""
        extent = self.axes[name]
        for other in others:
            extent = extent if _is_one(self.axes[other]) else extent * self.axes[other]
        return self.reshape({key: each for key, each in self.axes.items() if key not in others} | {name: extent})

    def arrange(self, names: Iterable[str]) -> "Value":
        """The axes in that order. Those that it lacks have one element."""
        axes = {name: self.axes.get(name, 1) for name in names}
        result = self
        own = [name for name in axes if name in self.axes]
        long = [name for name, extent in self.axes.items() if not _is_one(extent)]
        if [name for name in own if name in long] != long:
            result = self._node("Transpose", {name: axes[name] for name in own}, perm=list(map(self._number, own)))
        if list(result.axes) == list(axes):
            return result
        if result.source_shape is not None or list(result.axes) != own:
            return result.reshape(axes)
        return result._node("Unsqueeze", axes, [i for i, name in enumerate(axes) if name not in self.axes])

    def slice(self, name: str, start: Dim, count: Dim, step: int = 1) -> "Value":
        if are_known(start, count, self.axes[name]) and (start, count, step) == (0, self.axes[name], 1):
            return self
        ends = [start], [start + (count - 1) * step + 1]
        steps = [] if step == 1 else [[step]]
        return self._node("Slice", self.axes | {name: count}, *ends, [self._number(name)], *steps)

    def rest(self, name: str, start: Dim) -> "Value":
        """The part of an axis from `start` on."""
        return self._node("Slice", self.axes | {name: self.axes[name] - start}, [start], [2**62], [self._number(name)])

    def pad(self, pads: Mapping[str, tuple[Dim, Dim]], value: Any = 0) -> "Value":
        if all(type(amount) is int and not amount for pair in pads.values() for amount in pair):
            return self
        axes = {name: extent + sum(pads.get(name, ())) for name, extent in self.axes.items()}
        amounts = [pads.get(name, (0, 0))[side] for side in (0, 1) for name in axes]
        return self._node("Pad", axes, amounts, self.constant(value))

    def over(self, spans: Mapping[str, tuple[Dim, Dim]], value: Any = 0, exact: bool = True) -> "Value":
        """A (start, length) along some axes, with `value` outside. Unless `exact`, more may follow."""
        pads = {name: (positive(-start), positive(start + n - self.axes[name])) for name, (start, n) in spans.items()}
        result = self.pad(pads, value)
        for name, (start, length) in spans.items():
            known = are_known(length, result.axes[name])
            if type(start) is not int or start > 0 or (exact and not (known and length == result.axes[name])):
                result = result.slice(name, positive(start), length)
        return result

    def apply(self, kind: str, *others: Any, dtype: str | None = None) -> "Value":
        """Element by element. The operands may be numbers, and may lack axes."""
        operands = [self, *(each if isinstance(each, Value) else self.constant(each) for each in others)]
        axes: dict[str, Dim] = {}
        for each in sorted(operands, key=lambda each: -len(each.axes)):
            axes |= {name: extent for name, extent in each.axes.items() if _is_one(axes.get(name, 1))}
        first, *rest = (each._aligned(axes) for each in operands)
        return first._node(kind, axes, *rest, dtype=dtype)

    def _aligned(self, names: Iterable[str]) -> "Value":
        """ONNX broadcasts from the last axis, so leading axes may be missing."""
        return self.arrange(itertools.dropwhile(lambda name: name not in self.axes, names))

    def __add__(self, other: Any) -> "Value":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("Div", other)

    def __lt__(self, other: Any) -> "Value":
        return self.apply("Less", other, dtype="bool")

    def __gt__(self, other: Any) -> "Value":
        return self.apply("Greater", other, dtype="bool")

    def __and__(self, other: "Value") -> "Value":
        return self.apply("And", other)

    def where(self, condition: "Value", otherwise: Any) -> "Value":
        otherwise = otherwise if isinstance(otherwise, Value) else self.constant(otherwise)
        return condition.apply("Where", self, otherwise, dtype=self.dtype)

    def expand(self, axes: dict[str, Dim]) -> "Value":
        return self.arrange(axes)._node("Expand", axes, list(axes.values()))

    def sum(self, name: str) -> "Value":
        axes = {key: extent for key, extent in self.axes.items() if key != name}
        return self._node("ReduceSum", axes, [self._number(name)], keepdims=0)

    def clip(self, low: float, high: float) -> "Value":
        """NaN stays as it is."""
        return self._node("Clip", self.axes, self.constant(low), self.constant(high))

    def times(self, other: "Value") -> "Value":
        """The matrix product over this value's last axis, which is the other's last but one."""
        *leading, rows, _ = self.axes.items()
        *batches, _, columns = other.axes.items()
        batches = [(name, extent) for name, extent in batches if not (_is_one(extent) and name in self.axes)]
        return self._node("MatMul", dict([*leading, *batches, rows, columns]), other)

    def log_sum_exp(self, name: str) -> "Value":
        axes = {key: extent for key, extent in self.axes.items() if key != name}
        if self.graph.opset < 18:  # The axes were an attribute.
            return self._node("ReduceLogSumExp", axes, axes=[self._number(name)], keepdims=0)
        return self._node("ReduceLogSumExp", axes, [self._number(name)], keepdims=0)

    def softmax(self, name: str) -> "Value":
        return self._node("Softmax", self.axes, axis=self._number(name))

    def take(self, name: str, places: "Value") -> "Value":
        """The axes of `places` replace that one."""
        axes = list(self.axes.items())
        axes[self._number(name) : self._number(name) + 1] = places.axes.items()
        return self._node("Gather", dict(axes), places, axis=self._number(name))

    def add_at(self, name: str, places: "Value", terms: "Value") -> "Value":
        """`places` runs along that axis of `terms`."""
        needs(self.graph, 16, "splat, real_sizes and padding that repeats")
        spread = places.expand(terms.axes)
        return self._node("ScatterElements", self.axes, spread, terms, axis=self._number(name), reduction="add")

    def col2im(self, axes: dict[str, Dim], size: list[Dim], kernel: list[int], **window: Any) -> "Value":
        return self._node("Col2Im", axes, size, kernel, **window)

    def grid_sample(self, grid: "Value", **options: Any) -> "Value":
        _, *points, _ = grid.axes.items()
        return self._node("GridSample", dict([*list(self.axes.items())[:2], *points]), grid, **options)

    def deform_conv(self, axes: dict[str, Dim], *others: "Value", **window: Any) -> "Value":
        return self._node("DeformConv", axes, *others, **window)


def are_known(*dims: Dim) -> bool:
    """Whether these sizes are numbers, and not an exporter's symbols."""
    return all(type(dim) is int for dim in dims)


def _are_the_same(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(x is y or (are_known(x, y) and x == y) for x, y in zip(a, b))


def _is_one(dim: Dim) -> bool:
    return are_known(dim) and dim == 1


def join(values: Sequence[Value], name: str) -> Value:
    first = values[0]
    axes = values[0].axes | {name: sum(each.axes[name] for each in values)}
    return first._node("Concat", axes, *values[1:], axis=first._number(name)) if len(values) > 1 else first


def stack(values: Iterable[Value], name: str, place: int) -> Value:
    return join([each.arrange([*list(each.axes)[:place], name, *list(each.axes)[place:]]) for each in values], name)


def total(values: Iterable[Value]) -> Value:
    return functools.reduce(Value.__add__, values)


def expressed(
    graph: Graph, op: Op, inputs: Sequence[tuple[Any, Spec]], shapes: Sequence[Shape] | None = None
) -> list[Any]:
    """The results of `op` in the graph, in these `shapes` or their buffers'. Each input is a reshape of its buffer."""
    needs(graph, 13, "these operators")
    if op.dtype not in CODES:
        raise TypeError(f"ONNX has no arithmetic for the type {op.dtype}")
    values = []
    for (source, spec), buffer in zip(inputs, op.inputs):
        given = Value(graph, source, spec.dtype, _unnamed(spec.shape))
        values.append(given.cast(buffer.dtype).reshape(buffer.axes))
    results = [each.cast(buffer.dtype).arrange(buffer.axes) for each, buffer in zip(op.to_onnx(*values), op.results)]
    if shapes is not None:
        results = [each.reshape(_unnamed(shape)) for each, shape in zip(results, shapes)]
    return [each.handle for each in results]


def _unnamed(shape: Sequence[Dim]) -> dict[str, Dim]:
    return {f"_{i}": extent for i, extent in enumerate(shape)}


def needs(graph: Graph, opset: int, what: str) -> None:
    if graph.opset < opset:
        raise ValueError(f"in ONNX, {what} need opset_version {opset} or later, got {graph.opset}")
