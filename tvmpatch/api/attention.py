"""NATTEN's neighbourhood attention."""

import math
from collections.abc import Callable, Sequence

from ..core.dtypes import real_type
from ..core.formula import refuse
from ..core.plan import Plan, Spec
from ..frontends.libraries import Array
from ..ops.moving import Attention
from . import checks
from .checks import Ints
from .function import public


def _of_rank(rank: int) -> Callable[..., Array]:
    """`na1d`, `na2d` or `na3d`."""

    def planner(
        query: Spec,
        key: Spec,
        value: Spec,
        kernel_size: Ints,
        stride: Ints | None = 1,
        dilation: Ints | None = 1,
        is_causal: bool | Sequence[bool] | None = False,
        scale: float | None = None,
    ) -> Plan:
        """Each query of `(N, *size, heads, D)` attends to a window of keys, which slides inwards at the border.

        The scores are multiplied by `scale`, by default `D**-0.5`, and go through a softmax.
        """
        checks.floats(query=query, key=key, value=value)
        if len(query.shape) != rank + 3:
            raise ValueError(
                f"query must be (N, *size, heads, D) with {rank} spatial axes, got the shape {query.shape}"
            )
        checks.shaped("key", key, query.shape, "of the query")
        checks.shaped("value", value, query.shape, "of the query")
        batch, *size, heads, channels = query.shape
        heads = checks.fixed("the heads", heads)
        channels = checks.fixed("the channels of a head", channels)
        stride, dilation = (1 if each is None else each for each in (stride, dilation))  # NATTEN takes None for these.
        is_causal = False if is_causal is None else is_causal
        named = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
        causal = [checks.flag("is_causal", each) for each in checks.per_axis("is_causal", is_causal, rank)]
        neighbours = tuple(zip(*(checks.integers(name, each, rank) for name, each in named.items()), causal))
        for extent, (kernel, step, gap, _) in zip(size, neighbours):
            if step > kernel:
                raise ValueError(f"stride must be at most kernel_size, got {stride!r} and {kernel_size!r}")
            refuse(
                extent < kernel * gap,
                "kernel_size times dilation must be at most the size",
                lambda: f", got {kernel_size!r} and {dilation!r} for {size}",
            )
        factor = checks.number("scale", channels**-0.5 if scale is None else scale, real_type(query.dtype))
        op = Attention(query.dtype, batch, math.prod(size), tuple(size), heads, channels, "mixed", neighbours, factor)
        return Plan.of(op, ("value", "query", "key"), query.shape)

    planner.__name__ = planner.__qualname__ = f"na{rank}d"
    return public("query", "key", "value")(planner)


na1d, na2d, na3d = map(_of_rank, (1, 2, 3))
