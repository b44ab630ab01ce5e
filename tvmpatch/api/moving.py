"""The operators whose windows are placed by data."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from ..core.dtypes import real_type
from ..core.geometry import Axis, Dim
from ..core.plan import PLANNERS, Plan, Spec, WorkloadForm
from ..ops.moving import Lookup, Sample
from . import checks
from .checks import Ints
from .function import public

PAD_MODES = Lookup.options["pad_mode"]
LAYOUT = "(N, G, K, rank, *out), in pixels and in the axes' order (unlike a grid of grid_sample)"


class _LookupForm(WorkloadForm):
    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        batch, _, size = checks.image("shape", image)
        return {"a": image, "b": image, "centres": Spec((batch, len(size), *size), "float32")}, options


@public("a", "b", "centres", positions=("centres",), form=_LookupForm())
def lookup(
    a: Spec,
    b: Spec,
    centres: Spec,
    shifts: Sequence[range],
    *,
    groups: int = 1,
    normalize: bool = False,
    pad_mode: str = "zeros",
) -> Plan:
    """A cost volume around a given match: `(N, groups, *shift_counts, *size)`.

    Each result sums `a[p] * b[centres[p] + shift]` over a group's channels, and reads between the pixels of `b`.
    `centres` is `(N, rank, *size)`, in pixels and in the axes' order.
    """
    checks.floats(a=a, b=b)
    batch, channels, size = checks.image("a", a)
    _, _, other = checks.image("b", b)
    checks.shaped("b", b, (batch, channels, *other[: len(size)], *size[len(other) :]), "for this a")
    checks.shaped("centres", centres, (batch, len(size), *size), "for this a")
    groups = checks.integer("groups", groups)
    axes = checks.shifted([Axis(1, 1)] * len(size), shifts)
    op = Lookup(
        a.dtype,
        batch,
        math.prod(size),
        checks.not_empty("b", other),
        groups,
        checks.per_group(channels, groups),
        "costs",
        _precision("centres", centres),
        checks.word("pad_mode", pad_mode, PAD_MODES),
        shifts=tuple((axis.first, axis.step, axis.shifts) for axis in axes),
        normalize=checks.flag("normalize", normalize),
    )
    return Plan.of(op, ("a", "b", "centres"), (batch, groups, *op.counts.values(), *size))


class _SampleForm(WorkloadForm):
    """The positions are one for each pixel, unless `points` gives their shape."""

    extra = MappingProxyType({"points": None, "groups": 1, "taps": 1, "weighted": False})

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        options = dict(options)
        points, groups, taps, weighted = (options.pop(key, default) for key, default in self.extra.items())
        batch, _, size = checks.image("shape", image, options.get("channels_last", False))
        leading = batch, checks.integer("groups", groups), checks.integer("taps", taps)
        points = size if points is None else checks.shape("points", points) or (1,)
        inputs = {"image": image, "positions": Spec((*leading, len(size), *points), "float32")}
        weights = {"weights": Spec((*leading, *points), real_type(image.dtype))}
        return inputs | (weights if checks.flag("weighted", weighted) else {}), options

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        return super().fields(options, op) | {"groups": op.groups, "taps": op.taps, "weighted": op.weighted}


@public("image", "positions", tables=("weights",), positions=("positions",), form=_SampleForm())
def sample(
    image: Spec,
    positions: Spec,
    weights: Any = None,
    *,
    reduce: str | None = None,
    pad_mode: str = "zeros",
    channels_last: bool = False,
) -> Plan:
    """Read `(N, C, *size)` between its pixels, at `positions` `(N, G, K, rank, *out)`: K taps for each of G groups of
    channels, times `weights` `(N, G, K, *out)`.

    The result is `(N, C, K, *out)`, or `(N, C, *out)` with `reduce="sum"`. With `channels_last`, C goes last in both.
    """
    checks.floats(image=image)
    batch, channels, size = checks.image("image", image, checks.flag("channels_last", channels_last))
    reduced = reduce is not None and bool(checks.word("reduce", reduce, ("sum",)))
    op, shape = _sampling(
        image.dtype,
        batch,
        channels,
        checks.not_empty("image", size),
        positions,
        weights,
        reduced,
        pad_mode,
        channels_last,
    )
    return Plan.of(op, _operands(op, "image"), shape)


class _SplatForm(_SampleForm):
    implied = ("size",)
    extra = MappingProxyType({**_SampleForm.extra, "reduce": None})

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        inputs, options = _SampleForm().arguments(names, image, options)
        forward: Any = PLANNERS["sample"].function(**inputs, **options)
        del inputs["image"]
        options.pop("reduce", None)
        return {"values": image._replace(shape=forward.shape)} | inputs, options | {"size": forward.op.size}

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        return super().fields(options, op) | ({"reduce": "sum"} if op.reduced else {})


@public("values", "positions", tables=("weights",), positions=("positions",), form=_SplatForm())
def splat(
    values: Spec,
    positions: Spec,
    size: Ints,
    weights: Any = None,
    *,
    pad_mode: str = "zeros",
    channels_last: bool = False,
) -> Plan:
    """The adjoint of `sample`: add `values` to the pixels around their positions, in an image of `size`.

    `values` has either shape that `sample` returns.
    """
    checks.floats(values=values)
    _check_axes(positions)
    rank = positions.shape[3]
    last = checks.flag("channels_last", channels_last)
    if rank < 1 or rank > 3:
        raise ValueError(
            f"positions must hold 1 to 3 coordinates along axis 3, as {LAYOUT}, got the shape {positions.shape}"
        )
    checks.axes("values", values, len(positions.shape) - 2, len(positions.shape) - 1)
    reduced = len(values.shape) == len(positions.shape) - 2
    size = tuple(checks.sizes("size", size, int(rank)))
    batch = values.shape[0]
    channels = values.shape[-1 if last else 1]
    op, shape = _sampling(values.dtype, batch, channels, size, positions, weights, reduced, pad_mode, last)
    checks.shaped("values", values, shape, "for these positions")
    image = (batch, *size, channels) if last else (batch, channels, *size)
    return Plan.of(op.replace(result="image"), _operands(op, "values"), image)


def _operands(op: Sample, first: str) -> tuple[str, ...]:
    return (first, "weights", "positions") if op.weighted else (first, "positions")


def _sampling(
    dtype: str,
    batch: Dim,
    channels: Dim,
    size: tuple[Dim, ...],
    positions: Spec,
    weights: Any,
    reduced: bool,
    pad_mode: str,
    last: bool,
) -> tuple[Sample, tuple[Dim, ...]]:
    """The operator that samples this image, and the shape of its values."""
    _check_axes(positions)
    _, groups, taps, _, *out = positions.shape
    checks.shaped("positions", positions, (batch, groups, taps, len(size), *out), f"for this image, as {LAYOUT}")
    groups = checks.fixed("the groups", groups)
    taps = checks.fixed("the taps", taps)
    if weights is not None and not isinstance(weights, Spec):
        raise TypeError(f"weights must be an array, got {weights!r}")
    if weights is not None:
        checks.floats(weights=weights)
        checks.shaped("weights", weights, (batch, groups, taps, *out), "for these positions")
    op = Sample(
        dtype,
        batch,
        math.prod(out),
        size,
        groups,
        checks.per_group(channels, groups),
        "values",
        _precision("positions", positions),
        checks.word("pad_mode", pad_mode, PAD_MODES),
        taps=taps,
        weighted=weights is not None,
        reduced=reduced,
        channels_last=bool(last),
        values_last=bool(last),
    )
    queries = tuple(out) if reduced else (taps, *out)
    return op, (batch, *queries, channels) if last else (batch, channels, *queries)


def _check_axes(positions: Spec) -> None:
    """A grid of `grid_sample`, `(N, H, W, 2)`, could pass for one query's taps, and would be misread in silence."""
    is_like_a_grid = len(positions.shape) == 4 and positions.shape[3] == 2
    if len(positions.shape) < 4 or is_like_a_grid:
        raise ValueError(f"positions must be {LAYOUT}, with at least one axis in out; got the shape {positions.shape}")


def _precision(name: str, positions: Spec) -> str:
    if positions.dtype not in Lookup.options["precision"]:
        raise TypeError(f"{name} must be float32 or float64, got {positions.dtype}")
    return positions.dtype
