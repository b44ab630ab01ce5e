"""`te.compute` over named axes, so that one definition serves every rank and order.

A stage is one `te.compute`. An `Index` maps each axis's name to an expression, and a `Term` gives a value at an index.
"""

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.dtypes import DTYPES
from ...core.geometry import Dim
from ...core.op import Buffer
from .lazy_tvm import te, tirx
from .roles import Role

Expr = Any
Index = dict[str, Expr]
Term = Callable[[Index], Expr]

# For each role and axis, a schedule may want a stage defined so far before and after its own extent.
MARGINS: contextvars.ContextVar[Mapping[Any, Mapping[str, tuple[int, int]]]] = contextvars.ContextVar("margins")
# By name, inputs that are a caller's own tensors: how to read one, from its buffer, a type and an index.
GIVEN: contextvars.ContextVar[Mapping[str, Callable[..., Expr]]] = contextvars.ContextVar("given")


@dataclass(eq=False)
class Array:
    tensor: Any
    axes: dict[str, Dim]
    starts: dict[str, int] = field(default_factory=dict)  # After a margin, index 0 lies here.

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
    read = GIVEN.get({}).get(buffer.name)
    if read:
        return Array(functools.partial(read, buffer, storage), axes)
    return Array(te.placeholder(shape, storage, buffer.name), axes)


def stage(name: str, axes: dict[str, Dim], element: Term, role: Role | None = None, **attributes: Any) -> Array:
    """A `te.compute` whose elements `element` gives. A schedule can read its role and these attributes:

    - `of` names the input or the stage that it belongs to, and `along` is the number of its spatial axis.
    - `whole` asks for a pass of its own, as many read it and it takes long to work out.
    - `sparse` says that few terms of its sum are not 0.
    - `searches_padding` says that its sum looks for an element's copies in the padding, and seldom finds one.
    - `second_pass` says that it belongs to a second pass over a moving window's queries.
    - `walk` names the walk that it belongs to: see `ops.moving.walks`.
    - `once` says that each element of its scatter gets exactly one term.
    """
    margins = MARGINS.get({}).get(role, {})
    starts = {key: margins.get(key, (0, 0))[0] for key in axes}
    shape = [long(extent + sum(margins.get(key, ()))) for key, extent in axes.items()]

    def at(*index: Expr) -> Expr:
        return element({key: value - start for (key, start), value in zip(starts.items(), index)})

    attributes = {key: value for key, value in attributes.items() if value is not False}
    if role:
        attributes["role"] = str(role)
    return Array(te.compute(shape, at, name, attrs=attributes or None, varargs_names=list(axes)), axes, starts)


def summed(name: str, axes: dict[str, Dim], over: dict[str, Dim], term: Term, **attributes: Any) -> Array:
    """A stage whose elements each sum `term` over the axes `over`."""
    return _reduced(te.sum, name, axes, over, term, **attributes)


def greatest(name: str, axes: dict[str, Dim], over: dict[str, Dim], term: Term, **attributes: Any) -> Array:
    return _reduced(te.max, name, axes, over, term, **attributes)


def _reduced(by: Any, name: str, axes: dict[str, Dim], over: dict[str, Dim], term: Term, **attributes: Any) -> Array:
    reduction = {key: te.reduce_axis((long(0), long(extent)), key) for key, extent in over.items()}
    variables = {key: axis.var for key, axis in reduction.items()}
    return stage(name, axes, lambda index: by(term(index | variables), list(reduction.values())), **attributes)


def held(name: str, sums: Array, role: Role | None = None) -> Array:
    """A copy of a reduction, which a schedule can keep in memory while it sums in registers."""
    return stage(name, sums.axes, sums.__getitem__, role)


def scattered(
    name: str,
    axes: dict[str, Dim],
    over: dict[str, Dim],
    places: Mapping[str, Term],
    term: Term,
    needs: Callable[[Index], list[Expr]] = lambda _: [],
    **attributes: Any,
) -> Array:
    """A stage to which each point of `over` adds its `term`, at the place that it names along some of the axes.
    A term is dropped if its place is outside, or if a condition that it `needs` fails. As written, each element looks
    through all the points; a schedule turns that round."""

    def element(index: Index) -> Expr:
        return when([*(tirx.EQ(index[key], place(index)) for key, place in places.items()), *needs(index)], term(index))

    return summed(name, axes, over, element, scattered=" ".join(places), **attributes)


def within(position: Expr, size: Dim) -> Expr:
    return tirx.all(position >= 0, position < long(size))


def when(conditions: Iterable[Expr], value: Expr, otherwise: Expr | None = None) -> Expr:
    """`value`, which is not even read unless all the conditions hold; else `otherwise`, or zero."""
    conditions = list(conditions)
    if not conditions:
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
