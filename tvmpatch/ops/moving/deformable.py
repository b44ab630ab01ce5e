"""`sample` on the arrays of two layers, as their callers have them: deformable attention, and the columns of a
deformable convolution."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np

from ...core.geometry import Dim
from ...core.op import Buffer
from ..onnx import layers
from ..parts.lazy_tvm import tirx
from ..parts.padding import source
from ..parts.stages import Array, Expr, Index, by_range, long, placeholder
from .operands import Operands, raveled
from .sample import SamplingLayer


class DeformableAttention(SamplingLayer, name="deformable_attention"):
    """Its groups are the heads. The levels lie end to end in an image of one axis, and a query has `counts` taps in
    each. A coordinate is x and then y, from 0 to 1.

    With no `shapes`, an input holds the levels' heights and widths. If they do not add up, every result is NaN."""

    sizes: ClassVar = "batch", "points", "size", "shapes"
    meanings: ClassVar = {
        "g": "head",
        "x0": "pixel of all the levels",
        "k": "point of all the levels",
        "l": "level",
        "j": "height or width",
    }

    counts: tuple[int, ...] = ()
    shapes: tuple[tuple[Dim, Dim], ...] = ()

    @property
    def rank(self) -> int:
        return 2

    @property
    def places(self) -> list[Buffer]:
        axes = {"n": self.batch, "q": self.points, "g": self.groups, "k": self.taps, "i": 2}
        table = [] if self.shapes else [Buffer("shapes", "int64", {"l": len(self.counts), "j": 2})]
        return [Buffer("positions", self.precision, axes), *table]

    @property
    def point_axes(self) -> dict[str, Dim]:
        return {"n": self.batch, "g": self.groups, "k": self.taps}

    @property
    def layouts(self) -> Iterable[Self]:
        return ()

    def placeholder(self, buffer: Buffer) -> Array:
        """The table is read in halves, along the axis h, so that a GPU's kernel needs no 64-bit integers."""
        if buffer.name != "shapes":
            return placeholder(buffer)
        return placeholder(Buffer(buffer.name, "int32", buffer.axes | {"h": 2}))

    def _shapes(self, operands: Operands) -> list[list[Expr]]:
        if self.shapes:
            return [list(map(long, shape)) for shape in self.shapes]
        table = operands.inputs["shapes"]
        levels = range(len(self.counts))
        return [[table[{"l": level, "j": j, "h": 0}].astype("int64") for j in range(2)] for level in levels]

    def _too_long(self, operands: Operands) -> list[Expr]:
        """The conditions for a side in the table to need its upper half, which `_shapes` does not read."""
        if self.shapes:
            return []
        sides = itertools.product(range(len(self.counts)), range(2))
        halves = (operands.inputs["shapes"][{"l": level, "j": j, "h": 1}] for level, j in sides)
        return [tirx.NE(functools.reduce(tirx.bitwise_or, halves), tirx.const(0, "int32"))]

    def _of_level(self, index: Index, values: list[Expr]) -> Expr:
        return by_range(index["k"], itertools.accumulate(self.counts), values)

    def component(self, i: int) -> int:
        return 1 - i

    def extent(self, operands: Operands, index: Index, i: int) -> Dim:
        return self._of_level(index, [shape[i] for shape in self._shapes(operands)])

    def gain(self, operands: Operands, index: Index, i: int) -> Expr:
        return self.extent(operands, index, i).astype(self.position_type)

    def position(self, operands: Operands, index: Index, i: int, coordinate: Expr) -> Expr:
        shapes = self._shapes(operands)
        total = functools.reduce(tirx.Add, (height * width for height, width in shapes))
        shortest = functools.reduce(tirx.min, (side for shape in shapes for side in shape))
        gap = total - self.size[0]
        is_wrong = tirx.any(tirx.max(tirx.max(gap, -gap), 1 - shortest) > 0, *self._too_long(operands))
        half, nan = (tirx.const(each, self.position_type) for each in (0.5, math.nan))
        return coordinate * self.gain(operands, index, i) - tirx.Select(is_wrong, nan, half)

    def pixel_index(self, operands: Operands, index: Index, positions: list[Expr]) -> Index:
        areas = [height * width for height, width in self._shapes(operands)]
        start = self._of_level(index, list(itertools.accumulate(areas[:-1], initial=long(0))))
        pixel = start + raveled(positions, [self.extent(operands, index, i) for i in range(2)])
        return {"x0": source(pixel, self.size[0], "replicate")}  # It stays in the image even if the shapes are wrong.

    def numbers_its_pixels(self, operands: Operands) -> bool:
        return True

    def check_fields(self) -> None:
        super().check_fields()
        if not all(type(count) is int and count >= 1 for count in self.counts) or sum(self.counts) != self.taps:
            raise ValueError(f"counts must add up to the {self.taps} taps, got {self.counts}")
        if len(self.size) != 1 or not (self.weighted and self.reduced and self.channels_last and self.values_last):
            raise ValueError(f"{self.name} sums weighted taps of a flat image, whose channels come last")
        areas = [height * width if min(height, width) > 0 else math.nan for height, width in self.shapes]
        if self.shapes and (len(areas), sum(areas)) != (len(self.counts), self.size[0]):
            raise ValueError(f"the levels' shapes must add up to the {self.size[0]} pixels, got {self.shapes}")

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        """The queries sweep a square, and their points lie near them. Multiples of 1/256 keep sums exact."""
        if buffer.name == "shapes":
            return np.array(self.shapes or _pyramid_of(self.size[0], len(self.counts)))
        if buffer.name != "positions":
            return super().example_input(buffer, generator)
        side = math.isqrt(self.points) + 1
        own = np.stack(np.divmod(np.arange(self.points), side)[::-1], -1) * 256 // side
        return (own[:, None, None] + generator.integers(-12, 13, buffer.shape)) / 256

    def forward_to_onnx(self, *inputs: Any) -> Any:
        return layers.deformable_attention(self, *inputs)


