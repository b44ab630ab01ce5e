"""`grid_sample`: `sample` at the points of a grid, in PyTorch's convention."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np

from ...core.geometry import Dim
from ...core.op import Buffer
from ..onnx import layers
from ..parts.lazy_tvm import tirx
from ..parts.numerics import widen
from ..parts.stages import Expr, Index, long
from .operands import Operands
from .sample import SamplingLayer

PADDINGS = "zeros", "border", "reflection"


class GridSample(SamplingLayer, name="grid_sample"):
    """A point's coordinates are x first, and run from -1 to 1 across the image. Those two are the outer pixels' centres
    with `align_corners`, and otherwise their edges.

    The `padding` moves a point into the image before it is read. So a point on or past the border has no slope."""

    options: ClassVar = SamplingLayer.options | {"padding": PADDINGS, "groups": (1,), "taps": (1,)}

    sizes: ClassVar = "batch", "points", "size", "grid_size"

    grid_size: tuple[Dim, ...] = ()  # The points lie so. Only ONNX needs this.
    padding: str = "zeros"
    align_corners: bool = False
    planar: bool = False  # If so, each coordinate has a plane of its own, as in a flow that was permuted into a grid.

    @property
    def places(self) -> list[Buffer]:
        queries, coordinates = {"q": self.points}, {"i": self.rank}
        inner = coordinates | queries if self.planar else queries | coordinates
        return [Buffer("positions", self.precision, {"n": self.batch, "g": 1, "k": 1, **inner})]

    @property
    def layouts(self) -> Iterable[Self]:
        images = [self, *super().layouts]
        every = [op.replace(planar=planar) for op, planar in itertools.product(images, (False, True))]
        return [op for op in every if op != self]

    def component(self, i: int) -> int:
        return self.rank - 1 - i

    def position(self, operands: Operands, index: Index, i: int, coordinate: Expr) -> Expr:
        position, _ = self._unclipped(i, coordinate)
        if self.padding == "zeros":
            return position
        first, last = self._number(0), self._length(i) - self._number(1)
        return tirx.Select(position < first, first, tirx.Select(position > last, last, position))

    def gain(self, operands: Operands, index: Index, i: int) -> Expr:
        stored = operands.inputs["positions"][index | {"i": self.component(i)}]
        position, gain = self._unclipped(i, widen(stored, self.precision, self.position_type))
        if self.padding == "zeros":
            return gain
        is_clipped = tirx.any(position <= self._number(0), position >= self._length(i) - self._number(1))
        return tirx.Select(is_clipped, self._number(0), gain)

    def _unclipped(self, i: int, coordinate: Expr) -> tuple[Expr, Expr]:
        """A point's position in pixels along axis `i`, and its derivative by the coordinate."""
        zero, half, one, two = map(self._number, (0, 0.5, 1, 2))
        edge = zero if self.align_corners else -half  # The coordinate -1 lies here.
        span = self._length(i) - one if self.align_corners else self._length(i)
        gain = span * half
        distance = (coordinate + one) * gain
        if self.align_corners and not (type(self.size[i]) is int and self.size[i] > 1):
            # All points lie on a single pixel. But infinity times 0 is NaN, and TVM would make NaN times 0 a 0.
            on_the_pixel = tirx.Select(coordinate <= self._number(math.inf), zero, coordinate)
            distance = tirx.Select(span > zero, distance, on_the_pixel)
        if self.padding != "reflection":
            return distance + edge, gain

        period = tirx.max(two * span, one)  # An aligned image of one pixel has no span.
        phase = tirx.abs(distance) - tirx.floor(tirx.abs(distance) / period) * period
        gain = tirx.Select(distance < zero, -gain, gain)
        is_mirrored = phase > span
        return tirx.Select(is_mirrored, period - phase, phase) + edge, tirx.Select(is_mirrored, -gain, gain)

    def _length(self, i: int) -> Expr:
        return long(self.size[i]).astype(self.position_type)

    def _number(self, value: float) -> Expr:
        return tirx.const(value, self.position_type)

    def check_fields(self) -> None:
        super().check_fields()
        if len(self.grid_size) != self.rank or math.prod(self.grid_size) != self.points or not self.reduced:
            raise ValueError(f"the {self.points} points cannot lie in a grid of the size {self.grid_size}")

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        """The points sweep the image, and stray a little. Multiples of 1/1024 keep their positions exact."""
        if buffer.name != "positions":
            return super().example_input(buffer, generator)
        steps = np.arange(self.points) * np.prod(self.size) // max(self.points, 1)
        strays = generator.uniform(-2, 2, (self.batch, 1, 1, self.points, self.rank))
        pixels = np.stack(np.unravel_index(steps, self.size), -1) + strays
        grid = np.round(2048 * pixels / self.size - 1024)[..., ::-1] / 1024
        return grid.swapaxes(-1, -2) if self.planar else grid

    def forward_to_onnx(self, *inputs: Any) -> Any:
        return layers.grid_sample(self, *inputs)
