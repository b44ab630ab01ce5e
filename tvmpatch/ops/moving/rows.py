"""The three things that a query does with the channels under its window: multiply them by its own, mix them, or add
its own to them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ..parts.numerics import narrow, widen
from ..parts.padding import source
from ..parts.stages import Array, Expr, Index, Term, long, placeholder, scattered, stage, summed, when

LANES = 16  # the partial sums of a dot product


class Window(NamedTuple):
    taps: dict[str, Dim]
    position: Callable[[Index, int], Expr]  # of a tap, along an axis
    counts: Callable[[Index, int], list[Expr]]  # the conditions along that axis for the tap to count
    size: tuple[Dim, ...]
    outside: str | None  # the `pad_mode` that gives a pixel for a position outside; None if all lie inside

    def pixel(self, index: Index) -> Index:
        positions = (self.position(index, i) for i in range(len(self.size)))
        return index | {
            f"x{i}": source(position, size, self.outside) if self.outside else position
            for i, (position, size) in enumerate(zip(positions, self.size))
        }

    def conditions(self, index: Index, axes: int = 3) -> list[Expr]:
        return [each for i in range(len(self.size))[:axes] for each in self.counts(index, i)]


class Rows:
    """If `dense`, every stage has a pixel's channels side by side, and an input that does not is copied to NAME_rows.
    Otherwise the queries are. With `planes`, each group's share of an image is dense too, in NAME_plane."""

    def __init__(self, w: Any, dense: bool, planes: bool = False) -> None:
        self.w, self.dense, self.planes, self.real = w, dense, planes, real_type(w.dtype)
        self.inputs = {buffer.name: placeholder(buffer) for buffer in w.inputs}
        self._read: dict[str, Term] = {}

    def read(self, name: str) -> Term:
        """An input, in the type of the sums."""
        return self._read.get(name) or self._read.setdefault(name, self._reader(name))

    def _reader(self, name: str) -> Term:
        (buffer,), array = (each for each in self.w.inputs if each.name == name), self.inputs[name]

        def element(index: Index) -> Expr:
            return widen(array[index], buffer.dtype, self.real)

        if self.planes and "x0" in buffer.axes:
            return stage(f"{name}_plane", by_group(buffer.axes), element).__getitem__
        if not self.dense or "c" not in buffer.axes or [*buffer.axes][-1] == "c":
            return element
        return stage(f"{name}_rows", _last(buffer.axes, "c"), element).__getitem__

    def per_query(self, axes: dict[str, Dim]) -> dict[str, Dim]:
        return {"n": self.w.batch, "g": self.w.groups, **axes, "q": self.w.points}

    def dots(self, name: str, own: str, image: str, window: Window) -> Term:
        """Of a query's channels with each tap's; 0 where the tap does not count. If `dense`, the stages NAME_lanesN
        hold N partial sums each."""
        first, second, channels = self.read(own), self.read(image), self.w.channels
        axes = self.per_query(window.taps)

        def term(index: Index, channel: Expr, *needs: Expr) -> Expr:
            at = window.pixel(index) | {"c": channel}
            return when([*needs, *window.conditions(index, len(window.size) - 1)], first(at) * second(at))

        def part(index: Index) -> Expr:
            channel = index["c"] * lanes + index["l"]
            return term(index, channel, *[channel < channels] * (channels % lanes > 0))

        if self.dense:
            lanes = min(LANES, 1 << max(channels - 1, 1).bit_length())
            parts = summed(f"{name}_lanes{lanes}", axes | {"l": lanes}, {"c": -(-channels // lanes)}, part)
            while (half := parts.axes["l"] // 2) > 1:
                parts = stage(f"{name}_lanes{half}", axes | {"l": half}, functools.partial(_pair, parts))
            sums = stage(name, axes, lambda index: _pair(parts, index | {"l": long(0)}))
        else:
            sums = summed(name, axes, {"c": channels}, lambda index: term(index, index["c"]))
        return lambda index: when(window.counts(index, len(window.size) - 1), sums[index])

    def mix(self, weight: Term, image: str, window: Window) -> Array:
        """The result, as a sum over those axes of the taps that it lacks."""
        axes = _last(self.w.output.axes, "c" if self.dense else "q")
        return self.out(self.mixed("sums", axes, weight, image, window).__getitem__)

    def mixed(self, name: str, axes: dict[str, Dim], weight: Term, image: str, window: Window) -> Array:
        values = self.read(image)
        over = {key: extent for key, extent in window.taps.items() if key not in axes}

        def term(index: Index) -> Expr:
            return when(window.conditions(index), weight(index) * values(window.pixel(index)))

        return summed(name, axes, over, term)

    def scatter(self, weight: Term, values: Term, window: Window) -> Array:
        """The result, which is an image."""
        result = self.w.output
        axes = by_group(result.axes) if self.planes else _last(result.axes, "c") if self.dense else result.axes
        if result.dtype == self.real and [*axes] == [*result.axes]:
            return self.scattered("out", axes, weight, values, window)
        return self.out(self.scattered("sums", axes, weight, values, window).__getitem__)

    def scattered(self, name: str, axes: dict[str, Dim], weight: Term, values: Term, window: Window) -> Array:
        places = {axis: lambda index, axis=axis: window.pixel(index)[axis] for axis in self.w.pixels}
        over = {"q": self.w.points} | window.taps
        return scattered(name, axes, over, places, lambda index: weight(index) * values(index), window.conditions)

    def out(self, element: Term, number: int = 0) -> Array:
        result = self.w.results[number]
        return stage(result.name, result.axes, lambda index: narrow(element(index), result.dtype))


def _last(axes: dict[str, Dim], name: str) -> dict[str, Dim]:
    return {key: extent for key, extent in axes.items() if key != name} | {name: axes[name]}


def by_group(axes: dict[str, Dim]) -> dict[str, Dim]:
    """In the order that makes each group's share dense."""
    return _last({name: axes[name] for name in "ng"} | axes, "c")


def _pair(parts: Array, index: Index) -> Expr:
    return parts[index] + parts[index | {"l": index["l"] + parts.axes["l"] // 2}]
