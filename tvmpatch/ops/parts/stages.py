"""`te.compute` over named axes, so that one definition serves every rank and order."""

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.dtypes import DTYPES
from ...core.geometry import Dim
from ...core.op import Buffer
from .late import te, tirx

Expr = Any
Index = dict[str, Expr]
Term = Callable[[Index], Expr]

# By stage and axis: how far before and after its own extent a schedule wants a stage to be defined.
MARGINS: contextvars.ContextVar[Mapping[str, Mapping[str, tuple[int, int]]]] = contextvars.ContextVar("margins")
# By name, inputs that are a caller's own tensors: how to read one, from a type and an index.
GIVEN: contextvars.ContextVar[Mapping[str, Callable[..., Expr]]] = contextvars.ContextVar("given")


@dataclass(eq=False)
class Array:
    tensor: Any
    axes: dict[str, Dim]
    starts: dict[str, int] = field(default_factory=dict)  # where index 0 is, after a margin

    def __getitem__(self, index: Index) -> Expr:
        return self.tensor(*(long(index[name]) + self.starts.get(name, 0) for name in self.axes))


def long(value: Dim) -> Expr:
    """All indices are 64-bit: TVM would make a Python int 32-bit, and overflow on large arrays."""
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def with_parts(axes: dict[str, Dim], dtype: str) -> dict[str, Dim]:
    """A complex array is a real one with a last axis, z, of two."""
    return {**axes, "z": 2} if DTYPES[dtype].parts == 2 else axes


def placeholder(buffer: Buffer, storage: str | None = None) -> Array:
    axes = with_parts(buffer.axes, buffer.dtype)
    shape = [long(extent) for extent in axes.values()]
    storage = storage or DTYPES[buffer.dtype].storage
    if read := GIVEN.get({}).get(buffer.name):
        return Array(functools.partial(read, storage), axes)
    return Array(te.placeholder(shape, storage, buffer.name), axes)


def stage(name: str, axes: dict[str, Dim], element: Term, **attributes: Any) -> Array:
    margins = MARGINS.get({}).get(name, {})
    starts = {key: margins.get(key, (0, 0))[0] for key in axes}
    shape = [long(extent + sum(margins.get(key, ()))) for key, extent in axes.items()]

    def at(*index: Expr) -> Expr:
        return element({key: value - start for (key, start), value in zip(starts.items(), index)})

    return Array(te.compute(shape, at, name, attrs=attributes or None, varargs_names=list(axes)), axes, starts)


def summed(name: str, axes: dict[str, Dim], over: dict[str, Dim], term: Term, **attributes: Any) -> Array:
    """A stage whose elements each sum `term` over the axes `over`."""
    return _reduced(te.sum, name, axes, over, term, **attributes)


def greatest(name: str, axes: dict[str, Dim], over: dict[str, Dim], term: Term) -> Array:
    return _reduced(te.max, name, axes, over, term)


def _reduced(by: Any, name: str, axes: dict[str, Dim], over: dict[str, Dim], term: Term, **attributes: Any) -> Array:
    reduction = {key: te.reduce_axis((long(0), long(extent)), key) for key, extent in over.items()}
    variables = {key: axis.var for key, axis in reduction.items()}
    return stage(name, axes, lambda index: by(term(index | variables), list(reduction.values())), **attributes)


def held(name: str, sums: Array) -> Array:
    """A copy of a reduction, which a schedule can keep in memory while it sums in registers."""
    return stage(name, sums.axes, sums.__getitem__)


def scattered(
    name: str,
    axes: dict[str, Dim],
    over: dict[str, Dim],
    places: Mapping[str, Term],
    term: Term,
    needs: Callable[[Index], list[Expr]] = lambda _: [],
) -> Array:
    """A stage to which each point of `over` adds its `term`, at the place that it names along some of the axes.
    A term is dropped if its place is outside, or if a condition that it `needs` fails. As written, each element looks
    through all the points; a schedule turns that round."""

    def element(index: Index) -> Expr:
        return when([*(tirx.EQ(index[key], place(index)) for key, place in places.items()), *needs(index)], term(index))

    return summed(name, axes, over, element, scattered=" ".join(places))


def within(position: Expr, size: Dim) -> Expr:
    return tirx.all(position >= 0, position < long(size))


def when(conditions: Iterable[Expr], value: Expr, otherwise: Expr | None = None) -> Expr:
    """`value`, which is not even read unless all the conditions hold; else `otherwise`, or zero."""
    if not (conditions := list(conditions)):
        return value
    zero = tirx.const(0, str(value.ty.dtype))
    return tirx.if_then_else(tirx.all(*conditions), value, zero if otherwise is None else otherwise)


def by_range(position: Expr, starts: Iterable[int], values: Sequence[Dim]) -> Expr:
    """The first of some integers, or the one after the last of the `starts` that a position has reached. As a sum it
    has no branch, and may be part of an index."""
    chosen = long(values[0])
    for start, (earlier, value) in zip(starts, itertools.pairwise(values)):
        has_reached = tirx.max(tirx.min(position - start + 1, long(1)), long(0))
        chosen += has_reached * long(value - earlier)
    return chosen
