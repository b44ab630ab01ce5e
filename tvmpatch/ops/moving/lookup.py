"""`lookup`: a cost volume around a given match."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

from ...core.geometry import Dim
from ...core.op import Buffer
from ..parts.late import tirx
from ..parts.stages import Array, Expr, Index, Term, long, stage, summed, when, within
from ..portable import moving
from .between import Interpolating, Points
from .boxes import TILE, Boxes, TiledRows
from .rows import Rows, Window

MOST_BOXED_TAPS = 100  # a tile holds the dot products of all its taps at once


class Lookup(Interpolating, name="lookup"):
    """The sum of `costs[s, q] * a[q] * b[centres[q] + s]`. A query's shifts share one fraction, so its window's taps
    are whole pixels, and only the few costs are interpolated."""

    images: ClassVar[tuple[str, ...]] = "a", "b"

    shifts: tuple[tuple[int, int, int], ...] = ()  # for each axis: the first, the step and their number
    normalize: bool = False
    channels_last: bool = False

    @property
    def slots(self) -> list[Buffer]:
        return [
            Buffer("costs", self.dtype, {"n": self.batch, "g": self.groups, **self.counts, "q": self.points}),
            Buffer("a", self.dtype, self.channels_at({"q": self.points}, self.channels_last)),
            Buffer("b", self.dtype, self.channels_at(self.pixels, self.channels_last)),
            *self.direction_slots,
        ]

    @property
    def places(self) -> list[Buffer]:
        return [Buffer("centres", self.precision, {"n": self.batch, "i": len(self.size), "q": self.points})]

    @property
    def layouts(self) -> Iterable[Self]:
        return [self.replace(channels_last=not self.channels_last)]

    @property
    def counts(self) -> dict[str, int]:
        return {f"s{i}": count for i, (_, _, count) in enumerate(self.shifts)}

    @property
    def hops(self) -> list[int]:
        """The taps from one shift to the next. Neighbouring shifts share a tap, and others have two of their own."""
        return [1 if step == 1 else 2 for _, step, _ in self.shifts]

    @property
    def taps(self) -> dict[str, int]:
        return {f"t{i}": (count - 1) * hop + 2 for i, (count, hop) in enumerate(zip(self.counts.values(), self.hops))}

    @property
    def levels_axis(self) -> dict[str, int]:
        """A lookup in a pyramid has the axis k, with a window for each level."""
        return {}

    @property
    def span(self) -> int:
        return max(abs(first) + abs(step) * count for first, step, count in self.shifts) + 1

    def offset(self, i: int, tap: Any) -> Any:
        """From a query's corner."""
        first, step, _ = self.shifts[i]
        return first + (tap if step == 1 else tap // 2 * step + tap % 2)

    @property
    def terms(self) -> int:
        return math.prod((self.levels_axis | self.taps).values())

    def check_fields(self) -> None:
        whole = all(len(each) == 3 and all(type(n) is int and abs(n) < 2**31 for n in each) for each in self.shifts)
        if not (whole and len(self.shifts) == len(self.size) and all(count >= 1 for count in self.counts.values())):
            raise ValueError(f"shifts must hold a first, a step and a count for each axis, got {self.shifts}")
        super().check_fields()

    def portable(self, *inputs: Any) -> list[Any]:
        return [moving.lookup(self, *inputs)] if (self.result, self.directions) == ("costs", 0) else super().portable()

    @property
    def query_grid(self) -> tuple[Dim, ...] | None:
        """How the queries lie, if that is known. Any guess gives the right result, and they mostly lie as `b` does."""
        known = all(type(dim) is int for dim in (self.points, *self.size))
        return self.size if known and self.points == math.prod(self.size) else None

    @property
    def results_by_boxes(self) -> tuple[str, ...]:
        """In a gradient, a dense product would spread a NaN beyond the windows that hold it."""
        return ("costs",)

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Array]]]:
        is_square = self.rank == 2 and self.hops == [1, 1] and math.prod(self.taps.values()) <= MOST_BOXED_TAPS
        is_plain = self.pad_mode == "zeros" and not (self.directions or self.ordered) and self.dtype != "float64"
        if (
            is_square
            and is_plain
            and self.channels % 32 == 0
            and self.result in self.results_by_boxes
            and self.query_grid
        ):
            return {"boxes": self._define_by_boxes} | super().algorithms
        return super().algorithms

    def _define_by_boxes(self, *words: Any) -> list[Array]:
        rows = TiledRows(self)
        points = Points(self, rows)
        shares = points.own_shares()
        if self.result == "costs":
            result = rows.out(self._costs(rows, shares, Boxes(self, rows, points, 2 * TILE).dots()))
        else:
            result = Boxes(self, rows, points, TILE).spread(self._weights(rows, shares))
        return [*rows.inputs.values(), result]

    def stages(self, rows: Rows, *words: Any) -> list[Array]:
        """Stages: those of `Points` and the `shares`; then `dots` at the taps, or for an image's gradient the taps'
        `weights`."""
        points = Points(self, rows)
        shares, taps = points.own_shares(), {**self.levels_axis, **self.taps}
        window = points.window(taps, lambda index, i: self.offset(i, index[f"t{i}"]))
        if self.result in self.images:
            weights = stage("weights", rows.per_query(window.taps), self._weights(rows, shares))
            return [self.spread(rows, weights.__getitem__, window)]

        cost = self._costs(rows, shares, self.dots(rows, window))
        if self.result == "costs":
            return [rows.out(cost)]
        given = rows.read("costs")
        over: dict[str, Dim] = {"g": self.groups, **self.levels_axis, **self.counts}
        sums = summed("sums", self.output.axes, over, lambda index: given(index) * cost(index))
        return [rows.out(sums.__getitem__)]

    def _total(self, rows: Rows, terms: Iterable[Expr]) -> Expr:
        found = functools.reduce(tirx.Add, terms)
        return found * tirx.const(1 / self.channels, rows.real) if self.normalize else found

    def _costs(self, rows: Rows, shares: Array, dots: Term) -> Term:
        """Each is between the `dots` of some taps."""

        def at_corner(index: Index) -> Expr:
            taps = {f"t{i}": index[f"s{i}"] * long(hop) + index[f"u{i}"] for i, hop in enumerate(self.hops)}
            return shares[index] * dots(index | taps)

        return lambda index: self._total(rows, (at_corner(index | corner) for corner in self.corners))

    def _weights(self, rows: Rows, shares: Array) -> Term:
        """The other way round: what a tap gets from the costs around it."""

        def stored(index: Index) -> Expr:
            return when(rows.is_real(index), rows.read("costs")(rows.in_arrays(index)))

        # Each cost is read for several taps, so it may have a stage of its own.
        costs = (
            stage("given", rows.per_query(self.levels_axis | self.counts), stored).__getitem__ if rows.flat else stored
        )

        def reaching(index: Index) -> Expr:
            """The cost of which this tap is that corner."""
            gaps = [index[f"t{i}"] - index[f"u{i}"] for i in range(len(self.size))]
            at = {name: gap // hop for name, gap, hop in zip(self.counts, gaps, self.hops)}
            exists = [*map(within, at.values(), self.counts.values())]
            exists += [gap % hop <= 0 for gap, hop in zip(gaps, self.hops) if hop > 1]
            return when(exists, shares[index] * costs(index | at))

        return lambda index: self._total(rows, (reaching(index | corner) for corner in self.corners))

    def dots(self, rows: Rows, window: Window) -> Term:
        """The cost at each tap."""
        return rows.dots("dots", "a", "b", window)

    def spread(self, rows: Rows, weight: Term, window: Window) -> Array:
        """An image's gradient, from those of the `dots`."""
        if self.result == "a":
            return rows.mix(weight, "b", window)
        return rows.scatter(weight, rows.read("a"), window)
