"""`cut` and `blend`: a row of tiles out of an image, and into one. One kernel serves every image and place."""

import functools
from typing import ClassVar, Self

from ..core.dtypes import can_overflow, real_type, wide_type
from ..core.op import Buffer
from .extract import Extract
from .parts.lazy_tvm import tirx
from .parts.numerics import bits_type, saturated, weighted, widen
from .parts.roles import Role
from .parts.stages import Array, Expr, Index, placeholder, stage, with_parts
from .parts.windowed import Patches
from .parts.windows import gathered


class _Row(Patches):
    @property
    def exact(self) -> Self:
        *leading, last = (axis._replace(size=None, before=None) for axis in self.axes)
        return self.without_constants.replace(axes=(*leading, last._replace(windows=None)))

    @property
    def generic(self) -> Self:
        return self.exact

    def check_fields(self) -> None:
        super().check_fields()
        one_row = self.batch == 1 and all(axis.windows == 1 for axis in self.axes[:-1])
        if not one_row or any(axis.before or axis.span != axis.size for axis in self.axes):
            raise ValueError(f"axes must be those of one row of tiles that fills its image, got {self.axes}")


class Cut(_Row, Extract, name="cut"):
    """With `pad_mode="none"`, the caller keeps the tiles inside the image."""

    options: ClassVar = Patches.options | {"pad_mode": ("none", *Patches.options["pad_mode"])}


class Blend(_Row, name="blend"):
    """Adds the tiles times their shares, which are an "array" for each tile or "lines" along each axis.
    With `reduce="pick"` it copies those whose share is not 0. Each element gathers its own terms."""

    in_place = True
    options: ClassVar = Patches.options | {"reduce": ("sum", "pick"), "weights": ("array", "lines")}

    is_mean: bool = True  # Whether a pixel's shares sum to 1. Otherwise this adds up a gradient, which may overflow.

    @property
    def inputs(self) -> list[Buffer]:
        taps = self.layout("ok")
        lines = [{name: taps[name] for name in (f"o{i}", f"k{i}")} for i in range(len(self.axes))]
        tables = [taps] if self.weights == "array" else lines
        shares = [Buffer(f"shares{i}", real_type(self.dtype), axes) for i, axes in enumerate(tables)]
        return [Buffer("patches", self.dtype, self.layout(self.order)), *shares]

    @property
    def results(self) -> list[Buffer]:
        return [Buffer("out", self.dtype if self.reduce == "pick" else wide_type(self.dtype), self.image)]

    def define(self, *words: Expr) -> list[Array]:
        return _stages(self)


def _stages(op: Blend) -> list[Array]:
    """The stages are the reduction `sums`, then `out`, the new values of the box that the tiles span. They replace the
    old ones in `canvas`: see `tvmpatch.lowering.in_place`."""
    bits = bits_type(op.dtype) if op.reduce == "pick" else None
    patches = placeholder(op.inputs[0], bits)
    shares = [placeholder(buffer) for buffer in op.inputs[1:]]
    canvas = placeholder(op.output._replace(name="canvas"), bits)
    box = op.replace(axes=tuple(axis._replace(size=axis.span, before=0) for axis in op.axes))
    axes = with_parts(box.image, op.dtype)
    real = real_type(op.dtype)
    # Rounded shares may sum to a little over 1, so a mean of the largest numbers is added up at half its size.
    halved = op.is_mean and not bits and can_overflow(op.dtype)

    def term(index: Index) -> Expr:
        share = functools.reduce(tirx.Mul, (each[index] for each in shares))
        if bits:  # One tile at most has a share, and the canvas starts at 0.
            return tirx.Select(share > 0, patches[index], tirx.const(0, bits))
        return weighted(widen(patches[index], op.dtype, real), share * tirx.const(0.5, real) if halved else share)

    sums = gathered("sums", box, axes, term, role=Role.SUMS)

    def add(index: Index) -> Expr:
        old = canvas[index | {f"x{i}": index[f"x{i}"] - axis.before for i, axis in enumerate(op.axes)}]
        return saturated(old + sums[index] * tirx.const(2, real), old, sums[index]) if halved else old + sums[index]

    return [patches, *shares, canvas, stage("out", axes, add)]
