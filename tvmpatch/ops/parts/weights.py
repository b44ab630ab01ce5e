"""How the taps of a window are weighted."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer
from .lazy_tvm import tirx
from .roles import Role
from .stages import Array, Expr, Index, Term, placeholder, stage
from .windowed import Patches
from .windows import gathered


def table(op: Patches) -> list[Buffer]:
    """The input that holds the weights, if they are the caller's."""
    return [Buffer("weights", real_type(op.dtype), op.along("k"))] if op.weights == "array" else []


@dataclass
class Weights:
    inputs: list[Array]
    factors: list[Term]  # A tap's weight is their product. There is one for each axis, or one for all.

    def __call__(self, index: Index) -> Expr:
        return functools.reduce(tirx.Mul, (factor(index) for factor in self.factors))


def tap_weights(op: Patches, dtype: str | None = None) -> Weights:
    """With no weights, each is 1 in that type."""
    real = real_type(op.dtype)
    if op.weights is None:
        return Weights([], [lambda _: tirx.const(1, dtype or real)] * len(op.axes))
    if op.weights == "array":
        array = placeholder(op.inputs[1])
        return Weights([array], [array.__getitem__])

    def taper(name: str, kernel: int, index: Index) -> Expr:
        place = (index[name].astype(real) + 0.5) / kernel
        if op.weights == "hann":  # It is measured from the nearer end, where the sine keeps its relative accuracy.
            place = (tirx.min(index[name], kernel - 1 - index[name]).astype(real) + 0.5) / kernel
            sine = tirx.sin(place * tirx.const(math.pi, real))
            return sine * sine
        return tirx.exp((place - 0.5) * (place - 0.5) * -32)

    tapers = [stage(f"taper_{k}", {k: n}, functools.partial(taper, k, n), Role.TAPER) for k, n in op.along("k").items()]
    return Weights([], [each.__getitem__ for each in tapers])


def of_a_mean(op: Patches, weights: Weights, axes: dict[str, Dim]) -> tuple[Term, Term]:
    """The weight of a tap in the mean at its position, and the sum of those there. That is a product of the stages
    `overlapI`, one for each axis.

    A caller's table may hold anything, and has one `overlap0` for all the axes. Its weights are brought to a sum near 1
    by the stages `raw` and `scale`, which keeps tiny ones from underflowing in a product. Where their sum is 0, they
    all count alike.
    """
    if op.weights != "array":
        lines = [
            gathered(f"overlap{i}", op, {f"x{i}": axes[f"x{i}"]}, each, only=i, role=Role.OVERLAP)
            for i, each in enumerate(weights.factors)
        ]
        return weights, Weights([], [line.__getitem__ for line in lines])
    raw = gathered("raw", op, axes, weights, role=Role.RAW_OVERLAP)
    real = real_type(op.dtype)
    zero, one, tiny = (tirx.const(value, real) for value in (0, 1, float(np.finfo(real).tiny)))

    def reciprocal(index: Index) -> Expr:
        size = tirx.abs(raw[index])
        return tirx.Select(size <= 0, zero, one / tirx.max(size, tiny))

    def scaled(index: Index) -> Expr:
        return tirx.Select(scale[index] <= 0, one, weights(index) * scale[index])

    scale = stage("scale", raw.axes, reciprocal, Role.WEIGHT_SCALE)
    return scaled, gathered("overlap0", op, axes, scaled, role=Role.OVERLAP).__getitem__


def divide(total: Expr, overlap: Expr) -> Expr:
    """`total / overlap`, and 0 under no window."""
    return tirx.Select(tirx.abs(overlap) <= 0, tirx.const(0, str(total.ty.dtype)), total / overlap)