def _pyramid_of(pixels: int, levels: int) -> list[tuple[int, int]]:
    """Squares that halve, and a last row with the pixels that are left."""
    shapes = []
    for later in reversed(range(1, levels)):
        side = math.isqrt((pixels - later) * 3 // 4) or 1
        shapes.append((side, side))
        pixels -= side * side
    return [*shapes, (1, pixels)]


class DeformableColumns(SamplingLayer, name="deformable_columns"):
    """A convolution's columns, as `unfold` gives them, with each tap moved by its offset. The queries are the windows,
    `width` to a row, from the `first_row` on."""

    sizes: ClassVar = "batch", "points", "size", "width", "first_row"
    meanings: ClassVar = {"g": "offset group", "q": "window"}

    width: Dim = 1
    first_row: Dim = 0
    # Each axis has a kernel size, a stride, a padding and a dilation.
    window: tuple[tuple[int, int, int, int], ...] = ()

    def position(self, operands: Operands, index: Index, i: int, coordinate: Expr) -> Expr:
        _, stride, padding, dilation = self.window[i]
        columns = self.window[1][0]
        width = tirx.max(long(self.width), long(1))
        window = index["q"] % width if i else index["q"] // width + self.first_row
        tap = index["k"] % columns if i else index["k"] // columns
        return coordinate + (window * stride + tap * dilation - padding).astype(self.position_type)

    @property
    def exact(self) -> Self:
        """One kernel serves all the pieces of an image."""
        return super().exact.replace(first_row=None)

    @property
    def extents(self) -> tuple[Dim, ...]:
        return super().extents[:-1]

    @property
    def reach(self) -> Dim:
        return 3 * self.margin + sum(kernel * dilation + 2 * padding for kernel, _, padding, dilation in self.window)

    def check_fields(self) -> None:
        super().check_fields()
        whole = all(len(each) == 4 and all(type(n) is int and 0 <= n < 2**31 for n in each) for each in self.window)
        if not (whole and len(self.window) == self.rank == 2 and self.window[0][0] * self.window[1][0] == self.taps):
            raise ValueError(f"window must hold 4 integers for each of 2 axes, and {self.taps} taps; got {self.window}")

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        if buffer.name == "positions":
            return generator.integers(-8, 9, buffer.shape) / 4
        return super().example_input(buffer, generator)

    def forward_to_onnx(self, *inputs: Any) -> Any:
        return layers.deformable_columns(self, *inputs)
