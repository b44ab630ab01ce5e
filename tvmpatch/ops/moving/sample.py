"""`sample`: read an image at given positions. With the image as its result it is `splat`."""

import functools
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer, Gradient
from ..parts.late import tirx
from ..parts.stages import Array, Expr, Index, Term, long, stage, when
from ..portable import moving
from .between import Interpolating, Points
from .rows import Rows, Window

OWN = "own_"  # it starts the names of the stages that only the gradients of the weights and positions need


class Sample(Interpolating, name="sample"):
    """The sum of `values[k, q] * weights[k, q] * image[positions[k, q]]`. If `reduced`, a query's `taps` k share one
    value. The result "all" stands for the gradients of the image, the weights and the positions at once."""

    images = "image", "all"

    taps: int = 1
    weighted: bool = False
    reduced: bool = False
    channels_last: bool = False  # of the image
    values_last: bool = False

    @property
    def slots(self) -> list[Buffer]:
        queries = ({} if self.reduced else {"k": self.taps}) | {"q": self.points}
        weights = {name: extent for name, extent in self.places[0].axes.items() if name != "i"}
        return [
            Buffer("values", self.dtype, self.channels_at(queries, self.values_last)),
            Buffer("image", self.dtype, self.channels_at(self.pixels, self.channels_last)),
            *([Buffer("weights", self.type_of_weights(), weights)] if self.weighted else []),
            *self.direction_slots,
        ]

    def type_of_weights(self) -> str:
        return real_type(self.dtype)

    @property
    def results(self) -> list[Buffer]:
        if self.result != "all":
            return super().results
        _, *learned = self.slots
        return [each._replace(name=f"d_{each.name}") for each in (*learned, self.places[0])]

    @property
    def gradients(self) -> dict[str, Gradient]:
        return {} if self.result == "all" else super().gradients

    @property
    def all_gradients(self) -> Gradient | None:
        if self.result != "values" or self.directions or self.skips_nan:
            return None
        return Gradient(self.replace(result="all"), ("d_out", *(buffer.name for buffer in self.inputs)))

    def all_gradients_pay(self, on_gpu: bool) -> bool:
        """On a CPU, only the weights and the positions share their reads."""
        return on_gpu or self.weighted

    @property
    def places(self) -> list[Buffer]:
        axes = {"n": self.batch, "g": self.groups, "k": self.taps, "i": self.rank, "q": self.points}
        return [Buffer("positions", self.precision, axes)]

    @property
    def layouts(self) -> Iterable[Self]:
        return [self.replace(channels_last=not self.channels_last)] if not self.scatters else []

    @property
    def terms(self) -> int:
        return self.taps * 2**self.rank

    @property
    def products(self) -> Dim:
        return super().products if self.reduced and self.taps > 1 else 0

    def check_fields(self) -> None:
        if type(self.taps) is not int or self.taps < 1:
            raise ValueError(f"taps must be a positive integer, got {self.taps!r}")
        super().check_fields()

    def sample(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        values = super().sample(buffer, generator)
        return values if buffer.name != "weights" else values // 2

    def portable(self, *inputs: Any) -> list[Any]:
        if self.directions or self.result in ("weights", "all"):
            return super().portable()
        return [(moving.splat if self.scatters else moving.sample)(self, *inputs)]

    def stages(self, rows: Rows, *words: Any) -> list[Array]:
        """Stages: those of `Points`, the `shares`, perhaps `pixels` and `weighted`, and for a gradient that has no
        channels the `dots`."""
        points = Points(self, rows)
        window = self.window_of(rows, points)
        if self.result == "all":
            return self._all_gradients(rows, points, window)
        shares = points.own_shares()
        if self.result == "values":
            return [rows.mix(self.weighted_shares(rows, shares), "image", window)]
        if self.result == "image":
            return [rows.scatter(self.weighted_shares(rows, shares), rows.read("values"), window)]
        dots = rows.dots("dots", "values", "image", window)
        return [rows.out(self._interpolated(rows, dots, shares, self.weighted and self.result != "weights"))]

    def window_of(self, rows: Rows, points: Points) -> Window:
        taps = {"k": self.taps} | {f"u{i}": 2 for i in range(self.rank)}
        window = points.window(taps, lambda index, i: index[f"u{i}"])
        return self._numbered(rows, window) if self.numbers_its_pixels(rows) else window

    def numbers_its_pixels(self, rows: Rows) -> bool:
        return rows.flat

    def _all_gradients(self, rows: Rows, points: Points, window: Window) -> list[Array]:
        """A point at NaN is left out of the window, and keeps NaN in its shares. So it adds nothing to the image's
        gradient, and has NaN for its own."""
        shares = points.shares("shares", [], "", False)
        d_image = rows.scatter(self.weighted_shares(rows, shares), rows.read("values"), window)
        if not rows.flat:  # the scatter then has tasks of its own, which take all the queries in order
            rows = rows.again(OWN)
            points = Points(self, rows)
            shares, window = points.shares("shares", [], "", False), self.window_of(rows, points)
        dots, slopes = (
            rows.dots(f"{rows.prefix}dots", "values", "image", window),
            points.shares("slopes", ["out"], "out", False),
        )
        d_positions = rows.out(self._interpolated(rows, dots, slopes, self.weighted), -1)
        d_weights = [rows.out(self._interpolated(rows, dots, shares, False), 1)] if self.weighted else []
        return [*d_weights, d_positions, d_image]  # the image comes last, as a later pass may copy its sums

    def _interpolated(self, rows: Rows, dots: Term, shares: Array, weighted: bool) -> Term:
        def total(index: Index) -> Expr:
            found = functools.reduce(tirx.Add, (shares[index | u] * dots(index | u) for u in self.corners))
            return found * rows.read("weights")(index) if weighted else found

        return total

    def weighted_shares(self, rows: Rows, shares: Array) -> Term:
        def weighted(index: Index) -> Expr:
            return shares[index] * rows.read("weights")(index) if self.weighted else shares[index]

        return self._by_corner(rows, "weighted", weighted) if self.weighted or rows.flat else weighted

    def _numbered(self, rows: Rows, window: Window) -> Window:
        """The window, with each tap's pixel worked out once for all its channels. -1 is a tap that does not count."""
        pixel = self._by_corner(
            rows, "pixels", lambda at: when(window.conditions(at), window.place(at)["x0"], long(-1))
        )

        def counts(index: Index, i: int) -> list[Expr]:
            return [pixel(index) >= 0] if i == 0 else []

        return Window(window.taps, 2, lambda index: {"x0": pixel(index)}, counts)

    def _by_corner(self, rows: Rows, name: str, element: Term) -> Term:
        """A stage with an element for each pixel around a point. If `flat`, those are one vector, along the axis u."""
        name, bits = rows.prefix + name, {f"u{i}": 2 ** (self.rank - 1 - i) for i in range(self.rank)}
        if not rows.flat:
            return stage(
                name, rows.per_query({"k": self.taps} | dict.fromkeys(bits, 2)), element, whole=True
            ).__getitem__

        def at_corner(index: Index) -> Expr:
            return element(index | {axis: index["u"] // bit % 2 for axis, bit in bits.items()})

        vectors = stage(name, rows.per_query({"k": self.taps, "u": 2**self.rank}), at_corner, whole=True)
        return lambda index: vectors[index | {"u": sum(index[axis] * bit for axis, bit in bits.items())}]
