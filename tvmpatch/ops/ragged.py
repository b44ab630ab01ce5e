"""`ragged_extract` and `ragged_combine`: between images in the corners of one canvas, and their windows as rows.

The axes are the canvas's. Tables hold the rest, and no value in them can lead a kernel out of its arrays.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from ..core.dtypes import DTYPES, real_type, sum_type
from ..core.geometry import Dim
from ..core.op import Buffer, Gradient
from .algorithms import Algorithm
from .combine import Combine
from .onnx import ragged
from .parts.lazy_tvm import tirx
from .parts.numerics import bits_type, narrow, widen
from .parts.roles import Role
from .parts.stages import Array, Expr, Index, long, placeholder, stage, when, with_parts, within
from .parts.windowed import Patches
from .parts.windows import gathered


class Crop(NamedTuple):
    """An image's line in the table `crops`."""

    first: Any  # Its rows of the sequence start here.
    height: Any
    width: Any
    down: Any  # It has so many windows down and across.
    across: Any
    top: Any  # It has so much padding at the top and on the left.
    left: Any


class _Ragged(Patches):
    sizes = (*Patches.sizes, "rows")

    order: str = "nock"
    rows: Dim = 0
    steady: bool = True  # If so, every image's padding starts as the canvas's does.

    @property
    def exact(self) -> Self:
        return super().exact.replace(rows=None)

    @property
    def layouts(self) -> Iterable[Self]:
        return ()

    @property
    def sequence(self) -> Buffer:
        return Buffer("sequence", self.dtype, {"r": self.rows} | self.layout("ck"))

    @property
    def tables(self) -> list[Buffer]:
        """Each image's `Crop`, and each row's image."""
        crops = Buffer("crops", "int64", {"image": self.batch, "field": len(Crop._fields)})
        return [crops, Buffer("owners", "int64", {"r": self.rows})]

    def check_fields(self) -> None:
        super().check_fields()
        usual = self.order, self.channels_last, self.pad_mode, self.reduce, self.weights
        if len(self.axes) != 2 or usual != ("nock", False, "zeros", "sum", None):
            raise ValueError("a ragged operator has two axes, and none of the options of extract")

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        """Whole images, for as many rows as there are."""
        if buffer.name == "owners":
            return np.arange(self.rows) // self.volume("o")
        sizes = [dim for dims in zip(*(axis[:3] for axis in self.axes)) for dim in dims]
        crops = [(n * self.volume("o"), *sizes) for n in range(self.batch)]
        return np.array(crops) if buffer.name == "crops" else super().example_input(buffer, generator)

    def _crop(self, crops: Array, image: Expr) -> Crop:
        crop = Crop(*(crops[{"image": image, "field": i}] for i in range(len(Crop._fields))))
        return crop._replace(top=long(self.axes[0].before), left=long(self.axes[1].before)) if self.steady else crop


class RaggedExtract(_Ragged, name="ragged_extract"):
    @property
    def inputs(self) -> list[Buffer]:
        return [Buffer("image", self.dtype, self.image), *self.tables]

    @property
    def results(self) -> list[Buffer]:
        return [self.sequence._replace(name="out")]

    @property
    def gradients(self) -> dict[str, Gradient]:
        return {"image": Gradient(self.become("ragged_combine"), ("d_out", "crops", "owners"))}

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return [ragged.extract(self, *inputs)]

    def define(self, *words: Expr) -> list[Array]:
        image = placeholder(self.inputs[0], bits_type(self.dtype))
        crops, owners = map(placeholder, self.tables)

        def copy(index: Index) -> Expr:
            owner = _bounded(owners[index], self.batch - 1)
            crop = self._crop(crops, owner)
            at = index | {"n": owner}
            inside = []
            number = tirx.max(index["r"] - _bounded(crop.first), long(0))
            across = tirx.max(crop.across, long(1))
            places = zip((number // across, number % across), (crop.top, crop.left), (crop.height, crop.width))
            for i, (axis, (window, before, size)) in enumerate(zip(self.axes, places)):
                at[f"x{i}"] = window * axis.stride + index[f"k{i}"] - _bounded(before)
                inside.append(within(at[f"x{i}"], _bounded(size, axis.size)))
            return when(inside, image[at])

        return [image, crops, owners, stage("out", with_parts(self.output.axes, self.dtype), copy)]


class RaggedCombine(_Ragged, Combine, name="ragged_combine"):
    @property
    def inputs(self) -> list[Buffer]:
        return [self.sequence, *self.tables]

    @property
    def gradients(self) -> dict[str, Gradient]:
        return {"sequence": Gradient(self.become("ragged_extract"), ("d_out", "crops", "owners"))}

    @property
    def goes_by_window(self) -> bool:
        return self.steady and super().goes_by_window

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Array]]]:
        found: dict[str, Callable[..., list[Array]]] = {Algorithm.DIRECT: self.define}
        if self.goes_by_window:
            found[Algorithm.BY_WINDOW] = functools.partial(self._stages, True)
        return found

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return [ragged.combine(self, *inputs)]

    def define(self, *words: Expr) -> list[Array]:
        return self._stages(False)

    def _stages(self, by_window: bool) -> list[Array]:
        """The stages are those of `combine`."""
        sequence, crops, owners = map(placeholder, self.inputs)
        total_type = sum_type(self.dtype) if DTYPES[self.dtype].integral else real_type(self.dtype)
        axes = with_parts(self.image, self.dtype)

        def position(index: Index, i: int) -> Expr:
            before = self._crop(crops, index["n"])[5 + i]
            return index[f"x{i}"] if self.steady else index[f"x{i}"] + _bounded(before) - self.axes[i].before

        def term(index: Index) -> Expr:
            crop = Crop(*map(_bounded, self._crop(crops, index["n"])))
            row = crop.first + index["o0"] * tirx.min(crop.across, long(self.axes[1].windows)) + index["o1"]
            inside = [index["o0"] < crop.down, index["o1"] < crop.across, row < long(self.rows)]
            return when(inside, widen(sequence[index | {"r": row}], self.dtype, total_type))

        sums = gathered("sums", self, axes, term, position=position, by_window=by_window, role=Role.SUMS)

        def finish(index: Index) -> Expr:
            crop = Crop(*map(_bounded, self._crop(crops, index["n"])))
            inside = tirx.all(index["x0"] < crop.height, index["x1"] < crop.width)
            return narrow(tirx.Select(inside, sums[index], tirx.const(0, total_type)), self.output.dtype)

        return [sequence, crops, owners, stage("out", axes, finish)]


def _bounded(entry: Expr, most: Dim = 2**48) -> Expr:
    return tirx.max(tirx.min(entry, long(most)), long(0))
