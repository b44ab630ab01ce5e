"""How the taps of a window are weighted."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer
from .late import tirx
from .stages import Array, Expr, Index, Term, placeholder, stage
from .windowed import Patches
from .windows import gathered


def table(w: Patches) -> list[Buffer]:
    """The input that holds the weights, if they are the caller's."""
    return [Buffer("weights", real_type(w.dtype), w.along("k"))] if w.weights == "array" else []


@dataclass
class Weights:
    inputs: list[Array]
    factors: list[Term]  # of a tap's weight: one for each axis, or one for all

    def __call__(self, index: Index) -> Expr:
        return functools.reduce(tirx.Mul, (factor(index) for factor in self.factors))


def tap_weights(w: Patches, dtype: str | None = None) -> Weights:
    """With no weights, each is 1 in that type."""
    real = real_type(w.dtype)
    if w.weights is None:
        return Weights([], [lambda _: tirx.const(1, dtype or real)] * len(w.axes))
    if w.weights == "array":
        array = placeholder(w.inputs[1])
        return Weights([array], [array.__getitem__])

    def taper(name: str, kernel: int, index: Index) -> Expr:
        place = (index[name].astype(real) + 0.5) / kernel
        if w.weights == "hann":  # from the nearer end, where the sine keeps its relative accuracy
            place = (tirx.min(index[name], kernel - 1 - index[name]).astype(real) + 0.5) / kernel
            return (sine := tirx.sin(place * tirx.const(math.pi, real))) * sine
        return tirx.exp((place - 0.5) * (place - 0.5) * -32)

    tapers = [stage(f"taper_{k}", {k: n}, functools.partial(taper, k, n)) for k, n in w.along("k").items()]
    return Weights([], [each.__getitem__ for each in tapers])


def of_a_mean(w: Patches, weights: Weights, axes: dict[str, Dim]) -> tuple[Term, Term]:
    """The weight of a tap in the mean at its position, and the sum of those there. That is a product of the stages
    `overlapI`, one for each axis.

    A caller's table may hold anything, and has one `overlap0` for all the axes. Its weights are brought to a sum near 1
    by the stages `raw` and `scale`, which keeps tiny ones from underflowing in a product. Where their sum is 0, they
    all count alike.
    """
    if w.weights != "array":
        lines = [
            gathered(f"overlap{i}", w, {f"x{i}": axes[f"x{i}"]}, each, only=i) for i, each in enumerate(weights.factors)
        ]
        return weights, Weights([], [line.__getitem__ for line in lines])
    raw, real = gathered("raw", w, axes, weights), real_type(w.dtype)
    zero, one, tiny = (tirx.const(value, real) for value in (0, 1, float(np.finfo(real).tiny)))

    def reciprocal(index: Index) -> Expr:
        size = tirx.abs(raw[index])
        return tirx.Select(size <= 0, zero, one / tirx.max(size, tiny))

    def scaled(index: Index) -> Expr:
        return tirx.Select(scale[index] <= 0, one, weights(index) * scale[index])

    scale = stage("scale", raw.axes, reciprocal)
    return scaled, gathered("overlap0", w, axes, scaled).__getitem__


def divide(total: Expr, overlap: Expr) -> Expr:
    """`total / overlap`, and 0 under no window."""
    return tirx.Select(tirx.abs(overlap) <= 0, tirx.const(0, str(total.ty.dtype)), total / overlap)
