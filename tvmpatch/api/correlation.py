"""`cost_volume` and its gradients in the conventions of FlowNet and of the spatial correlation sampler."""

from typing import Any

from ..core.plan import PLANNERS, Plan, Spec, WorkloadForm
from ..frontends.libraries import Array
from ..ops import CostVolume
from . import checks
from .checks import Ints, Padding
from .function import public
from .keywords import with_synonyms


@public("data1", "data2")
def correlation(
    data1: Spec,
    data2: Spec,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    padding: Ints = 0,
    is_multiply: bool = True,
) -> Plan:
    """FlowNet's: two `(N, C, H, W)` to `(N, D*D, OH, OW)`, where `D = 2*(max_displacement // stride2) + 1`."""
    checks.axes("data1", data1, 4)
    checks.comparable("data1", data1, "data2", data2)
    if checks.integer("kernel_size", kernel_size) % 2 == 0:
        raise ValueError(f"kernel_size must be odd, got {kernel_size}")
    most = checks.integer("max_displacement", max_displacement, 0)
    step = checks.integer("stride2", stride2)
    pads: Any = checks.paddings("padding", checks.by_side(padding), 2)
    if isinstance(pads[0], str):
        raise ValueError(f"padding must be in pixels, got {padding!r}")
    cropped = {"padding less max_displacement": [(before - most, after - most) for before, after in pads]}
    axes = checks.windows(data1.shape[2:], True, kernel_size=kernel_size, stride1=stride1, **cropped, dilation=1)
    reach = most // step * step
    axes = checks.shifted(axes, range(-reach, reach + 1, step))
    metric = "dot" if checks.flag("is_multiply", is_multiply) else "l1"
    op = CostVolume(data1.dtype, data1.shape[0], data1.shape[1], axes, metric=metric, normalize=True)
    return Plan.of(op, ("data1", "data2"), (op.batch, axes[0].shifts ** 2, *op.along("o").values()))


class _AsCorrelation(WorkloadForm):
    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        return {"op": "correlation", **options["options"]}


@public("d_out", "data1", "data2", label="correlation_grad", form=_AsCorrelation(), listed=False)
def correlation_gradient(d_out: Spec, data1: Spec, data2: Spec, index: int, options: dict[str, Any]) -> Plan:
    forward = PLANNERS["correlation"].function(data1, data2, **options)
    checks.real_pair("d_out", d_out, "data1", data1)
    checks.shaped("d_out", d_out, forward.shape)
    return forward.gradient(index, data1.shape)


@with_synonyms
def correlation_grad(
    d_out: Array,
    data1: Array,
    data2: Array,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    padding: Ints = 0,
    is_multiply: bool = True,
) -> tuple[Array, Array]:
    """The gradients `(d_data1, d_data2)` of `correlation`, given that of its result."""
    options = {"kernel_size": kernel_size, "max_displacement": max_displacement, "stride1": stride1, "stride2": stride2}
    options |= {"padding": padding, "is_multiply": is_multiply}  # type: ignore[dict-item]
    return correlation_gradient(d_out, data1, data2, 0, options), correlation_gradient(d_out, data1, data2, 1, options)


@public("input1", "input2")
def spatial_correlation_sample(
    input1: Spec,
    input2: Spec,
    kernel_size: Ints = 1,
    patch_size: Ints = 1,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    dilation_patch: Ints = 1,
) -> Plan:
    """The spatial correlation sampler's: two `(N, C, H, W)` to `(N, PH, PW, OH, OW)`, not normalised."""
    checks.comparable("input1", input1, "input2", input2)
    batch, channels, size = checks.image("input1", input1)
    axes = checks.windows(size, kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    counts = checks.integers("patch_size", patch_size, len(size))
    steps = checks.integers("dilation_patch", dilation_patch, len(size))
    shifts = [range(-((n - 1) // 2) * step, (n // 2 + 1) * step, step) for n, step in zip(counts, steps)]
    op = CostVolume(input1.dtype, batch, channels, checks.shifted(axes, shifts))
    return Plan.of(op, ("input1", "input2"), tuple(op.layout("nso").values()))
