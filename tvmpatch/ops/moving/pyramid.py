"""`pyramid`: an image, and its means over blocks of 2, 4, 8 and so on, end to end."""

import functools
import itertools
import math
from typing import Any, ClassVar, NamedTuple

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer, Gradient, Op
from ..onnx import layers
from ..parts.lazy_tvm import tirx
from ..parts.numerics import narrow, widen
from ..parts.stages import Array, Expr, Index, Term, long, placeholder, stage, summed, when
from .multilinear import FLOATS
from .operands import raveled


class Level(NamedTuple):
    start: Dim
    size: tuple[Dim, ...]  # A pixel that is left over is dropped.


def levels_of(size: tuple[Dim, ...], count: int) -> list[Level]:
    sizes = [tuple(extent // 2**level for extent in size) for level in range(count)]
    starts = itertools.accumulate(map(math.prod, sizes), initial=0)
    return list(map(Level, starts, sizes))


def length_of(size: tuple[Dim, ...], count: int) -> Dim:
    """The pixels of all levels."""
    if any(extent is None for extent in size):
        return None
    return sum(math.prod(level.size) for level in levels_of(size, count))


class Pyramid(Op, name="pyramid"):
    """Each of an image's `rows`, along the axis r, has a pyramid of its own, in the type of sums."""

    sizes: ClassVar = "batch", "rows", "size"
    meanings: ClassVar = {"r": "y", "p": "pixel of all the levels"}

    channels: int
    rows: Dim
    size: tuple[Dim, ...]
    levels: int
    scaled: bool = False  # If so, it is divided by the root of the channels.
    channels_last: bool = False  # This is the pyramid's layout. The image's channels always come first.
    adjoint: bool = False

    @property
    def _buffers(self) -> list[Buffer]:
        pixels = {f"x{i}": extent for i, extent in enumerate(self.size)}
        image = Buffer("image", self.dtype, {"n": self.batch, "c": self.channels, "r": self.rows, **pixels})
        channels = {"c": self.channels}
        length = {"p": length_of(self.size, self.levels)}
        inner = length | channels if self.channels_last else channels | length
        pyramid = Buffer("pyramid", real_type(self.dtype), {"n": self.batch, "r": self.rows, **inner})
        return [pyramid, image] if self.adjoint else [image, pyramid]

    @property
    def inputs(self) -> list[Buffer]:
        return self._buffers[:1]

    @property
    def results(self) -> list[Buffer]:
        return [self._buffers[1]._replace(name="out")]

    @property
    def gradients(self) -> dict[str, Gradient]:
        return {self.inputs[0].name: Gradient(self.replace(adjoint=not self.adjoint), ("d_out",))}

    @property
    def reach(self) -> Dim:
        return 0

    @property
    def scale(self) -> float:
        return self.channels**-0.5 if self.scaled else 1

    def check_fields(self) -> None:
        super().check_fields()
        counts = all(type(count) is int and count >= 1 for count in (self.channels, self.levels))
        if not (counts and self.dtype in FLOATS and len(self.size) in (1, 2) and min(self.size) >> self.levels - 1 > 0):
            raise ValueError(f"a pyramid of {self.levels} levels needs floats in 1 or 2 axes, got the size {self.size}")

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return super().to_onnx() if self.adjoint else [layers.pyramid(self, *inputs)]

    def define(self, *words: Any) -> list[Array]:
        given = placeholder(self.inputs[0])
        real = real_type(self.dtype)

        def read(index: Index) -> Expr:
            return widen(given[index], self.inputs[0].dtype, real) * tirx.const(self.scale, real)

        element = self._spread(read) if self.adjoint else self._pooled(read)
        return [given, stage("out", self.output.axes, lambda index: narrow(element(index), self.output.dtype))]

    def _pooled(self, image: Term) -> Term:
        """An element of the pyramid. Each level but the first has a stage, `levelI`."""
        levels = levels_of(self.size, self.levels)
        readers = [image]
        rank = len(self.size)
        share = tirx.const(0.5**rank, real_type(self.dtype))  # It comes first, as the sum could overflow.

        def term(finer: Term, index: Index) -> Expr:
            return share * finer(index | {f"x{i}": 2 * index[f"x{i}"] + index[f"u{i}"] for i in range(rank)})

        for number, level in enumerate(levels[1:], 1):
            axes = self.inputs[0].axes | {f"x{i}": extent for i, extent in enumerate(level.size)}
            block = {f"u{i}": 2 for i in range(rank)}
            means = summed(f"level{number}", axes, block, functools.partial(term, readers[-1]), whole=True)
            readers.append(means.__getitem__)

        def of_level(index: Index, level: Level, read: Term) -> Expr:
            pixel = index["p"] - level.start
            width = tirx.max(long(level.size[-1]), long(1))
            return read(index | ({"x0": pixel} if rank == 1 else {"x0": pixel // width, "x1": pixel % width}))

        def element(index: Index) -> Expr:
            found = of_level(index, levels[0], image)
            for level, read in zip(levels[1:], readers[1:]):
                found = when([index["p"] < long(level.start)], found, of_level(index, level, read))
            return found

        return element

    def _spread(self, pyramid: Term) -> Term:
        def of_level(index: Index, number: int, level: Level) -> Expr:
            block = [index[f"x{i}"] // 2**number for i in range(len(self.size))]
            share = tirx.const(0.5 ** (number * len(block)), real_type(self.dtype))
            mean = pyramid(index | {"p": raveled(block, level.size) + level.start})
            return when([x < long(extent) for x, extent in zip(block, level.size)], share * mean)

        levels = list(enumerate(levels_of(self.size, self.levels)))
        return lambda index: functools.reduce(tirx.Add, (of_level(index, *each) for each in levels))
