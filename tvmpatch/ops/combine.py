"""`combine`: put patches back into an image. Each element gathers its own terms, so it has one writer."""

from collections.abc import Callable

from tvm import tirx

from ..core.dtypes import DTYPES, real_type, sum_type
from ..core.workload import Workload
from .numerics import narrow, rounded_quotient, widen
from .stages import Array, Expr, Index, Term, long, placeholder, stage, with_parts, with_slack
from .weights import divide, mean_weights, tap_weights
from .windows import gathered


def combine(w: Workload) -> list[Array]:
    """Stages: the reduction `sums`; for a mean also `overlap`, and perhaps `raw` or `high`; then `out`."""
    patches = placeholder(w.inputs[0])
    extra, weight = tap_weights(w)
    axes, mean = with_parts(w.image, w.dtype), w.reduce == "mean"
    exact = DTYPES[w.dtype].integral and w.weights is None
    total_type = sum_type(w.dtype) if exact else real_type(w.dtype)

    def gather(name: str, term: Term) -> Array:
        return gathered(name, w, with_slack(axes, "x"), term, "zeros" if mean else w.pad_mode)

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
