"""NATTEN's neighbourhood attention: fused, and as its two steps."""

import math
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

from ..core.dtypes import real_type
from ..core.formula import refuse
from ..core.geometry import Dim
from ..core.plan import Plan, Spec, WorkloadForm
from ..frontends.libraries import Array
from ..ops.moving import Attention, NeighbourProducts
from . import checks
from .checks import Ints
from .function import public


def _fused(rank: int) -> Callable[..., Array]:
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
        _check_rank("query", query, rank, "(N, *size, heads, D)")
        checks.shaped("key", key, query.shape, "of the query")
        checks.shaped("value", value, query.shape, "of the query")
        batch, *size, heads, channels = query.shape
        heads, channels = _fixed(heads, channels)
        neighbours = _neighbours(size, kernel_size, stride, dilation, is_causal)
        factor = checks.number("scale", channels**-0.5 if scale is None else scale, real_type(query.dtype))
        op = Attention(query.dtype, batch, math.prod(size), tuple(size), heads, channels, "mixed", neighbours, factor)
        return Plan.of(op, ("value", "query", "key"), query.shape)

    return public("query", "key", "value")(_named(planner, f"na{rank}d"))


class _ScoresForm(WorkloadForm):
    extra = MappingProxyType({"biased": False})

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        options = dict(options)
        inputs = dict.fromkeys(names, image)
        if checks.flag("biased", options.pop("biased", False)):
            checks.axes("shape", image, 4, 5, 6)
            steps = [
                2 * taps - 1 for taps in checks.integers("kernel_size", options["kernel_size"], len(image.shape) - 3)
            ]
            inputs["rpb"] = Spec((image.shape[1], *steps), real_type(image.dtype))
        return inputs, options

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        return super().fields(options, op) | {"biased": op.biased}


def _scores(rank: int) -> Callable[..., Array]:
    """`na1d_qk`, `na2d_qk` or `na3d_qk`."""

    def planner(query: Spec, key: Spec, kernel_size: Ints, dilation: Ints | None = 1, *, rpb: Any = None) -> Plan:
        """The products of each query of `(N, heads, *size, D)` with its window of keys, as `(N, heads, *size, taps)`.

        Nothing is scaled. `rpb`, `(heads, *(2*kernel_size - 1))`, adds a bias by the steps from the query to the key.
        """
        checks.floats(query=query, key=key)
        checks.shaped("key", key, query.shape, "of the query")
        op = _products("query", query, rank, "scores", kernel_size, dilation).replace(biased=rpb is not None)
        if rpb is not None and not isinstance(rpb, Spec):
            raise TypeError(f"rpb must be an array, got {rpb!r}")
        if rpb is not None:
            checks.floats(rpb=rpb)
            checks.shaped("rpb", rpb, op.bias.shape, "for these heads and windows")
        return Plan.of(op, ("query", "key", "rpb")[: len(op.inputs)], (*query.shape[:-1], op.terms))

    return public("query", "key", tables=("rpb",), form=_ScoresForm())(_named(planner, f"na{rank}d_qk"))


class _MixingForm(WorkloadForm):
    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        checks.axes("shape", image, 4, 5, 6)
        taps = math.prod(checks.integers("kernel_size", options["kernel_size"], len(image.shape) - 3))
        return {"attn": image._replace(shape=(*image.shape[:-1], taps)), "value": image}, options


def _mixing(rank: int) -> Callable[..., Array]:
    """`na1d_av`, `na2d_av` or `na3d_av`."""

    def planner(attn: Spec, value: Spec, kernel_size: Ints, dilation: Ints | None = 1) -> Plan:
        """Sum each query's window of `value` `(N, heads, *size, D)`, weighted by `attn` `(N, heads, *size, taps)`."""
        checks.floats(attn=attn, value=value)
        op = _products("value", value, rank, "a", kernel_size, dilation)
        checks.shaped("attn", attn, (*value.shape[:-1], op.terms), "for these values and windows")
        return Plan.of(op, ("attn", "value"), value.shape)

    return public("attn", "value", form=_MixingForm())(_named(planner, f"na{rank}d_av"))


def _products(
    name: str, x: Spec, rank: int, result: str, kernel_size: Ints, dilation: Ints | None
) -> NeighbourProducts:
    _check_rank(name, x, rank, "(N, heads, *size, D)")
    batch, heads, *size, channels = x.shape
    neighbours = _neighbours(size, kernel_size, 1, dilation, False)
    return NeighbourProducts(x.dtype, batch, math.prod(size), tuple(size), *_fixed(heads, channels), result, neighbours)


def _named(planner: Callable[..., Plan], name: str) -> Callable[..., Plan]:
    planner.__name__ = planner.__qualname__ = name
    return planner


def _check_rank(name: str, x: Spec, rank: int, layout: str) -> None:
    if len(x.shape) != rank + 3:
        raise ValueError(f"{name} must be {layout} with {rank} spatial axes, got the shape {x.shape}")


def _fixed(heads: Dim, channels: Dim) -> tuple[int, int]:
    return checks.fixed("the heads", heads), checks.fixed("the channels of a head", channels)


def _neighbours(size: Sequence[Dim], kernel_size: Ints, stride: Any, dilation: Any, is_causal: Any) -> tuple[Any, ...]:
    """Each axis's kernel size, stride, dilation, and whether it is causal. NATTEN takes None for a default."""
    rank = len(size)
    kernels = checks.integers("kernel_size", kernel_size, rank)
    strides = checks.integers("stride", 1 if stride is None else stride, rank)
    dilations = checks.integers("dilation", 1 if dilation is None else dilation, rank)
    flags = checks.per_axis("is_causal", False if is_causal is None else is_causal, rank)
    for extent, kernel, step, gap in zip(size, kernels, strides, dilations):
        if step > kernel:
            raise ValueError(f"stride must be at most kernel_size, got {stride!r} and {kernel_size!r}")
        refuse(
            extent < kernel * gap,
            "kernel_size times dilation must be at most the size",
            lambda: f", got {kernel_size!r} and {dilation!r} for {size}",
        )
    return tuple(zip(kernels, strides, dilations, (checks.flag("is_causal", each) for each in flags)))


na1d, na2d, na3d = map(_fused, (1, 2, 3))
na1d_qk, na2d_qk, na3d_qk = map(_scores, (1, 2, 3))
na1d_av, na2d_av, na3d_av = map(_mixing, (1, 2, 3))
