"""`flow_splat` and `softsplat`: forward warping, in which a flow carries each pixel to a new place."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np

from ...core.dtypes import real_type
from ...core.op import Buffer, Gradient, Op
from ..onnx import layers
from ..parts.lazy_tvm import tirx
from ..parts.numerics import exponential
from ..parts.roles import Role
from ..parts.stages import Array, Expr, Index, Term, long, when
from .interpolation import Points
from .operands import Operands
from .sample import SamplingLayer

EPSILON = 1e-7
GUARDS = "addeps", "zeroeps", "clipeps"  # These are the ways to keep an empty pixel from dividing by 0.


class FlowSplat(SamplingLayer, name="flow_splat"):
    """`splat` with a query for each pixel. Its coordinates are a flow, x first, from that pixel."""

    options: ClassVar = SamplingLayer.options | {"groups": (1,), "taps": (1,)}
    meanings: ClassVar = {"q": "pixel"}

    @property
    def layouts(self) -> Iterable[Self]:
        return ()

    def component(self, i: int) -> int:
        return 1 - i

    def position(self, operands: Operands, index: Index, i: int, coordinate: Expr) -> Expr:
        width = tirx.max(long(self.size[1]), long(1))
        own = index["q"] % width if i else index["q"] // width
        return coordinate + own.astype(self.position_type)

    def check_fields(self) -> None:
        super().check_fields()
        if self.rank != 2 or self.points != math.prod(self.size) or not self.reduced:
            raise ValueError(f"{self.name} has one value for each pixel of a 2-D image, got the size {self.size}")

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        if buffer.name == "positions":
            return generator.integers(-8, 9, buffer.shape) / 4
        return super().example_input(buffer, generator)

    def to_onnx(self, *inputs: Any) -> list[Any]:
        if (self.result, self.directions) != ("image", 0):
            return Op.to_onnx(self)
        return [layers.flow_splat(self, *inputs)]


class SoftSplat(FlowSplat, name="softsplat"):
    """Each pixel is the weighted mean of what lands on it. The weights are 1, or an input, or its `exponential`.

    Its `channels` are those of the sums. They are the image's, and a last one that adds up the weights."""

    options: ClassVar = FlowSplat.options | {"guard": GUARDS, "result": ("image",), "directions": (0,)}

    exponential: bool = False
    guard: str = "addeps"

    @property
    def slots(self) -> list[Buffer]:
        values, image, *weights = super().slots
        return [*(each._replace(axes=each.axes | {"c": self.channels - 1}) for each in (values, image)), *weights]

    @property
    def gradients(self) -> dict[str, Gradient]:
        return {}

    @property
    def through_others(self) -> Callable[..., list[Any]]:
        return functools.partial(_by_sums, self)

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        """Weights of both signs could cancel, and their quotient would magnify every rounding."""
        if buffer.name == "weights":
            return generator.integers(1, 5, buffer.shape) / 2
        return super().example_input(buffer, generator)

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return [layers.softsplat(self, EPSILON, *inputs)]

    def stages(self, operands: Operands, *words: Any) -> list[Array]:
        """The stages are those of `sample` up to its `weighted` shares, the `sums`, and their quotient."""
        points = Points(self, operands)
        shares = self.weighted_shares(operands, points.own_shares())
        pixels = {name: extent for name, extent in operands.output.axes.items() if name.startswith("x")}
        axes = self.channels_at(pixels, operands.channels_inner)
        sums = operands.scattered("sums", axes, shares, self._values(operands), self.window_of(operands, points))
        return [operands.out(lambda index: sums[index] / self._divisor(sums[index | {"c": self.channels - 1}]))]

    def weight(self, operands: Operands, index: Index) -> Expr:
        given = super().weight(operands, index)
        return exponential(given) if self.exponential else given

    def _values(self, operands: Operands) -> Term:
        """The image's channels, and then a 1."""

        def value(index: Index) -> Expr:
            is_given = index["c"] < self.channels - 1
            return when([is_given], operands.as_given("values")(index), tirx.const(1, operands.real))

        if not operands.channels_inner:
            return value
        axes = self.channels_at({"q": self.points}, last=True)
        return operands.stage("values_rows", axes, value, Role.CHANNELS_LAST_COPY, of="values").__getitem__

    def _divisor(self, total: Expr) -> Expr:
        zero, one, epsilon = (tirx.const(each, real_type(self.dtype)) for each in (0, 1, EPSILON))
        if self.guard == "zeroeps":
            return tirx.Select(tirx.EQ(total, zero), one, total)
        if self.guard == "clipeps":
            return tirx.Select(total < epsilon, epsilon, total)
        return total + epsilon


def _by_sums(op: SoftSplat, xp: Any, run: Callable[..., Any], values: Any, *others: Any) -> list[Any]:
    """The same mean from two `flow_splat`s and the functions of the array library `xp`, which can differentiate it."""
    *metric, flow = others
    real = real_type(op.dtype)
    weights = xp.ones_like(values[:, :, :1], dtype=getattr(xp, real))
    if metric:
        weights = weights * metric[0]
    if op.exponential:
        weights = xp.exp(weights)
    summing = op.become("flow_splat", dtype=real, channels=op.channels - 1, weights_type=real)
    sums = run(summing, values, weights, flow) if metric else run(summing, values, flow)
    total = run(summing.replace(channels=1, weighted=False), weights, flow)
    if op.guard == "zeroeps":
        return [sums / xp.where(total == 0, 1, total)]
    return [sums / (total.clip(min=EPSILON) if op.guard == "clipeps" else total + EPSILON)]
