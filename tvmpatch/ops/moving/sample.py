"""`sample`: read an image at given positions. With the image as its result it is `splat`."""

import functools
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer
from ..parts.late import tirx
from ..parts.stages import Array, Expr, Index, stage
from ..portable import moving
from .between import Interpolating
from .rows import Rows


class Sample(Interpolating, name="sample"):
    """The sum of `values[k, q] * weights[k, q] * image[positions[k, q]]`. If `reduced`, a query's `taps` k share one
    value."""

    images = ("image",)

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
            *[Buffer("weights", real_type(self.dtype), weights)] * self.weighted,
            *self.direction_slots,
        ]

    @property
    def places(self) -> list[Buffer]:
        axes = {"n": self.batch, "g": self.groups, "k": self.taps, "i": len(self.size), "q": self.points}
        return [Buffer("positions", self.precision, axes)]

    @property
    def layouts(self) -> Iterable[Self]:
        return [self.replace(channels_last=not self.channels_last)] if self.result != "image" else []

    @property
    def terms(self) -> int:
        return self.taps * 2 ** len(self.size)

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
        if self.directions or self.result == "weights":
            return super().portable()
        return [(moving.splat if self.scatters else moving.sample)(self, *inputs)]

    def stages(self, rows: Rows, *words: Any) -> list[Array]:
        """Stages: those of `between`, perhaps `weighted`, and for a gradient that has no channels the `dots`."""
        corners, shares = self.between(rows)
        taps = {"k": self.taps} | {f"u{i}": 2 for i in range(len(self.size))}
        window = self.window(taps, corners, lambda index, i: index[f"u{i}"])
        if self.weighted and self.result != "weights":
            weights, plain = rows.read("weights"), shares
            shares = stage("weighted", plain.axes, lambda index: plain[index] * weights(index))
        if self.result == "values":
            return [rows.mix(shares.__getitem__, "image", window)]
        if self.result == "image":
            return [rows.scatter(shares.__getitem__, rows.read("values"), window)]
        dots = rows.dots("dots", "values", "image", window)

        def total(index: Index) -> Expr:
            return functools.reduce(tirx.Add, (shares[index | u] * dots(index | u) for u in self.corners))

        return [rows.out(total)]
