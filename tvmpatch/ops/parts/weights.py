"""How the taps of a window are weighted."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ...core.dtypes import real_type
from ...core.op import Buffer
from .late import tirx
from .stages import Array, Expr, Index, Term, placeholder, stage
from .windowed import Patches


def table(w: Patches) -> list[Buffer]:
    """The input that holds the weights, if they are the caller's."""
    return [Buffer("weights", real_type(w.dtype), w.along("k"))] if w.weights == "array" else []


def tap_weights(w: Patches) -> tuple[list[Array], Term]:
    """The extra input that `w.weights` needs, if any, and the weight of a tap."""
    real = real_type(w.dtype)
    if w.weights is None:
        return [], lambda _: tirx.const(1, real)
    if w.weights == "array":
        array = placeholder(w.inputs[1])
        return [array], array.__getitem__

    def taper(name: str, kernel: int, index: Index) -> Expr:
        place = (index[name].astype(real) + 0.5) / kernel
        if w.weights == "hann":  # from the nearer end, where the sine keeps its relative accuracy
            place = (tirx.min(index[name], kernel - 1 - index[name]).astype(real) + 0.5) / kernel
            return (sine := tirx.sin(place * tirx.const(math.pi, real))) * sine
        return tirx.exp((place - 0.5) * (place - 0.5) * -32)

    tapers = [stage(f"taper_{k}", {k: n}, functools.partial(taper, k, n)) for k, n in w.along("k").items()]
    return [], lambda index: functools.reduce(tirx.Mul, (each[index] for each in tapers))


def mean_weights(w: Patches, weight: Term, gather: Callable[[str, Term], Array]) -> Term:
    """The weight of a tap in the mean at its position.

    A caller's table may hold anything. So its weights are brought to a sum near 1 there, by the stages `raw` and
    `scale`, which keeps tiny ones from underflowing in a product. Where their sum is 0, they all count alike.
    """
    if w.weights != "array":
        return weight
    raw, real = gather("raw", weight), real_type(w.dtype)
    zero, one, tiny = (tirx.const(value, real) for value in (0, 1, float(np.finfo(real).tiny)))

    def reciprocal(index: Index) -> Expr:
        size = tirx.abs(raw[index])
        return tirx.Select(size <= 0, zero, one / tirx.max(size, tiny))

    scale = stage("scale", raw.axes, reciprocal)
    return lambda index: tirx.Select(scale[index] <= 0, one, weight(index) * scale[index])


def divide(total: Expr, overlap: Expr) -> Expr:
    """`total / overlap`, and 0 under no window."""
    return tirx.Select(tirx.abs(overlap) <= 0, tirx.const(0, str(total.ty.dtype)), total / overlap)
