"""The four operators that everything else is made of."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from ..core.dtypes import DTYPES, product_type, real_type
from ..core.geometry import Axis
from ..core.plan import NEEDED, PLANNERS, Plan, Spec, WorkloadForm
from ..ops import Aggregate, Combine, CostVolume, Extract
from . import checks
from .checks import Ints, Padding
from .function import AdjointOf, public


@public("x")
def extract(
    x: Spec,
    kernel_size: Ints,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    *,
    pad_mode: str = "zeros",
    pad_value: complex = 0,
    channels_last: bool = False,
    order: str = "ncko",
) -> Plan:
    """Copy every window out of `(N, C, *size)`, or `(N, *size, C)` with `channels_last`.

    `order` arranges the result's axes: n batch, c channel, k a window's taps, o the windows' positions.
    """
    channels_last = checks.flag("channels_last", channels_last)
    batch, channels, size = checks.image("x", x, channels_last)
    axes = checks.windows(size, kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    constant = checks.pad_value(pad_mode, pad_value, x.dtype)
    pad_mode = checks.mode_for(padding, len(size), pad_mode)
    op = Extract(
        x.dtype, batch, channels, axes, checks.order(order), pad_mode, pad_value=constant, channels_last=channels_last
    )
    return Plan.of(op, ("x",))


class _CombineForm(AdjointOf):
    extra = MappingProxyType({"kernel_size": NEEDED})

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        weights = options.get("weights")
        if checks.is_sequence(weights):
            raise ValueError(
                'weights must be "hann", "gaussian", or "array" for a table that is passed as a second input'
            )
        inputs, options = super().arguments(names, image, {k: v for k, v in options.items() if k != "weights"})
        taps = checks.integers("kernel_size", options.pop("kernel_size"), len(image.shape) - 2)
        if weights == "array":
            return inputs | {"weights": Spec(tuple(taps), real_type(image.dtype))}, options
        return inputs, options | {"weights": weights}

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        return super().fields(options, op) | {"kernel_size": list(op.along("k").values()), "weights": op.weights}


@public("patches", tables=("weights",), form=_CombineForm("extract", "size"))
def combine(
    patches: Spec,
    size: Ints,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    *,
    reduce: str = "sum",
    weights: Any = None,
    pad_mode: str = "zeros",
    channels_last: bool = False,
    order: str = "ncko",
) -> Plan:
    """Put patches back into an image of `size`: by "sum" the adjoint of `extract`, by "mean" its inverse.

    `weights` is "hann", "gaussian" or an array of the window's shape.
    """
    checks.axes("patches", patches, 4, 6, 8)
    rank = len(patches.shape) // 2 - 1
    order = checks.order(order)
    dims = iter(patches.shape)
    found = {}  # Each letter of the order has the extents of its axes.
    for letter in order:
        count = rank if letter in "ko" else 1
        found[letter] = [next(dims) for _ in range(count)]
    size = checks.sizes("size", size, rank)
    axes = checks.windows(size, kernel_size=found["k"], stride=stride, padding=padding, dilation=dilation)
    if isinstance(weights, Spec):
        checks.shaped("weights", weights, found["k"])
        if DTYPES[weights.dtype].kind == "complex":
            raise TypeError(f"weights must be real, got {weights.dtype}")
    elif weights is not None:
        weights = checks.word("weights", weights, ("hann", "gaussian"))
    op = Combine(
        patches.dtype,
        found["n"][0],
        found["c"][0],
        axes,
        order,
        channels_last=checks.flag("channels_last", channels_last),
        pad_mode=checks.mode_for(padding, rank, pad_mode),
        reduce=checks.word("reduce", reduce, ("sum", "mean")),
        weights="array" if isinstance(weights, Spec) else weights,
    )
    checks.shaped("patches", patches, op.inputs[0].shape)
    return Plan.of(op, ("patches", "weights")[: len(op.inputs)])


@public("a", "b")
def cost_volume(
    a: Spec,
    b: Spec,
    shifts: Sequence[range],
    *,
    kernel_size: Ints = 1,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    metric: str = "dot",
    normalize: bool = False,
    fill: float | None = None,
) -> Plan:
    """Compare `a` with shifted copies of `b`, giving `(N, groups, *shift_counts, *positions)`.

    Each result sums `a[p] * b[p + shift]`, or `|a[p] - b[p + shift]|` for "l1", over a group's channels and a window's
    taps. `fill` replaces those whose shifted window lies wholly outside `b`.
    """
    checks.comparable("a", a, "b", b)
    batch, channels, size = checks.image("a", a)
    axes = checks.windows(size, True, kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    groups = checks.integer("groups", groups)
    if channels % groups:
        raise ValueError(f"groups must divide the {channels} channels, got {groups}")
    op = CostVolume(
        a.dtype,
        batch,
        channels,
        checks.shifted(axes, shifts),
        groups=groups,
        metric=checks.word("metric", metric, ("dot", "l1")),
        normalize=checks.flag("normalize", normalize),
        fill=None if fill is None else checks.number("fill", fill, product_type(a.dtype)),
    )
    return Plan.of(op, ("a", "b"))


class _AggregateForm(WorkloadForm):
    extra = MappingProxyType({"groups": 1})

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        weights = image._replace(shape=PLANNERS["cost_volume"].function(image, image, **options).shape)
        return {"weights": weights, "values": image}, {"shifts": options["shifts"]}

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        return options | {"groups": op.groups}


@public("weights", "values", form=_AggregateForm())
def aggregate(weights: Spec, values: Spec, shifts: Sequence[range]) -> Plan:
    """Sum `weights[shift, p] * values[p + shift]` over the shifts.

    `weights` is `(N, G, *shift_counts, *size)` and `values` `(N, C, *size)`.
    Each group of channels has its own weights.
    """
    checks.real_pair("weights", weights, "values", values)
    batch, channels, size = checks.image("values", values)
    checks.axes("weights", weights, 2 + 2 * len(size))
    axes = checks.shifted(
        [Axis(extent, extent) for extent in checks.sizes("the size of values", size, len(size))], shifts
    )
    groups = checks.integer("the groups of weights", weights.shape[1])
    if channels % groups:
        raise ValueError(f"the {groups} groups of weights must divide the {channels} channels of values")
    op = Aggregate(values.dtype, batch, channels, axes, groups=groups)
    checks.shaped("weights", weights, op.inputs[0].shape)
    return Plan.of(op, ("weights", "values"))
