"""RAFT's lookup in all the levels of a pyramid at once: in its features, or in the stored products of all pairs."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer, Op
from ..onnx import layers
from ..parts.lazy_tvm import tirx
from ..parts.roles import Role
from ..parts.stages import Array, Expr, Index, Term, by_range, long, scattered, stage, when
from .lookup import Lookup
from .multilinear import FLOATS
from .operands import Operands, Window, raveled
from .pyramid import length_of, levels_of


class _InPyramid(Lookup):
    """Its `size` is the first level's. A query has `components` coordinates, x first, and its costs have the x shift
    slower. Only the costs are in `dtype`: the pyramid is in the type of sums."""

    options: ClassVar = {"pad_mode": ("zeros",), "precision": FLOATS, "components": (1, 2), "groups": (1,)}
    meanings: ClassVar = {"k": "level", "x0": "pixel of all the levels"}

    levels: int = 1
    components: int = 2

    @property
    def length(self) -> Dim:
        return length_of(self.size, self.levels)

    @property
    def costs(self) -> Buffer:
        shifts = dict(reversed(self.counts.items()))
        return Buffer("costs", self.dtype, {"n": self.batch, "g": 1, "k": self.levels, **shifts, "q": self.points})

    @property
    def places(self) -> list[Buffer]:
        return [Buffer("centres", self.precision, {"n": self.batch, "i": self.components, "q": self.points})]

    @property
    def levels_axis(self) -> dict[str, int]:
        return {"k": self.levels}

    @property
    def point_axes(self) -> dict[str, Dim]:
        return {"n": self.batch, "k": self.levels}

    @property
    def layouts(self) -> Iterable[Self]:
        return ()

    def _of_level(self, index: Index, values: list[Dim]) -> Expr:
        return by_range(index["k"], range(1, self.levels), values)

    def component(self, i: int) -> int:
        return self.rank - 1 - i

    def gain(self, operands: Operands, index: Index, i: int) -> Expr:
        coarsest = self.levels - 1
        steps = self._of_level(index, [2 ** (coarsest - level) for level in range(self.levels)])
        return steps.astype(self.position_type) * tirx.const(0.5**coarsest, self.position_type)

    def position(self, operands: Operands, index: Index, i: int, coordinate: Expr) -> Expr:
        return coordinate * self.gain(operands, index, i)

    def extent(self, operands: Operands, index: Index, i: int) -> Dim:
        return self._of_level(index, [level.size[i] for level in levels_of(self.size, self.levels)])

    def pixel_index(self, operands: Operands, index: Index, positions: list[Expr]) -> Index:
        start = self._of_level(index, [level.start for level in levels_of(self.size, self.levels)])
        return {"x0": start + raveled(positions, [self.extent(operands, index, i) for i in range(self.rank)])}

    def check_fields(self) -> None:
        super().check_fields()
        if type(self.levels) is not int or self.levels < 1 or min(self.size) >> self.levels - 1 < 1:
            raise ValueError(f"the size {self.size} is too small for {self.levels!r} levels")
        if self.rank > self.components:
            raise ValueError(f"{self.components} components cannot give a place in {self.rank} axes")

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        if buffer.name != "centres":
            return super().example_input(buffer, generator)
        rows, columns = np.divmod(np.arange(self.points), self.size[-1])
        return np.stack([columns, rows])[: self.components] + generator.integers(-4, 5, buffer.shape) / 2

    def to_onnx(self, *inputs: Any) -> list[Any]:
        if (self.result, self.directions) != ("costs", 0):
            return Op.to_onnx(self)
        return [layers.pyramid_lookup(self, *inputs)]


class PyramidLookup(_InPyramid, name="pyramid_lookup"):
    """It multiplies features on demand. Its queries lie in `rows` of that `width`, and along one axis each row has
    its own pyramid."""

    sizes: ClassVar = "batch", "points", "size", "rows", "width"

    rows: Dim = 1
    width: Dim = 1

    @property
    def pyramids(self) -> Dim:
        return self.rows if self.rank == 1 else 1

    @property
    def query_grid(self) -> tuple[Dim, ...] | None:
        is_empty = any(type(extent) is int and not extent for extent in (self.rows, self.width))
        return None if is_empty else (self.rows, self.width)

    @property
    def results_by_boxes(self) -> tuple[str, ...]:
        """Stored pairs spread a NaN in the features through their gradients too."""
        return "costs", "a", "b"

    @property
    def repeatable(self) -> Self:
        return self.replace(ordered=True) if self.result in self.images else self

    @property
    def slots(self) -> list[Buffer]:
        real = real_type(self.dtype)
        is_dynamic = self.pyramids is None or self.length is None
        return [
            self.costs,
            Buffer("a", real, self.channels_at({"q": self.points}, True)),
            Buffer("b", real, self.channels_at({"x0": None if is_dynamic else self.pyramids * self.length}, True)),
            *self.direction_slots,
        ]

    def pixel_index(self, operands: Operands, index: Index, positions: list[Expr]) -> Index:
        if self.rank == 2:
            return super().pixel_index(operands, index, positions)
        row = index["q"] // tirx.max(long(self.width), long(1))
        return {"x0": row * self.length + super().pixel_index(operands, index, positions)["x0"]}

    def check_fields(self) -> None:
        super().check_fields()
        if self.points != self.rows * self.width:
            raise ValueError(f"the {self.points} queries cannot lie in {self.rows} rows of {self.width}")


class PairsLookup(_InPyramid, name="pairs_lookup"):
    """It reads each query's stored products with all the pixels of a pyramid."""

    images = ("pairs",)

    @property
    def slots(self) -> list[Buffer]:
        pairs = Buffer("pairs", real_type(self.dtype), {"n": self.batch, "q": self.points, "x0": self.length})
        return [self.costs, pairs, *self.direction_slots]

    @property
    def repeatable(self) -> Self:
        """No two terms of the gradient meet."""
        return self

    @property
    def products(self) -> Dim:
        return 0

    @property
    def nbytes(self) -> Dim:
        """It touches only the pairs under the windows."""
        if self.result == "pairs" and not self.in_place:
            return super().nbytes
        return self.costs.nbytes + self.costs.nbytes * self.terms // (self.levels * math.prod(self.counts.values()))

    def dots(self, operands: Operands, window: Window) -> Term:
        def stored(index: Index) -> Expr:
            return when(window.conditions(index), operands.read("pairs")(window.pixel(index)))

        return stage("dots", operands.per_query(window.taps), stored, Role.PLAIN_COPY).__getitem__

    def spread(self, operands: Operands, weight: Term, window: Window) -> Array:
        places = {"x0": lambda index: window.place(index)["x0"]}
        return scattered("out", self.output.axes, {"g": 1} | window.taps, places, weight, window.conditions)


class AddToPairs(PairsLookup, name="add_to_pairs"):
    """The gradient for the pairs, added to that of other lookups."""

    in_place = True
    options: ClassVar = PairsLookup.options | {"result": ("pairs",)}

    @property
    def gradients(self) -> dict[str, Any]:
        return {}
