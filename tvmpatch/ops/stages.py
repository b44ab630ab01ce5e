"""`te.compute` over named axes, so that one definition serves every rank and order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from ..core.dtypes import DTYPES
from ..core.geometry import Dim
from ..core.workload import Buffer

Expr = Any
Index = dict[str, Expr]
Term = Callable[[Index], Expr]

# Intermediate stages are defined this far past their last useful element. A tile may then overshoot a ragged or
# free edge with no test in its inner loop. Only one tile of a stage is ever stored.
SLACK = 1024


@dataclass(eq=False)
class Array:
    tensor: te.Tensor
    names: tuple[str, ...]

    def __getitem__(self, index: Index) -> Expr:
        return self.tensor(*(long(index[name]) for name in self.names))


def long(value: Dim) -> Expr:
    """All indices are 64-bit: TVM would make a Python int 32-bit, and overflow on large arrays."""
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def with_parts(axes: dict[str, Dim], dtype: str) -> dict[str, Dim]:
    """A complex array is a real one with a last axis, z, of two."""
    return {**axes, "z": 2} if DTYPES[dtype].parts == 2 else axes


def with_slack(axes: dict[str, Dim], letters: str) -> dict[str, Dim]:
    return {name: extent + SLACK if name[0] in letters else extent for name, extent in axes.items()}


def placeholder(buffer: Buffer, storage: str | None = None) -> Array:
    axes = with_parts(buffer.axes, buffer.dtype)
    shape = [long(extent) for extent in axes.values()]
    return Array(te.placeholder(shape, storage or DTYPES[buffer.dtype].storage, buffer.name), tuple(axes))


def stage(name: str, axes: dict[str, Dim], element: Term) -> Array:
    shape = [long(extent) for extent in axes.values()]
    tensor = te.compute(shape, lambda *index: element(dict(zip(axes, index))), name, varargs_names=list(axes))
    return Array(tensor, tuple(axes))


def summed(name: str, axes: dict[str, Dim], over: dict[str, Dim], term: Term) -> Array:
    """A stage whose elements each sum `term` over the axes `over`."""
    reduction = {key: te.reduce_axis((long(0), long(extent)), key) for key, extent in over.items()}
    variables = {key: axis.var for key, axis in reduction.items()}
    return stage(name, axes, lambda index: te.sum(term(index | variables), list(reduction.values())))


def within(position: Expr, size: Dim) -> Expr:
    return tirx.all(position >= 0, position < long(size))


def when(conditions: Iterable[Expr], value: Expr, otherwise: Expr | None = None) -> Expr:
    """`value`, which is not even read unless all the conditions hold; else `otherwise`, or zero."""
    if not (conditions := list(conditions)):
        return value
    zero = tirx.const(0, str(value.ty.dtype))
    return tirx.if_then_else(tirx.all(*conditions), value, zero if otherwise is None else otherwise)
