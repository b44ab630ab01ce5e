"""`extract`: copy every window out of an image."""

from collections.abc import Sequence
from typing import Any

from ..core.dtypes import real_type
from ..core.geometry import Axis, Dim
from ..core.op import Buffer, Gradient
from .onnx import patches
from .parts.lazy_tvm import tirx
from .parts.numerics import bits_type, narrow, weighted, widen
from .parts.padding import repeated, source
from .parts.roles import Role
from .parts.stages import Array, Expr, Index, Term, placeholder, stage, when, with_parts, within
from .parts.weights import divide, of_a_mean, table, tap_weights
from .parts.windowed import Patches


class Extract(Patches, name="extract"):
    """The adjoint of the `combine` with equal fields."""

    pad_value: str = "0"

    @property
    def inputs(self) -> list[Buffer]:
        return [Buffer("image", self.dtype, self.image), *table(self)]

    @property
    def results(self) -> list[Buffer]:
        return [Buffer("out", self.dtype, self.layout(self.order))]

    @property
    def constants(self) -> dict[str, str]:
        pads = self.weights is None and self.reduce == "sum" and self.pad_mode == "zeros"
        return {"pad_value": self.dtype} if pads else {}

    @property
    def gradients(self) -> dict[str, Gradient]:
        return {"image": Gradient(self.become("combine"), ("d_out", *(buffer.name for buffer in table(self))))}

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return [patches.extract(self, *inputs)]

    def define(self, *words: Expr) -> list[Array]:
        if self.weights or self.reduce == "mean":
            return _weighted_copy(self)
        return _copy(self, words)


def _copy(op: Extract, pad_value: Sequence[Expr]) -> list[Array]:
    """It moves the elements' bits, so that even a NaN stays exactly as it was."""
    image = placeholder(op.inputs[0], bits_type(op.dtype))

    def pad(index: Index) -> Expr:
        pixel, is_inside = _read(op, image, index)
        return when(is_inside, pixel, _bits(op, pad_value, index)) if is_inside else pixel

    def copy(index: Index) -> Expr:
        return padded[_under_tap(op, index)]

    padded = stage("padded", _padded_axes(op), pad, Role.PADDED)
    return [image, stage("out", with_parts(op.output.axes, op.dtype), copy)]


def _weighted_copy(op: Extract) -> list[Array]:
    """The gradient of a `combine` that has weights or takes a mean. It has the same two stages, but does arithmetic."""
    image = placeholder(op.inputs[0])
    weights = tap_weights(op)
    weight: Term = weights
    overlap = None
    if op.reduce == "mean":
        from_the_start = op.replace(axes=tuple(axis._replace(before=0) for axis in op.axes))
        weight, overlap = of_a_mean(from_the_start, weights, _spans(op))

    def pad(index: Index) -> Expr:
        pixel, is_inside = _read(op, image, index)
        value = widen(pixel, op.dtype, real_type(op.dtype))
        return when(is_inside, divide(value, overlap(index)) if overlap else value)

    def copy(index: Index) -> Expr:
        value = padded[_under_tap(op, index)]
        factor = weight(_under_tap(op, index))
        return narrow(weighted(value, factor) if op.weights == "array" else value * factor, op.dtype)

    padded = stage("padded", _padded_axes(op), pad, Role.PADDED)
    return [image, *weights.inputs, stage("out", with_parts(op.output.axes, op.dtype), copy)]


def _under_tap(op: Extract, index: Index) -> Index:
    """The pixel of the padded image that tap k of window o reads."""
    axes = enumerate(op.axes)
    return index | {f"x{i}": index[f"o{i}"] * axis.stride + index[f"k{i}"] * axis.dilation for i, axis in axes}


def _spans(op: Extract) -> dict[str, Dim]:
    return {f"x{i}": axis.span for i, axis in enumerate(op.axes)}


def _padded_axes(op: Extract) -> dict[str, Dim]:
    return with_parts(op.image | _spans(op), op.dtype)


def _read(op: Extract, image: Array, index: Index) -> tuple[Expr, list[Expr]]:
    """What a pixel of the padded image holds, and the conditions for that to be no constant padding."""
    positions = {f"x{i}": index[f"x{i}"] - axis.before for i, axis in enumerate(op.axes)}
    if op.pad_mode == "none":
        return image[index | positions], []
    if op.pad_mode == "zeros" or op.reduce == "mean":  # A mean ignores the padding.
        padded = (pair for pair in zip(positions.values(), op.axes) if not _stays_inside(pair[1]))
        return image[index | positions], [within(position, axis.size) for position, axis in padded]
    sources = {name: source(x, axis.size, op.pad_mode) for (name, x), axis in zip(positions.items(), op.axes)}
    last = list(positions)[-1]
    return repeated(positions[last], op.axes[-1], op.pad_mode, lambda x: image[index | sources | {last: x}]), []


def _bits(op: Extract, pad_value: Sequence[Expr], index: Index) -> Expr:
    """A complex number has a word for each of its two parts."""
    words = [word.astype(bits_type(op.dtype)) for word in pad_value]
    return tirx.Select(index["z"] <= 0, *words) if "z" in index else words[0]


def _stays_inside(axis: Axis) -> bool:
    """Whether the windows are known to stay inside the image."""
    is_known = all(isinstance(dim, int) for dim in (axis.before, axis.span, axis.size))
    return is_known and axis.before == 0 and axis.span <= axis.size
