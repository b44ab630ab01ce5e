"""`lookup`: a cost volume around a given match."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

from ...core.geometry import Dim
from ...core.op import Buffer
from ..algorithms import Algorithm
from ..onnx import moving
from ..parts.lazy_tvm import tirx
from ..parts.roles import Role
from ..parts.stages import Array, Expr, Index, Term, long, stage, summed, when, within
from .boxes import TILE, Boxes, TiledOperands
from .interpolation import Interpolating, Points
from .operands import Operands, Window

MOST_BOXED_TAPS = 100  # A tile holds the dot products of all its taps at once.


class Lookup(Interpolating, name="lookup"):
    """The sum of `costs[s, q] * a[q] * b[centres[q] + s]`. A query's shifts share one fraction, so its window's taps
    are whole pixels, and only the few costs are interpolated."""

    images: ClassVar[tuple[str, ...]] = "a", "b"

    shifts: tuple[tuple[int, int, int], ...] = ()  # Each axis has a first shift, a step and a count.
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
        """How far a tap lies from its query's corner."""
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

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return [moving.lookup(self, *inputs)] if (self.result, self.directions) == ("costs", 0) else super().to_onnx()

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
        fills_tiles = self.channels % 32 == 0 and self.query_grid
        if is_square and is_plain and fills_tiles and self.result in self.results_by_boxes:
            return {Algorithm.BOX_PRODUCTS: self._define_by_boxes} | super().algorithms
        return super().algorithms

    def _define_by_boxes(self, *words: Any) -> list[Array]:
        operands = TiledOperands(self)
        points = Points(self, operands)
        shares = points.own_shares()
        if self.result == "costs":
            result = operands.out(self._costs(operands, shares, Boxes(self, operands, points, 2 * TILE).dots()))
        else:
            result = Boxes(self, operands, points, TILE).spread(self._weights(operands, shares))
        return [*operands.inputs.values(), result]

    def stages(self, operands: Operands, *words: Any) -> list[Array]:
        """The stages are those of `Points` and the `shares`; then `dots` at the taps, or for an image's gradient the
        taps' `weights`."""
        points = Points(self, operands)
        shares = points.own_shares()
        taps = {**self.levels_axis, **self.taps}
        window = points.window(taps, lambda index, i: self.offset(i, index[f"t{i}"]))
        if self.result in self.images:
            weights = stage("weights", operands.per_query(window.taps), self._weights(operands, shares))
            return [self.spread(operands, weights.__getitem__, window)]

        cost = self._costs(operands, shares, self.dots(operands, window))
        if self.result == "costs":
            return [operands.out(cost)]
        given = operands.read("costs")
        over: dict[str, Dim] = {"g": self.groups, **self.levels_axis, **self.counts}
        sums = summed("sums", self.output.axes, over, lambda index: given(index) * cost(index), role=Role.SUMS)
        return [operands.out(sums.__getitem__)]

    def _total(self, operands: Operands, terms: Iterable[Expr]) -> Expr:
        found = functools.reduce(tirx.Add, terms)
        return found * tirx.const(1 / self.channels, operands.real) if self.normalize else found

    def _costs(self, operands: Operands, shares: Array, dots: Term) -> Term:
        """Each cost is interpolated between the `dots` of some taps."""

        def at_corner(index: Index) -> Expr:
            taps = {f"t{i}": index[f"s{i}"] * long(hop) + index[f"u{i}"] for i, hop in enumerate(self.hops)}
            return shares[index] * dots(index | taps)

        return lambda index: self._total(operands, (at_corner(index | corner) for corner in self.corners))

    def _weights(self, operands: Operands, shares: Array) -> Term:
        """The adjoint of `_costs`: what a tap gets from the costs around it."""

        def stored(index: Index) -> Expr:
            return when(operands.is_real(index), operands.read("costs")(operands.in_arrays(index)))

        # Each cost is read for several taps, so it may have a stage of its own.
        costs: Term = stored
        if operands.flat:
            costs = stage(
                "given", operands.per_query(self.levels_axis | self.counts), stored, Role.PLAIN_COPY
            ).__getitem__

        def reaching(index: Index) -> Expr:
            """The cost of which this tap is that corner."""
            gaps = [index[f"t{i}"] - index[f"u{i}"] for i in range(len(self.size))]
            at = {name: gap // hop for name, gap, hop in zip(self.counts, gaps, self.hops)}
            exists = list(map(within, at.values(), self.counts.values()))
            exists += [gap % hop <= 0 for gap, hop in zip(gaps, self.hops) if hop > 1]
            return when(exists, shares[index] * costs(index | at))

        return lambda index: self._total(operands, (reaching(index | corner) for corner in self.corners))

    def dots(self, operands: Operands, window: Window) -> Term:
        """The cost at each tap."""
        return operands.dots("dots", "a", "b", window)

    def spread(self, operands: Operands, weight: Term, window: Window) -> Array:
        """An image's gradient, from those of the `dots`."""
        if self.result == "a":
            return operands.mix(weight, "b", window)
        return operands.scatter(weight, operands.read("a"), window)
