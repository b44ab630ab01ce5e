"""`combine`: put patches back into an image. Each element gathers its own terms, so it has one writer."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

from ..core.dtypes import DTYPES, can_overflow, product_type, real_type, sum_type, wide_type
from ..core.geometry import Dim
from ..core.op import Buffer, Gradient
from .parts import padding
from .parts.late import tirx
from .parts.numerics import narrow, rounded_quotient, saturated, weighted, widen
from .parts.stages import Array, Expr, Index, Term, held, long, placeholder, stage, with_parts
from .parts.weights import divide, of_a_mean, table, tap_weights
from .parts.windowed import Patches
from .parts.windows import gathered, has_few_windows
from .portable import patches as portable


class Combine(Patches, name="combine"):
    """The adjoint of the `extract` with equal fields."""

    @property
    def inputs(self) -> list[Buffer]:
        return [Buffer("patches", self.dtype, self.layout(self.order)), *table(self)]

    @property
    def results(self) -> list[Buffer]:
        total = product_type(self.dtype) if self.weights else sum_type(self.dtype)
        return [Buffer("out", self.dtype if self.reduce == "mean" else total, self.image)]

    @property
    def gradients(self) -> dict[str, Gradient]:
        return {"patches": Gradient(self.become("extract"), ("d_out", *(buffer.name for buffer in table(self))))}

    @property
    def through_others(self) -> Callable[..., list[Any]] | None:
        return functools.partial(_with_learned_weights, self) if self.weights == "array" else None

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Array]]]:
        repeats = self.pad_mode != "zeros" and self.reduce == "sum"
        found: dict[str, Callable[..., list[Array]]] = {}
        if repeats and self._padded_is_modest:
            found["bordered"] = functools.partial(_stages, self, self.goes_by_window, "bordered")
        if repeats:
            found["rim"] = functools.partial(_stages, self, False, "rim")
        if self.order in ("ncok", "nock", "nokc") and DTYPES[self.dtype].kind == "float" and not repeats:
            found["turned"] = functools.partial(_stages, self, turned=True)
        if self.goes_by_window and not repeats:
            if self.axes[-1].kernel <= 4 and self.axes[-1].stride == 1:  # so few taps are easy to pick apart
                found["direct"] = self.define
            found["by_window"] = functools.partial(_stages, self, True)
        return found | {"direct": self.define}

    @property
    def goes_by_window(self) -> bool:
        """Whether the patches are dense along the taps of windows that overlap."""
        last = self.axes[-1]
        dense = self.fastest == f"k{len(self.axes) - 1}" and last.dilation == 1
        return dense and last.stride <= 8 and last.stride < last.kernel and not has_few_windows(last)

    @property
    def headroom(self) -> float:
        """A power of 2 that a mean's terms are scaled by, so that the sum of the largest numbers stays finite.
        That is exact, except for terms that it makes subnormal."""
        terms = math.prod([axis.taps_per_phase for axis in self.axes])
        if self.reduce != "mean" or not can_overflow(self.dtype) or (terms == 1 and not self.weights):
            return 1
        return 0.5 ** terms.bit_length()

    @property
    def _padded_is_modest(self) -> bool:
        """Whether the padded image is not many times as large as the patches, or as the image."""
        if all(type(dim) is int for axis in self.axes for dim in axis[:2]):
            return math.prod(axis.span for axis in self.axes) <= 4 * max(self.volume("ko"), self.volume("x"))
        return math.prod(max(axis.stride / axis.kernel, axis.dilation) for axis in self.axes) <= 64

    @property
    def layouts(self) -> Iterable[Self]:
        usual_first = "ncko", "nock", "ncok", "nokc", *self.options["order"]  # axes of length 1 let several fit
        return [self.replace(order=order) for order in usual_first]

    @property
    def needs_exact_sizes(self) -> bool:
        return self.has_few_windows

    @property
    def flops(self) -> Dim:
        return self.volume("ncko") * (2 if self.weights else 1)

    def portable(self, *inputs: Any) -> list[Any]:
        return [portable.combine(self, *inputs)]

    def define(self, *words: Expr) -> list[Array]:
        return _stages(self)


def _stages(w: Combine, by_window: bool = False, copies: str = "direct", turned: bool = False) -> list[Array]:
    """Stages: the reduction `sums`; for a mean also those of `of_a_mean`, and perhaps `high`; then `out`.

    The `copies` of an element in the padding may be terms of `sums`. If "bordered", `sums` is over the padded image,
    `whole` holds it, and `padding.unpadded` takes the padding off. Or they have a reduction of their own, the `rim`.
    The patches may first be `turned` into a plane for each tap.
    """
    patches = placeholder(w.inputs[0])
    axes, mean = with_parts(w.image, w.dtype), w.reduce == "mean"
    exact = DTYPES[w.dtype].integral and w.weights is None
    total_type = sum_type(w.dtype) if exact else real_type(w.dtype)
    weights = tap_weights(w, "int64" if exact else None)
    weight, overlap = of_a_mean(w, weights, axes) if mean else (weights, None)

    def gather(name: str, term: Term) -> Array:
        if copies == "rim":
            own = gathered(name, w, axes, term)
            rim = gathered("rim", w, axes, term, w.pad_mode, needs=functools.partial(_in_the_padding, w))
            return stage("whole", axes, lambda index: own[index] + rim[index])
        if copies == "direct":
            return gathered(name, w, axes, term, "zeros" if mean else w.pad_mode, by_window=by_window)
        whole = w.replace(axes=tuple(axis._replace(size=axis.span, before=0) for axis in w.axes))
        sums = held("whole", gathered(name, whole, with_parts(whole.image, w.dtype), term, by_window=by_window))
        for i, axis in enumerate(w.axes):
            sums = padding.unpadded(sums, i, axis, w.pad_mode)
        return sums

    def widened(index: Index) -> Expr:
        return widen(patches[index], w.dtype, total_type)

    value = stage("turned", w.layout("ncko"), widened).__getitem__ if turned else widened
    if exact and overlap:
        return [patches, stage("out", axes, _integer_mean(w.dtype, value, gather, overlap))]
    headroom = tirx.const(w.headroom, total_type) if w.headroom < 1 else None

    def term(index: Index) -> Expr:
        if not w.weights:
            return value(index) if headroom is None else value(index) * headroom
        factor = weight(index) if headroom is None else weight(index) * headroom
        return weighted(value(index), factor) if w.weights == "array" else value(index) * factor

    def finish(index: Index) -> Expr:
        total = sums[index]
        if overlap is None:
            return narrow(total, w.output.dtype)
        if headroom is None:
            return narrow(divide(total, overlap(index)), w.output.dtype)
        return narrow(saturated(divide(total, overlap(index) * headroom), total), w.output.dtype)

    sums = gather("sums", term)

    return [patches, *weights.inputs, stage("out", axes, finish)]


def _in_the_padding(w: Combine, index: Index) -> list[Expr]:
    """The conditions for a tap to lie there. The first needs no tap, and so spares most elements the search."""
    near, outside = [], []
    for i, axis in enumerate(w.axes):
        near.append(padding.has_copies(axis, w.pad_mode, index[f"x{i}"]))
        position = index[f"o{i}"] * axis.stride + index[f"k{i}"] * axis.dilation - axis.before
        outside += [position < 0, position >= long(axis.size)]
    return [tirx.any(*near), tirx.any(*outside)]


def _integer_mean(dtype: str, value: Term, gather: Callable[[str, Term], Array], overlap: Term) -> Term:
    """An exact mean. A sum of 64-bit integers could overflow, so their halves are summed apart."""
    wide = DTYPES[dtype].size == 8
    sums = gather("sums", lambda index: value(index).astype("int64") & long(2**32 - 1 if wide else -1))
    high = gather("high", lambda index: (value(index) >> 32).astype("int64")) if wide else None

    def finish(index: Index) -> Expr:
        count = tirx.max(overlap(index), long(1))
        whole, rest = long(0), sums[index]
        if high is not None:
            whole, rest = (high[index] // count) << 32, ((high[index] % count) << 32) + rest
        return narrow(rounded_quotient(whole, rest, count), dtype)

    return finish


def doubled(xp: Any, half: Any) -> Any:
    """`2 * half` in the array library `xp`. Where only the doubling would overflow, it is the largest number."""
    largest = xp.finfo(half.dtype).max
    return xp.where(xp.isfinite(half), (2 * half).clip(-largest, largest), half)


def _with_learned_weights(w: Combine, xp: Any, run: Callable[..., Any], patches: Any, weights: Any) -> list[Any]:
    mean = w.reduce == "mean"
    plain = w.replace(dtype=wide_type(w.dtype), weights=None, reduce="sum", pad_mode="zeros" if mean else w.pad_mode)
    single = plain.replace(dtype=real_type(w.dtype), batch=1, channels=1)
    taps, at_each_tap = single.inputs[0], functools.partial(run, single.become("extract"))

    def among_readers(shares: Any) -> Any:
        return at_each_tap(run(single, shares))

    shares = weights.reshape([n if name[0] == "k" else 1 for name, n in taps.axes.items()])
    read = at_each_tap(xp.broadcast_to(xp.ones_like(weights.sum()), single.output.shape))
    if mean:
        overlap = among_readers(xp.broadcast_to(shares, taps.shape))
        weighs = overlap != 0
        shares = xp.where(weighs, shares, read) / xp.where(weighs, overlap, among_readers(read).clip(min=1))
    # A NaN in the padding must not reach the weights' gradient, nor one of weight 0 the result.
    left_out = (read == 0) | ((shares == 0) & ~xp.isfinite(patches))
    terms = xp.where(left_out, xp.zeros_like(patches), patches)
    if mean and DTYPES[w.dtype].kind == "float":  # rounded shares may sum to a little over 1
        total = doubled(xp, run(plain, terms * (shares / 2)))
    else:
        total = run(plain, terms * shares)
    return [total.round() if DTYPES[w.output.dtype].integral else total]
