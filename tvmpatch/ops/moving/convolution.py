"""`deformable_convolution`: the columns and their product with the filters, with no array of columns between them."""

from collections.abc import Callable
from typing import Any, ClassVar

from ...core.geometry import Dim
from ...core.op import Buffer, Gradient
from ..algorithms import Algorithm
from ..onnx import layers
from ..parts.roles import Role
from ..parts.stages import Array, Expr, Index, stage, summed
from .deformable import DeformableColumns
from .interpolation import Points
from .operands import Operands


class DeformableConvolution(DeformableColumns, name="deformable_convolution"):
    """The axis h runs over the convolution's `filter_groups`, f over a group's `filters`, and d over the channels that
    each of those reads. It has no gradients: training goes through the columns."""

    options: ClassVar = DeformableColumns.options | {"result": ("values",), "directions": (0,)}
    meanings: ClassVar = DeformableColumns.meanings | {"h": "group", "f": "filter", "d": "channel"}

    filter_groups: int = 1
    filters: int = 1
    biased: bool = False

    @property
    def depth(self) -> int:
        return self.groups * self.channels // self.filter_groups

    @property
    def inputs(self) -> list[Buffer]:
        filters = {"h": self.filter_groups, "f": self.filters}
        bias = [Buffer("bias", self.dtype, filters)] if self.biased else []
        return [*super().inputs, Buffer("filters", self.dtype, filters | {"d": self.depth, "k": self.taps}), *bias]

    @property
    def results(self) -> list[Buffer]:
        return [
            Buffer("out", self.dtype, {"n": self.batch, "h": self.filter_groups, "f": self.filters, "q": self.points})
        ]

    @property
    def gradients(self) -> dict[str, Gradient]:
        return {}

    @property
    def all_gradients(self) -> None:
        return None

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Array]]]:
        every = super().algorithms
        return {name: every[name] for name in (Algorithm.CHANNELS_INNER, Algorithm.DIRECT)}

    @property
    def flops(self) -> Dim:
        return 2 * self.products

    @property
    def products(self) -> Dim:
        return self.batch * self.points * self.filter_groups * self.filters * self.depth * self.taps

    def check_fields(self) -> None:
        super().check_fields()
        counts = all(type(count) is int and count >= 1 for count in (self.filter_groups, self.filters))
        if not counts or self.groups * self.channels % self.filter_groups or self.reduced:
            raise ValueError(f"{self.filter_groups!r} groups of {self.filters!r} filters do not suit these columns")

    def forward_to_onnx(self, *inputs: Any) -> Any:
        return layers.deformable_convolution(self, *inputs)

    def stages(self, operands: Operands, *words: Any) -> list[Array]:
        """The stages are those of `sample` up to its `sums`, the `columns` that copy them, and their `products`."""
        points = Points(self, operands)
        leading = {"n": self.batch, "g": self.groups, "k": self.taps}
        queries = {"q": self.points}
        axes = leading | {"c": self.channels} | queries
        weight = self.weighted_shares(operands, points.own_shares())
        window = self.window_of(operands, points)
        sums = operands.mixed(
            "sums", leading | queries | axes if operands.channels_inner else axes, weight, "image", window
        )
        columns = stage("columns", axes, sums.__getitem__, Role.COLUMNS, whole=True)
        filters = operands.read("filters")

        def term(index: Index) -> Expr:
            channel = index["h"] * self.depth + index["d"]
            return filters(index) * columns[index | {"g": channel // self.channels, "c": channel % self.channels}]

        def with_bias(index: Index) -> Expr:
            return products[index] + operands.read("bias")(index) if self.biased else products[index]

        products = summed("products", self.output.axes, {"d": self.depth, "k": self.taps}, term)
        return [operands.out(with_bias)]
