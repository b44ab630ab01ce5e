"""`combine`: put patches back into an image. Each element gathers its own terms, so it has one writer."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

from ..core.dtypes import DTYPES, can_overflow, product_type, real_type, sum_type, wide_type
from ..core.geometry import Dim
from ..core.op import Buffer, Gradient
from .algorithms import Algorithm
from .onnx import patches as onnx_patches
from .parts import padding
from .parts.lazy_tvm import tirx
from .parts.numerics import narrow, rounded_quotient, saturated, weighted, widen
from .parts.roles import Role
from .parts.stages import Array, Expr, Index, Term, held, long, placeholder, stage, with_parts
from .parts.weights import divide, of_a_mean, table, tap_weights
from .parts.windowed import Patches
from .parts.windows import gathered, has_few_windows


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
        found = [Algorithm.DIRECT]
        if self.folds_padding:
            found.append(Algorithm.SPLIT_BORDER)
            if self._padded_is_modest:
                found.append(Algorithm.PAD_THEN_FOLD)
        else:
            if self.order in ("ncok", "nock", "nokc") and DTYPES[self.dtype].kind == "float":
                found.append(Algorithm.TAP_PLANES)
            if self.goes_by_window:
                found.append(Algorithm.BY_WINDOW)
        return {algorithm: functools.partial(_stages, self, algorithm) for algorithm in found}

    @property
    def folds_padding(self) -> bool:
        """Whether a pixel also receives the terms of its copies in the padding. A mean leaves those out."""
        return self.pad_mode != "zeros" and self.reduce == "sum"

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
        usual_first = "ncko", "nock", "ncok", "nokc", *self.options["order"]  # Axes of length 1 let several fit.
        return [self.replace(order=order) for order in usual_first]

    @property
    def needs_exact_sizes(self) -> bool:
        return self.has_few_windows

    @property
    def flops(self) -> Dim:
        return self.volume("ncko") * (2 if self.weights else 1)

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return [onnx_patches.combine(self, *inputs)]

    def define(self, *words: Expr) -> list[Array]:
        return _stages(self)


def _stages(op: Combine, algorithm: Algorithm = Algorithm.DIRECT) -> list[Array]:
    """The stages are the reduction `sums`, for a mean those of `of_a_mean`, and then `out`."""
    patches = placeholder(op.inputs[0])
    axes = with_parts(op.image, op.dtype)
    is_exact = DTYPES[op.dtype].integral and op.weights is None
    total_type = sum_type(op.dtype) if is_exact else real_type(op.dtype)
    weights = tap_weights(op, "int64" if is_exact else None)
    weight, overlap = of_a_mean(op, weights, axes) if op.reduce == "mean" else (weights, None)
    gather = functools.partial(_gather, op, algorithm)

    def widened(index: Index) -> Expr:
        return widen(patches[index], op.dtype, total_type)

    value: Term = widened
    if algorithm == Algorithm.TAP_PLANES:
        value = stage("tap_planes", op.layout("ncko"), widened).__getitem__
    if is_exact and overlap:
        return [patches, stage("out", axes, _integer_mean(op.dtype, value, gather, overlap))]
    headroom = tirx.const(op.headroom, total_type) if op.headroom < 1 else None

    def term(index: Index) -> Expr:
        if not op.weights:
            return value(index) if headroom is None else value(index) * headroom
        factor = weight(index) if headroom is None else weight(index) * headroom
        return weighted(value(index), factor) if op.weights == "array" else value(index) * factor

    def finish(index: Index) -> Expr:
        total = sums[index]
        if overlap is None:
            return narrow(total, op.output.dtype)
        if headroom is None:
            return narrow(divide(total, overlap(index)), op.output.dtype)
        return narrow(saturated(divide(total, overlap(index) * headroom), total), op.output.dtype)

    sums = gather("sums", Role.SUMS, term)
    return [patches, *weights.inputs, stage("out", axes, finish)]


def _gather(op: Combine, algorithm: Algorithm, name: str, role: Role, term: Term) -> Array:
    """Sum, at each pixel, the terms of all the taps that read it.

    With padding that repeats the image, a border pixel also receives the terms of its copies. The direct sum looks for
    them at every pixel. The CPU would rather sum into a padded buffer, `whole`, and fold its border in. The GPU has no
    such buffer, so its border threads run a second sum, `border_terms`.
    """
    axes = with_parts(op.image, op.dtype)
    if algorithm == Algorithm.SPLIT_BORDER:
        own = gathered(name, op, axes, term, role=role)
        border = gathered("border_terms", op, axes, term, op.pad_mode, needs=functools.partial(_in_the_padding, op))
        return stage("whole", axes, lambda index: own[index] + border[index])
    if algorithm == Algorithm.PAD_THEN_FOLD:
        padded = op.replace(axes=tuple(axis._replace(size=axis.span, before=0) for axis in op.axes))
        axes = with_parts(padded.image, op.dtype)
        sums = held("whole", gathered(name, padded, axes, term, by_window=op.goes_by_window, role=role))
        for i, axis in enumerate(op.axes):
            sums = padding.unpadded(sums, i, axis, op.pad_mode)
        return sums
    mode = op.pad_mode if op.folds_padding else "zeros"
    return gathered(name, op, axes, term, mode, by_window=algorithm == Algorithm.BY_WINDOW, role=role)


def _in_the_padding(op: Combine, index: Index) -> list[Expr]:
    """The conditions for a tap to lie there. The first needs no tap, and so spares most elements the search."""
    near, outside = [], []
    for i, axis in enumerate(op.axes):
        near.append(padding.has_copies(axis, op.pad_mode, index[f"x{i}"]))
        position = index[f"o{i}"] * axis.stride + index[f"k{i}"] * axis.dilation - axis.before
        outside += [position < 0, position >= long(axis.size)]
    return [tirx.any(*near), tirx.any(*outside)]


def _integer_mean(dtype: str, value: Term, gather: Callable[[str, Role, Term], Array], overlap: Term) -> Term:
    """An exact mean. A sum of 64-bit integers could overflow, so their halves are summed apart."""
    wide = DTYPES[dtype].size == 8
    low_bits = long(2**32 - 1 if wide else -1)
    sums = gather("sums", Role.SUMS, lambda index: value(index).astype("int64") & low_bits)
    high = gather("high", Role.HIGH_SUMS, lambda index: (value(index) >> 32).astype("int64")) if wide else None

    def finish(index: Index) -> Expr:
        count = tirx.max(overlap(index), long(1))
        whole = long(0)
        rest = sums[index]
        if high is not None:
            whole = (high[index] // count) << 32
            rest = ((high[index] % count) << 32) + rest
        return narrow(rounded_quotient(whole, rest, count), dtype)

    return finish


def doubled(xp: Any, half: Any) -> Any:
    """`2 * half` in the array library `xp`. Where only the doubling would overflow, it is the largest number."""
    largest = xp.finfo(half.dtype).max
    return xp.where(xp.isfinite(half), (2 * half).clip(-largest, largest), half)


def _with_learned_weights(op: Combine, xp: Any, run: Callable[..., Any], patches: Any, weights: Any) -> list[Any]:
    """`combine` as products and unweighted kernels, which the array library `xp` can differentiate by the weights."""
    mean = op.reduce == "mean"
    plain = op.replace(dtype=wide_type(op.dtype), weights=None, reduce="sum", pad_mode="zeros" if mean else op.pad_mode)
    single = plain.replace(dtype=real_type(op.dtype), batch=1, channels=1)
    taps = single.inputs[0]
    at_each_tap = functools.partial(run, single.become("extract"))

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
    if mean and DTYPES[op.dtype].kind == "float":  # Rounded shares may sum to a little over 1.
        total = doubled(xp, run(plain, terms * (shares / 2)))
    else:
        total = run(plain, terms * shares)
    return [total.round() if DTYPES[op.output.dtype].integral else total]
