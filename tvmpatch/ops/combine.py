"""`combine`: put patches back into an image. Each element gathers its own terms, so it has one writer."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, Self

from ..core.dtypes import DTYPES, product_type, real_type, sum_type, wide_type
from ..core.op import Buffer, Gradient
from .parts.late import tirx
from .parts.numerics import narrow, rounded_quotient, widen
from .parts.stages import Array, Expr, Index, Term, long, placeholder, stage, with_parts
from .parts.weights import divide, mean_weights, table, tap_weights
from .parts.windowed import Patches
from .parts.windows import gathered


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
    def layouts(self) -> Iterable[Self]:
        usual_first = "ncko", "nock", "ncok", "nokc", *self.options["order"]  # axes of length 1 let several fit
        return [self.replace(order=order) for order in usual_first]

    def generalised(self, others: Collection[Self]) -> Self:
        return self.exact if self.has_few_windows else super().generalised(others)

    def define(self, *words: Expr) -> list[Array]:
        return _stages(self)


def _stages(w: Combine) -> list[Array]:
    """Stages: the reduction `sums`; for a mean also `overlap`, and perhaps `raw` or `high`; then `out`."""
    patches = placeholder(w.inputs[0])
    extra, weight = tap_weights(w)
    axes, mean = with_parts(w.image, w.dtype), w.reduce == "mean"
    exact = DTYPES[w.dtype].integral and w.weights is None
    total_type = sum_type(w.dtype) if exact else real_type(w.dtype)

    def gather(name: str, term: Term) -> Array:
        return gathered(name, w, axes, term, "zeros" if mean else w.pad_mode)

    def value(index: Index) -> Expr:
        return widen(patches[index], w.dtype, total_type)

    if exact and mean:
        return [patches, stage("out", axes, _integer_mean(w.dtype, value, gather))]
    weight = mean_weights(w, weight, gather) if mean else weight
    sums = gather("sums", lambda index: value(index) * weight(index) if w.weights else value(index))
    overlap = gather("overlap", weight) if mean else None

    def finish(index: Index) -> Expr:
        return narrow(sums[index] if overlap is None else divide(sums[index], overlap[index]), w.output.dtype)

    return [patches, *extra, stage("out", axes, finish)]


def _integer_mean(dtype: str, value: Term, gather: Callable[[str, Term], Array]) -> Term:
    """An exact mean. A sum of 64-bit integers could overflow, so their halves are summed apart."""
    wide = DTYPES[dtype].size == 8
    sums = gather("sums", lambda index: value(index).astype("int64") & long(2**32 - 1 if wide else -1))
    high = gather("high", lambda index: (value(index) >> 32).astype("int64")) if wide else None
    overlap = gather("overlap", lambda _: long(1))

    def finish(index: Index) -> Expr:
        count = tirx.max(overlap[index], long(1))
        whole, rest = long(0), sums[index]
        if high is not None:
            whole, rest = (high[index] // count) << 32, ((high[index] % count) << 32) + rest
        return narrow(rounded_quotient(whole, rest, count), dtype)

    return finish


def _with_learned_weights(w: Combine, run: Callable[..., Any], patches: Any, weights: Any) -> list[Any]:
    mean = w.reduce == "mean"
    plain = w.replace(dtype=wide_type(w.dtype), weights=None, reduce="sum", pad_mode="zeros" if mean else w.pad_mode)
    single = plain.replace(dtype=real_type(w.dtype), batch=1, channels=1)
    taps, at_each_tap = single.inputs[0], functools.partial(run, single.become("extract"))

    def among_readers(shares: Any) -> Any:
        return at_each_tap(run(single, shares))

    shares = weights.reshape([n if name[0] == "k" else 1 for name, n in taps.axes.items()])
    read = at_each_tap(shares.new_ones(single.output.shape))
    if mean:
        overlap = among_readers(shares.expand(taps.shape))
        weighted = overlap != 0
        shares = shares.where(weighted, read) / overlap.where(weighted, among_readers(read).clamp(min=1))
    total = run(plain, patches.masked_fill(read == 0, 0) * shares)  # or a NaN in the padding would reach the weights
    return [total.round() if DTYPES[w.output.dtype].integral else total]
