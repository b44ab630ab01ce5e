"""PyTorch's `grid_sample`, which warps backwards, and `softsplat`, which warps forwards."""

import math
from types import MappingProxyType
from typing import Any

from ..core.plan import Plan, Spec, WorkloadForm
from ..ops.moving import GridSample, SoftSplat
from ..ops.moving.grid_sample import PADDINGS
from ..ops.moving.softsplat import GUARDS
from . import checks
from .function import public

MODES = "sum", "avg", "linear", "soft"
MODES_WITH_A_METRIC = "linear", "soft"


class _GridForm(WorkloadForm):
    """The grid has the image's size, unless `points` gives another."""

    extra = MappingProxyType({"points": None})

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        options = dict(options)
        points = options.pop("points", None)
        batch, _, size = checks.image("shape", image)
        points = size if points is None else checks.shape("points", points, len(size))
        return {"input": image, "grid": Spec((batch, *points, len(size)), image.dtype)}, options

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        is_like_the_image = all(type(dim) is int for dim in op.dims) and op.grid_size == op.size
        return super().fields(options, op) | ({} if is_like_the_image else {"points": op.grid_size})


@public("input", "grid", positions=("grid",), form=_GridForm())
def grid_sample(
    input: Spec, grid: Spec, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Plan:
    """PyTorch's: read `(N, C, *size)` between its pixels at `grid` `(N, *out, rank)`, for `(N, C, *out)`.

    A point's coordinates are x first, from -1 to 1 across the image. The image has 2 or 3 spatial axes.
    """
    if mode != "bilinear":
        raise ValueError(f"mode must be 'bilinear', got {mode!r}; for another, keep torch.nn.functional.grid_sample")
    checks.floats(input=input)
    checks.floats(grid=grid)
    checks.axes("input", input, 4, 5)
    checks.axes("grid", grid, len(input.shape))
    batch, channels, *size = input.shape
    out = grid.shape[1:-1]
    checks.shaped("grid", grid, (batch, *out, len(size)), "for this input")
    op = GridSample(
        input.dtype,
        batch,
        points=math.prod(out),
        size=checks.not_empty("input", size),
        groups=1,
        channels=checks.per_group(channels, 1),
        result="values",
        precision=grid.dtype,
        reduced=True,
        grid_size=tuple(out),
        padding=checks.word("padding_mode", padding_mode, PADDINGS),
        align_corners=align_corners is not None and checks.flag("align_corners", align_corners),
    )
    return Plan.of(op, ("input", "grid"), (batch, channels, *out))


class _SoftsplatForm(WorkloadForm):
    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        checks.axes("shape", image, 4)
        batch, _, *size = image.shape
        inputs = {"input": image, "flow": Spec((batch, 2, *size), "float32")}
        if _parsed(options.get("mode", "sum"))[0] in MODES_WITH_A_METRIC:
            inputs["metric"] = Spec((batch, 1, *size), image.dtype)
        return inputs, {key: value for key, value in options.items() if key != "metric"}


@public("input", "flow", tables=("metric",), positions=("flow",), form=_SoftsplatForm())
def softsplat(input: Spec, flow: Spec, metric: Any = None, mode: str = "sum") -> Plan:
    """Carry each pixel of `(N, C, H, W)` along `flow` `(N, 2, H, W)`, x first, to the four pixels around its new place.

    What lands on a pixel is summed, or for "avg" averaged. "linear" weighs the mean by `metric` `(N, 1, H, W)`, and
    "soft" by its exponential.
    """
    kind, guard = _parsed(mode)
    checks.floats(input=input)
    checks.axes("input", input, 4)
    batch, channels, *size = input.shape
    checks.shaped("flow", flow, (batch, 2, *size), "for this input")
    is_weighted = kind in MODES_WITH_A_METRIC
    if is_weighted and not isinstance(metric, Spec):
        raise TypeError(f"the mode {mode!r} needs an array as its metric, got {metric!r}")
    if is_weighted:
        checks.shaped("metric", metric, (batch, 1, *size), "for this input")
    elif metric is not None:
        raise ValueError(f"the mode {mode!r} takes no metric")
    op = SoftSplat(
        input.dtype,
        batch,
        points=math.prod(size),
        size=checks.not_empty("input", size),
        groups=1,
        channels=checks.per_group(channels, 1) + 1,
        result="image",
        precision=checks.read_as("flow", flow),
        weighted=is_weighted,
        reduced=True,
        weights_type=checks.read_as("metric", metric) if is_weighted else "float32",
        exponential=kind == "soft",
        guard=guard,
    )
    if kind == "sum":
        return Plan.of(op.become("flow_splat", channels=op.channels - 1), ("input", "flow"), input.shape)
    return Plan.of(op, ("input", "metric", "flow") if is_weighted else ("input", "flow"), input.shape)


def _parsed(mode: Any) -> tuple[str, str]:
    """A mode's kind, and its guard against dividing by 0."""
    guarded = [f"{kind}-{guard}" for kind in MODES[1:] for guard in GUARDS]
    kind, _, guard = checks.word("mode", mode, [*MODES, *guarded]).partition("-")
    return kind, guard or "addeps"
