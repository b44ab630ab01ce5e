"""The three things that a query does with the channels under its window: multiply them by its own, mix them, or add
its own to them."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...core.dtypes import real_type
from ...core.geometry import Dim, kind_of
from ...core.op import Buffer
from ..parts.numerics import narrow, widen
from ..parts.roles import Role
from ..parts.stages import Array, Expr, Index, Term, long, scattered, stage, summed, when

LANES = 16  # A dot product has at most so many partial sums.


class Window(NamedTuple):
    """The taps of each query's window."""

    taps: dict[str, Dim]
    rank: int
    place: Callable[[Index], Index]  # It gives a tap's pixel, along the image's axes.
    counts: Callable[[Index, int], list[Expr]]  # It gives the conditions along one axis for a tap to count.

    def pixel(self, index: Index) -> Index:
        return index | self.place(index)

    def conditions(self, index: Index, axes: int = 3) -> list[Expr]:
        return [each for i in range(self.rank)[:axes] for each in self.counts(index, i)]


class Operands:
    """An operator's arrays, as one of its algorithms lays them out.

    - With `channels_inner`, every stage has a pixel's channels side by side, and an input that does not is copied.
      Otherwise the queries are side by side.
    - If `flat`, an image has one axis for all its pixels, and a query's taps are side by side. No sum skips a term, so
      all its reads can start at once.
    - With `pixel_pairs`, an image has one axis too, and `sample` reads two neighbouring pixels at once.
    """

    def __init__(self, op: Any, channels_inner: bool = False, flat: bool = False, pixel_pairs: bool = False) -> None:
        self.op = op
        self.channels_inner = channels_inner
        self.flat = flat
        self.pixel_pairs = pixel_pairs
        self.has_flat_images = flat or pixel_pairs
        self.real = real_type(op.dtype)
        buffers = *op.inputs, *op.results
        self.buffers = {buffer.name: flattened(buffer) if self.has_flat_images else buffer for buffer in buffers}
        self.inputs = {buffer.name: op.placeholder(self.buffers[buffer.name]) for buffer in op.inputs}
        self.output = self.buffers[op.output.name]
        self.queries = op.points
        self.is_second_pass = False
        self._read: dict[str, Term] = {}

    def for_second_pass(self) -> "Operands":
        """The operands of a second pass over the queries, which works out its own stages. The images' copies serve both
        passes."""
        other = copy.copy(self)
        images = (name for name in self.inputs if "x0" in self.buffers[name].axes)
        other.is_second_pass = True
        other._read = {name: self.read(name) for name in images}
        return other

    def stage(self, name: str, axes: dict[str, Dim], element: Term, role: Role, **attributes: Any) -> Array:
        """A stage that each pass over the queries has of its own."""
        return stage(self._own(name), axes, element, role, second_pass=self.is_second_pass, **attributes)

    def _own(self, name: str) -> str:
        return f"own_{name}" if self.is_second_pass else name

    def read(self, name: str) -> Term:
        """An input, in the type of the sums."""
        return self._read.get(name) or self._read.setdefault(name, self._reader(name))

    def read_through(self, name: str, copy: Term) -> None:
        self._read[name] = copy

    def as_given(self, name: str) -> Term:
        """The same, but never from a copy."""
        return lambda index: widen(self.inputs[name][index], self.buffers[name].dtype, self.real)

    def _reader(self, name: str) -> Term:
        buffer = self.buffers[name]
        element = self.as_given(name)
        if not self.channels_inner or "c" not in buffer.axes or list(buffer.axes)[-1] == "c":
            return element
        return self.stage(
            f"{name}_rows", _last(buffer.axes, "c"), element, Role.CHANNELS_LAST_COPY, of=name
        ).__getitem__

    def in_arrays(self, index: Index) -> Index:
        """A stage's index as one of the inputs."""
        return index

    def is_real(self, index: Index) -> list[Expr]:
        """The conditions for a stage's query to be one of the operator's."""
        return []

    def with_queries(self, leading: dict[str, Dim], taps: dict[str, Dim]) -> dict[str, Dim]:
        queries = {"q": self.queries}
        return leading | (queries | taps if self.flat else taps | queries)

    def per_query(self, axes: dict[str, Dim]) -> dict[str, Dim]:
        return self.with_queries({"n": self.op.batch, "g": self.op.groups}, axes)

    def place(self, positions: Sequence[Expr], size: Sequence[Dim]) -> Index:
        """The index of a pixel."""
        if self.has_flat_images:
            return {"x0": raveled(positions, size)}
        return {f"x{i}": position for i, position in enumerate(positions)}

    def dots(self, name: str, own: str, image: str, window: Window) -> Term:
        """The dot products of a query's channels with each tap's. They are 0 where the tap does not count."""
        first = self.read(own)
        second = self.read(image)
        channels = {"c": self.op.channels}
        axes = self.per_query(window.taps)
        last = window.rank - 1

        def unskipped(index: Index) -> Expr:
            return first(index) * when(window.conditions(index), second(window.pixel(index)))

        def term(index: Index, *needs: Expr) -> Expr:
            return when([*needs, *window.conditions(index, last)], first(index) * second(window.pixel(index)))

        if self.flat:
            sums = summed(name, axes, channels, unskipped, role=Role.DOTS)
            return lambda index: when(window.conditions(index), sums[index])
        if self.channels_inner:
            sums = self._in_lanes(name, axes, term)
        else:
            sums = summed(self._own(name), axes, channels, term, role=Role.DOTS, second_pass=self.is_second_pass)
        return lambda index: when(window.counts(index, last), sums[index])

    def _in_lanes(self, name: str, axes: dict[str, Dim], term: Callable[..., Expr]) -> Array:
        """A sum over the channels that first fills a vector of partial sums, along the axis l, and then halves it."""
        channels = self.op.channels
        lanes = min(LANES, 1 << max(channels - 1, 1).bit_length())

        def part(index: Index) -> Expr:
            channel = index["c"] * lanes + index["l"]
            needs = [channel < channels] if channels % lanes else []
            return term(index | {"c": channel}, *needs)

        own = self._own(name)
        attributes: dict[str, Any] = {"role": Role.PARTIAL_SUMS, "of": own, "second_pass": self.is_second_pass}
        parts = summed(f"{own}_lanes{lanes}", axes | {"l": lanes}, {"c": -(-channels // lanes)}, part, **attributes)
        while parts.axes["l"] > 2:
            half = parts.axes["l"] // 2
            parts = stage(f"{own}_lanes{half}", axes | {"l": half}, functools.partial(_pair, parts), **attributes)
        return self.stage(name, axes, lambda index: _pair(parts, index | {"l": long(0)}), Role.DOTS)

    def mix(self, weight: Term, image: str, window: Window) -> Array:
        """The result, as a sum over those axes of the taps that it lacks."""
        axes = _last(self.output.axes, "c" if self.channels_inner else "q")
        return self.out(self.mixed("sums", axes, weight, image, window).__getitem__)

    def mixed(self, name: str, axes: dict[str, Dim], weight: Term, image: str, window: Window) -> Array:
        values = self.read(image)
        over = {key: extent for key, extent in window.taps.items() if key not in axes}

        def term(index: Index) -> Expr:
            conditions = window.conditions(index)
            value = values(window.pixel(index))
            if self.flat:
                return when(conditions, weight(index)) * when(conditions, value)
            return when(conditions, weight(index) * value)

        return summed(name, axes, over, term, role=Role.SUMS)

    def scatter(self, weight: Term, values: Term, window: Window) -> Array:
        """The first result, which is an image."""
        result = self.output
        axes = _last(result.axes, "c") if self.channels_inner else result.axes
        if result.dtype == self.real and list(axes) == list(result.axes):
            return self.scattered(result.name, axes, weight, values, window)
        return self.out(self.scattered("sums", axes, weight, values, window).__getitem__)

    def scattered(self, name: str, axes: dict[str, Dim], weight: Term, values: Term, window: Window) -> Array:
        places = {axis: lambda index, axis=axis: window.place(index)[axis] for axis in axes if kind_of(axis) == "x"}
        over = {"q": self.op.points} | window.taps
        return scattered(name, axes, over, places, lambda index: weight(index) * values(index), window.conditions)

    def out(self, element: Term, number: int = 0) -> Array:
        result = self.buffers[self.op.results[number].name]
        return stage(result.name, result.axes, lambda index: narrow(element(index), result.dtype))


def raveled(positions: Sequence[Expr], size: Sequence[Dim]) -> Expr:
    """A pixel's number, row by row."""
    number = positions[0]
    for position, extent in zip(positions[1:], size[1:]):
        number = number * long(extent) + position
    return number


def flattened(buffer: Buffer) -> Buffer:
    """The same array, with one axis for all its pixels."""
    pixels = math.prod(extent for name, extent in buffer.axes.items() if kind_of(name) == "x")
    axes = {
        name: pixels if name == "x0" else extent for name, extent in buffer.axes.items() if name not in ("x1", "x2")
    }
    return buffer._replace(axes=axes)


def _last(axes: dict[str, Dim], name: str) -> dict[str, Dim]:
    return {key: extent for key, extent in axes.items() if key != name} | {name: axes[name]}


def _pair(parts: Array, index: Index) -> Expr:
    return parts[index] + parts[index | {"l": index["l"] + parts.axes["l"] // 2}]
