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
from ..ops.moving.walks import fits_a_word
from . import checks
from .checks import Ints
from .function import public


class _FusedForm(WorkloadForm):
    extra = MappingProxyType({"biased": False, "key_heads": None, "value_channels": None, "additional": 0})

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        checks.axes("shape", image, 4, 5, 6)
        batch, *size, heads, channels = image.shape
        options = self.extra | options
        biased, key_heads, width, additional = map(options.pop, self.extra)
        key = (heads if key_heads is None else checks.integer("key_heads", key_heads), channels)
        value = (key[0], channels if width is None else checks.integer("value_channels", width))
        shapes = {"query": image.shape, "key": (batch, *size, *key), "value": (batch, *size, *value)}
        inputs = {name: Spec(shape, image.dtype) for name, shape in shapes.items()}
        if checks.flag("biased", biased):
            inputs["rpb"] = Spec(_bias_shape(heads, options["kernel_size"], len(size)), real_type(image.dtype))
        if checks.integer("additional", additional, 0):
            inputs["additional_keys"] = Spec((batch, additional, *key), image.dtype)
            inputs["additional_values"] = Spec((batch, additional, *value), image.dtype)
        return inputs, options

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        key_heads = op.groups if op.sharing > 1 else None
        found = zip(self.extra, (op.biased, key_heads, op.value_channels, op.additional))
        return super().fields(options, op) | {name: value for name, value in found if value}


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
        *,
        rpb: Any = None,
        additional_keys: Any = None,
        additional_values: Any = None,
        return_lse: bool = False,
    ) -> Plan:
        """Each query of `(N, *size, heads, D)` attends to a window of keys, which slides inwards at the border.

        The scores are multiplied by `scale`, by default `D**-0.5`, gain the bias `rpb`, and go through a softmax. The
        keys and values may have fewer heads, and the values another width. Every query also sees `additional_keys`
        `(N, M, key_heads, D)`. With `return_lse`, a second result holds the logarithm of each softmax's sum.
        """
        checks.floats(query=query, key=key, value=value)
        for name, x in (("query", query), ("key", key), ("value", value)):
            _check_rank(name, x, rank, "(N, *size, heads, D)")
        batch, *size, heads, channels = query.shape
        heads, channels = _fixed(heads, channels)
        key_heads, width = _fixed(key.shape[-2], value.shape[-1])
        if heads % key_heads:
            raise ValueError(f"the {key_heads} heads of the key must divide the {heads} of the query")
        checks.shaped("key", key, (batch, *size, key_heads, channels), "for this query")
        checks.shaped("value", value, (batch, *size, key_heads, width), "for this key")
        op = Attention(
            query.dtype,
            batch,
            math.prod(size),
            tuple(size),
            key_heads,
            channels,
            "mixed",
            _neighbours(size, kernel_size, stride, dilation, is_causal),
            checks.number("scale", channels**-0.5 if scale is None else scale, real_type(query.dtype)),
            sharing=heads // key_heads,
            value_channels=0 if width == channels else width,
            additional=_additional(additional_keys, additional_values, key, value),
            biased=_has_bias(rpb, heads, kernel_size, rank),
            with_lse=checks.flag("return_lse", return_lse),
        )
        if not fits_a_word(op.along):
            raise ValueError(f"a window of {kernel_size!r} is too large")
        renamed = {"bias": "rpb", "additional_key": "additional_keys", "additional_value": "additional_values"}
        operands = tuple(renamed.get(each.name, each.name) for each in op.inputs)
        return Plan.of(op, operands, (*query.shape[:-1], width), query.shape[:-1])

    tables = "rpb", "additional_keys", "additional_values"
    return public("query", "key", "value", tables=tables, form=_FusedForm())(_named(planner, f"na{rank}d"))


def _additional(keys: Any, values: Any, key: Spec, value: Spec) -> int:
    """How many additional keys there are."""
    if keys is None and values is None:
        return 0
    if not (isinstance(keys, Spec) and isinstance(values, Spec)):
        raise TypeError("additional_keys and additional_values must both be arrays, or both None")
    checks.floats(additional_keys=keys, additional_values=values)
    checks.axes("additional_keys", keys, 4)
    count = keys.shape[1] if keys.shape[1] == 0 else checks.fixed("the additional keys", keys.shape[1])
    checks.shaped("additional_keys", keys, (key.shape[0], count, *key.shape[-2:]), "for this key")
    checks.shaped("additional_values", values, (key.shape[0], count, *value.shape[-2:]), "for this value")
    return count


def _bias_shape(heads: int, kernel_size: Ints, rank: int) -> tuple[int, ...]:
    return heads, *(2 * taps - 1 for taps in checks.integers("kernel_size", kernel_size, rank))


def _has_bias(rpb: Any, heads: int, kernel_size: Ints, rank: int) -> bool:
    if rpb is None:
        return False
    if not isinstance(rpb, Spec):
        raise TypeError(f"rpb must be an array, got {rpb!r}")
    checks.floats(rpb=rpb)
    checks.shaped("rpb", rpb, _bias_shape(heads, kernel_size, rank), "for these heads and windows")
    return True


class _ScoresForm(WorkloadForm):
    extra = MappingProxyType({"biased": False})

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        options = dict(options)
        inputs = dict.fromkeys(names, image)
        if checks.flag("biased", options.pop("biased", False)):
            checks.axes("shape", image, 4, 5, 6)
            shape = _bias_shape(image.shape[1], options["kernel_size"], len(image.shape) - 3)
            inputs["rpb"] = Spec(shape, real_type(image.dtype))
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
        op = _products("query", query, rank, "scores", kernel_size, dilation)
        op = op.replace(biased=_has_bias(rpb, op.groups, kernel_size, rank))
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
