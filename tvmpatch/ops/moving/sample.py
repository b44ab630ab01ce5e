"""`sample`: read an image at given positions. With the image as its result it is `splat`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer, Gradient, Op
from ..algorithms import Algorithm
from ..onnx import moving
from ..parts.lazy_tvm import tirx
from ..parts.roles import Role
from ..parts.stages import Array, Expr, Index, Term, long, when
from .interpolation import Interpolating, Points
from .multilinear import FLOATS
from .operands import Operands, Window

BYTES_FOR_A_READ = 32  # So many can be copied in the time that it takes to find and read a corner.


class Sample(Interpolating, name="sample"):
    """The sum of `values[k, q] * weights[k, q] * image[positions[k, q]]`. If `reduced`, a query's `taps` k share one
    value. The result "all" stands for the gradients of the image, the weights and the positions at once."""

    images = "image", "all"

    taps: int = 1
    weighted: bool = False
    reduced: bool = False
    channels_last: bool = False  # This is the image's layout, and the next field is that of the values.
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

    @property
    def effort(self) -> Dim:
        """An image that is only read counts by its reads, as a few points leave most of it alone."""
        arrays = [each for each in self.inputs if "x0" not in each.axes] + self.results
        corners = self.batch * self.points * self.groups * self.terms
        return sum(each.nbytes for each in arrays) + corners * (BYTES_FOR_A_READ + 4 * self.channels) + self.products

    def check_fields(self) -> None:
        if type(self.taps) is not int or self.taps < 1:
            raise ValueError(f"taps must be a positive integer, got {self.taps!r}")
        super().check_fields()

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        values = super().example_input(buffer, generator)
        return values if buffer.name != "weights" else values // 2

    def to_onnx(self, *inputs: Any) -> list[Any]:
        if self.directions or self.result in ("weights", "all"):
            return super().to_onnx()
        return [(moving.splat if self.scatters else moving.sample)(self, *inputs)]

    def stages(self, operands: Operands, *words: Any) -> list[Array]:
        """The stages are those of `Points`, the `shares`, perhaps `pixels` and `weighted`, and for a gradient that has
        no channels the `dots`."""
        points = Points(self, operands)
        window = self.window_of(operands, points)
        if self.result == "all":
            return self._all_gradients(operands, points, window)
        shares = points.own_shares()
        if operands.pixel_pairs:
            self._read_in_pairs(operands, window)
        if self.result == "values":
            return [operands.mix(self.weighted_shares(operands, shares), "image", window)]
        if self.result == "image":
            return [operands.scatter(self.weighted_shares(operands, shares), operands.read("values"), window)]
        dots = operands.dots("dots", "values", "image", window)
        return [operands.out(self._interpolated(operands, dots, shares, self.weighted and self.result != "weights"))]

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Array]]]:
        """A pair of pixels must lie side by side, and within the image."""
        has_pairs = type(self.size[-1]) is int and self.size[-1] > 1 and self.result != "image"
        if not has_pairs or self.channels_last or self.pad_mode == "reflect":
            return super().algorithms
        return super().algorithms | {Algorithm.PIXEL_PAIRS: functools.partial(self.define, pixel_pairs=True)}

    def _read_in_pairs(self, operands: Operands, window: Window) -> None:
        """The stage `starts` holds where each line of a point's corners begins, and `pairs` the two pixels there."""
        last = f"u{self.rank - 1}"
        lines = {name: extent for name, extent in window.taps.items() if name != last}
        pixels = operands.inputs["image"].axes["x0"]

        def start(index: Index) -> Expr:
            return tirx.min(window.place(index | {last: long(0)})["x0"], long(pixels) - 2)

        def pixel(index: Index) -> Expr:
            return operands.as_given("image")(index | {"x0": starts[index] + index["j"]})

        def corner(index: Index) -> Expr:
            return tirx.Select(index["x0"] > starts[index], pairs[index | {"j": 1}], pairs[index | {"j": 0}])

        starts = operands.stage("starts", operands.per_query(lines), start, Role.PIXEL_NUMBERS, whole=True)
        axes = operands.per_query({"c": self.channels} | lines) | {"j": 2}
        pairs = operands.stage("pairs", axes, pixel, Role.PIXEL_PAIRS, whole=True)
        operands.read_through("image", corner)

    def window_of(self, operands: Operands, points: Points) -> Window:
        taps = {"k": self.taps} | {f"u{i}": 2 for i in range(self.rank)}
        window = points.window(taps, lambda index, i: index[f"u{i}"])
        return self._numbered(operands, window) if self.numbers_its_pixels(operands) else window

    def numbers_its_pixels(self, operands: Operands) -> bool:
        return operands.flat

    def _all_gradients(self, operands: Operands, points: Points, window: Window) -> list[Array]:
        """A point at NaN is left out of the window, and keeps NaN in its shares. So it adds nothing to the image's
        gradient, and has NaN for its own."""
        shares = points.shares("shares", [], "", False)
        d_image = operands.scatter(self.weighted_shares(operands, shares), operands.read("values"), window)
        if not operands.flat:  # The scatter then has tasks of its own, which take all the queries in order.
            operands = operands.for_second_pass()
            points = Points(self, operands)
            shares = points.shares("shares", [], "", False)
            window = self.window_of(operands, points)
        if operands.pixel_pairs:
            self._read_in_pairs(operands, window)
        dots = operands.dots("dots", "values", "image", window)
        slopes = points.shares("slopes", ["out"], "out", False)
        d_positions = operands.out(self._interpolated(operands, dots, slopes, self.weighted), -1)
        d_weights = [operands.out(self._interpolated(operands, dots, shares, False), 1)] if self.weighted else []
        return [*d_weights, d_positions, d_image]  # The image comes last, as a later pass may copy its sums.

    def _interpolated(self, operands: Operands, dots: Term, shares: Array, weighted: bool) -> Term:
        def total(index: Index) -> Expr:
            found = functools.reduce(tirx.Add, (shares[index | u] * dots(index | u) for u in self.corners))
            return found * operands.read("weights")(index) if weighted else found

        return total

    def weight(self, operands: Operands, index: Index) -> Expr:
        return operands.read("weights")(index)

    def weighted_shares(self, operands: Operands, shares: Array) -> Term:
        def weighted(index: Index) -> Expr:
            return shares[index] * self.weight(operands, index) if self.weighted else shares[index]

        if self.weighted or operands.flat:
            return self._by_corner(operands, "weighted", Role.WEIGHTED_SHARES, weighted)
        return weighted

    def _numbered(self, operands: Operands, window: Window) -> Window:
        """The window, with each tap's pixel worked out once for all its channels. -1 is a tap that does not count."""
        pixel = self._by_corner(
            operands,
            "pixels",
            Role.PIXEL_NUMBERS,
            lambda at: when(window.conditions(at), window.place(at)["x0"], long(-1)),
        )

        def counts(index: Index, i: int) -> list[Expr]:
            return [pixel(index) >= 0] if i == 0 else []

        return Window(window.taps, 2, lambda index: {"x0": pixel(index)}, counts)

    def _by_corner(self, operands: Operands, name: str, role: Role, element: Term) -> Term:
        """A stage with an element for each pixel around a point. If `flat`, those are one vector, along the axis u."""
        bits = {f"u{i}": 2 ** (self.rank - 1 - i) for i in range(self.rank)}
        if not operands.flat:
            return operands.stage(
                name, operands.per_query({"k": self.taps} | dict.fromkeys(bits, 2)), element, role, whole=True
            ).__getitem__

        def at_corner(index: Index) -> Expr:
            return element(index | {axis: index["u"] // bit % 2 for axis, bit in bits.items()})

        vectors = operands.stage(
            name, operands.per_query({"k": self.taps, "u": 2**self.rank}), at_corner, role, whole=True
        )
        return lambda index: vectors[index | {"u": sum(index[axis] * bit for axis, bit in bits.items())}]


class SamplingLayer(Sample):
    """`sample` in a layer's own convention. Its coordinates and weights may be in any floating type."""

    options: ClassVar = {"pad_mode": ("zeros",), "precision": FLOATS, "weights_type": FLOATS}

    weights_type: str = "float32"

    def type_of_weights(self) -> str:
        return self.weights_type

    def to_onnx(self, *inputs: Any) -> list[Any]:
        if (self.result, self.directions) != ("values", 0):
            return Op.to_onnx(self)
        return [self.forward_to_onnx(*inputs)]

    def forward_to_onnx(self, *inputs: Any) -> Any:
        raise NotImplementedError
