"""`extract`: copy every window out of an image."""

from typing import Any

from ..core.dtypes import real_type
from ..core.op import Buffer, Gradient
from .parts.late import tirx
from .parts.numerics import bits_type, narrow, weighted, widen
from .parts.padding import repeated, source
from .parts.stages import Array, Expr, Index, placeholder, stage, when, with_parts, within
from .parts.weights import divide, of_a_mean, table, tap_weights
from .parts.windowed import Patches
from .portable import patches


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

    def portable(self, *inputs: Any) -> list[Any]:
        return [patches.extract(self, *inputs)]

    def define(self, *words: Expr) -> list[Array]:
        return _stages(self, *words)


def _stages(w: Extract, *pad_value: Expr) -> list[Array]:
    """Stages: `padded`, then `out`. With weights or a mean it is the adjoint of that `combine`, and does arithmetic;
    otherwise it moves bits."""
    scaled, real = w.weights is not None or w.reduce == "mean", real_type(w.dtype)
    image = placeholder(w.inputs[0], None if scaled else bits_type(w.dtype))
    weights = tap_weights(w)
    constant = w.pad_mode in ("zeros", "none") or w.reduce == "mean"  # a mean ignores the padding
    spans, last = {f"x{i}": axis.span for i, axis in enumerate(w.axes)}, f"x{len(w.axes) - 1}"
    unpadded = w.replace(axes=tuple(axis._replace(before=0) for axis in w.axes))
    weight, overlap = of_a_mean(unpadded, weights, spans) if w.reduce == "mean" else (weights, None)

    def pad(index: Index) -> Expr:
        at, inside = dict(index), []
        for i, axis in enumerate(w.axes):
            position = index[f"x{i}"] - axis.before
            at[f"x{i}"] = position if constant else source(position, axis.size, w.pad_mode)
            if constant and w.pad_mode != "none" and not _unpadded(axis.before, axis.span, axis.size):
                inside.append(within(position, axis.size))
        value = image[at] if constant else repeated(position, axis, w.pad_mode, lambda x: image[at | {last: x}])
        if scaled:
            value = widen(value, w.dtype, real)
            return when(inside, divide(value, overlap(index)) if overlap else value)
        if not inside:
            return value
        words = [word.astype(bits_type(w.dtype)) for word in pad_value]
        return when(inside, value, tirx.Select(index["z"] <= 0, *words) if "z" in index else words[0])

    padded = stage("padded", with_parts(w.image | spans, w.dtype), pad)

    def copy(index: Index) -> Expr:
        at = {f"x{i}": index[f"o{i}"] * a.stride + index[f"k{i}"] * a.dilation for i, a in enumerate(w.axes)}
        if not scaled:
            return padded[index | at]
        value, factor = padded[index | at], weight(index | at)
        return narrow(weighted(value, factor) if w.weights == "array" else value * factor, w.dtype)

    return [image, *weights.inputs, stage("out", with_parts(w.output.axes, w.dtype), copy)]


def _unpadded(before: Expr, span: Expr, size: Expr) -> bool:
    """Whether the windows are known to stay inside the image."""
    return all(isinstance(dim, int) for dim in (before, span, size)) and before == 0 and span <= size
