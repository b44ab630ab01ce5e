"""The columns of a deformable convolution, whole or for some rows of its windows."""

import math
from types import MappingProxyType
from typing import Any

from ..core.plan import PLANNERS, Plan, Spec, WorkloadForm
from ..ops.moving import DeformableColumns
from . import checks
from .checks import Ints
from .function import public

WINDOW: dict[str, Any] = {"kernel_size": None, "stride": 1, "padding": 0, "dilation": 1}  # These are the defaults.


class ColumnsForm(WorkloadForm):
    extra = MappingProxyType({"offset_groups": 1, "masked": False})

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        options = dict(options)
        groups, masked = (options.pop(key, default) for key, default in self.extra.items())
        checks.axes("shape", image, 4)
        window: dict[str, Any] = {key: options.get(key, default) for key, default in WINDOW.items()}
        down, across = checks.windows(image.shape[2:], **window)
        taps = checks.integer("offset_groups", groups) * down.kernel * across.kernel
        out = down.windows, across.windows
        inputs = {"input": image, "offset": Spec((image.shape[0], 2 * taps, *out), "float32")}
        if checks.flag("masked", masked):
            inputs["mask"] = Spec((image.shape[0], taps, *out), image.dtype)
        return inputs, options

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        return super().fields(options, op) | {"offset_groups": op.groups, "masked": op.weighted}


@public("input", "offset", tables=("mask",), positions=("offset",), form=ColumnsForm())
def deformable_unfold(
    input: Spec,
    offset: Spec,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Any = None,
) -> Plan:
    """The columns of `deform_conv2d`, `(N, C*KH*KW, OH*OW)`: those of `unfold`, with each tap moved and masked."""
    checks.floats(input=input)
    checks.axes("input", input, 4)
    checks.axes("offset", offset, 4)
    batch, channels, *size = input.shape
    pads = checks.integers("padding", padding, 2, 0)
    down, across = checks.windows(size, kernel_size=kernel_size, stride=stride, padding=pads, dilation=dilation)
    taps = down.kernel * across.kernel
    out = (down.windows, across.windows)
    groups = max(checks.fixed("the offset's channels", offset.shape[1]) // (2 * taps), 1)
    checks.shaped("offset", offset, (batch, groups * taps * 2, *out), "for the other arguments")
    if mask is not None and not isinstance(mask, Spec):
        raise TypeError(f"mask must be an array, got {mask!r}")
    if mask is not None:
        checks.shaped("mask", mask, (batch, groups * taps, *out), "for the other arguments")
    op = DeformableColumns(
        input.dtype,
        batch,
        points=math.prod(out),
        size=tuple(size),
        groups=groups,
        channels=checks.per_group(channels, groups),
        result="values",
        precision=checks.read_as("offset", offset),
        taps=taps,
        weighted=mask is not None,
        weights_type="float32" if mask is None else checks.read_as("mask", mask),
        width=across.windows,
        window=tuple((axis.kernel, axis.stride, axis.before, axis.dilation) for axis in (down, across)),
    )
    operands = ("input", "offset") if mask is None else ("input", "mask", "offset")
    return Plan.of(op, operands, (batch, channels * taps, op.points))


@public("input", "offset", tables=("mask",), positions=("offset",), label="deformable_unfold", listed=False)
def columns_of_rows(input: Spec, offset: Spec, *, first_row: int, window: Any, mask: Any = None) -> Plan:
    """The columns of some rows of windows, whose offsets and mask are given. The whole arrays have been checked."""
    window = dict(zip(WINDOW, window))
    down, _ = checks.windows(input.shape[2:], **window)

    def whole(x: Spec) -> Spec:
        return x._replace(shape=(*x.shape[:2], down.windows, x.shape[3]))

    planned = PLANNERS["deformable_unfold"].function(input, whole(offset), mask=mask and whole(mask), **window)
    op: Any = planned.op.replace(points=math.prod(offset.shape[2:]), first_row=first_row)
    return Plan.of(op, planned.operands, (*planned.shape[:2], op.points))
