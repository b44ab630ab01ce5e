"""`aggregate`: sum shifted copies of an image, with weights per pixel. Both gradients of `cost_volume` are this."""

import functools
from collections.abc import Callable
from typing import Any

from ..core.dtypes import product_type, real_type
from ..core.geometry import Dim
from ..core.op import Buffer, Gradient
from .algorithms import Algorithm
from .onnx import shifts
from .parts import bands, window_sums
from .parts.lazy_tvm import tirx
from .parts.numerics import narrow, widen
from .parts.roles import Role
from .parts.shifts import meets_image, normalized, padded, reach
from .parts.stages import Array, Expr, Index, held, long, placeholder, stage, summed, when, within
from .parts.windowed import Shifts
from .parts.windows import gathered, under_a_window


class Aggregate(Shifts, name="aggregate"):
    """A gradient of the `cost_volume` with equal fields: for its second input if `transposed`, else for its first."""

    transposed: bool = False

    @property
    def inputs(self) -> list[Buffer]:
        images = [Buffer(name, self.dtype, self.image) for name in ("values", "centre")]
        return [Buffer("weights", self.dtype, self.layout("ngso")), *images[: 2 if self.metric == "l1" else 1]]

    @property
    def results(self) -> list[Buffer]:
        return [Buffer("out", product_type(self.dtype), self.image)]

    @property
    def gradients(self) -> dict[str, Gradient]:
        if self.metric == "l1":
            return {"weights": Gradient(self.become("l1_slope"), ("d_out", "values", "centre"))}
        return {
            "weights": Gradient(
                self.become("cost_volume"), ("values", "d_out") if self.transposed else ("d_out", "values")
            ),
            "values": Gradient(self.replace(transposed=not self.transposed), ("weights", "d_out")),
        }

    def why_no_gradient(self, name: str) -> str:
        return "the l1 metric has no second derivative"

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Array]]]:
        found: dict[str, Callable[..., list[Array]]] = {Algorithm.DIRECT: self.define}
        if self.volume("k") > 1 and window_sums.are_modest(self.axes):
            found[Algorithm.SEPARABLE] = functools.partial(_stages, self, True)
        if bands.has_bands(self):
            found[Algorithm.BANDS] = functools.partial(bands.aggregated, self)
        return found

    @property
    def products(self) -> Dim:
        return self.volume("ncsx")

    @property
    def needs_exact_sizes(self) -> bool:
        return self.has_few_windows

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return [shifts.aggregate(self, *inputs)]

    def define(self, *words: Expr) -> list[Array]:
        return _stages(self)


def _stages(op: Aggregate, separable: bool = False) -> list[Array]:
    """The stages are `spread`, the weight of each shift at each pixel; the padded inputs `second` (and `first` for l1);
    the reduction `sums` over shifts; then `out`.

    If `separable`, `placed` has each window's weight at its last tap, and `window_sums` spread that over the others.

    Transposed, a pixel collects from the pixels that were shifted onto it: the shifts change sign, and each weight
    is read where its value is.

    A pixel under no window has no terms. Its weights of 0 would not hide a NaN, so it is left out as well.
    """
    weights, values, *centre = (placeholder(buffer) for buffer in op.inputs)
    sign = -1 if op.transposed else 1
    real = real_type(op.dtype)

    def shift(index: Index, i: int) -> Expr:
        return index[f"s{i}"] * (sign * op.axes[i].step) + long(sign * op.axes[i].first)

    def weight(index: Index) -> Expr:
        return when([meets_image(op, index)] if op.fill else [], widen(weights[index], op.dtype, real))

    def position(index: Index, i: int) -> Expr:
        return index[f"x{i}"] + shift(index, i) if op.transposed else index[f"x{i}"]

    def ending_here(index: Index) -> Expr:
        at = dict(index)
        conditions = []
        for i, axis in enumerate(op.axes):
            start = position(index, i) + axis.before - (axis.extent - 1)
            at[f"o{i}"] = start // axis.stride
            conditions.append(within(at[f"o{i}"], axis.windows))
            if axis.stride > 1:
                conditions.append(start % axis.stride <= 0)
        return when(conditions, weight(at))

    axes = op.layout("ngsx")
    if separable:
        each = [axis._replace(windows=axis.size, stride=1) for axis in op.axes]
        placed = stage(
            "placed", axes | {f"x{i}": axis.span for i, axis in enumerate(each)}, ending_here, Role.WINDOW_TERMS
        )
        spread = held("spread", window_sums.window_sums(placed, each), Role.SPREAD_WEIGHTS)
    elif all(axis.kernel == axis.stride == 1 for axis in op.axes):
        spread = stage("spread", axes, ending_here, Role.SPREAD_WEIGHTS)
    else:
        spread = gathered("spread", op, axes, weight, position=position, role=Role.SPREAD_WEIGHTS)

    reaches = [reach(sign * axis.first, sign * axis.step, axis.shifts) for axis in op.axes]
    ranges = [(low, axis.size + width) for axis, (low, width) in zip(op.axes, reaches)]
    second = padded("second", Role.SHIFTED, op, values, ranges, windowed=op.transposed)
    first = padded("first", Role.PADDED, op, centre[0], [(0, axis.size) for axis in op.axes]) if centre else None

    def term(index: Index) -> Expr:
        there = {f"x{i}": index[f"x{i}"] + shift(index, i) - long(low) for i, (low, _) in enumerate(reaches)}
        if first is None:
            return spread[index] * second[index | there]
        zero = tirx.const(0, real)
        a = first[index]
        b = second[index | there]
        return tirx.Select(a > b, spread[index], tirx.Select(a < b, zero - spread[index], zero))

    per_group = op.channels // op.groups
    # (N, G, C/G, ...) is the same memory as (N, C, ...).
    grouped = op.layout("ng") | {"c": per_group} | op.along("x")
    sums = summed("sums", grouped, op.along("s"), term, role=Role.SUMS)

    def finish(index: Index) -> Expr:
        total = sums[index]
        covered = [] if op.transposed else under_a_window(op, index)
        if covered:
            total = tirx.Select(tirx.all(*covered), total, tirx.const(0, real))
        return narrow(normalized(op, total), op.output.dtype)

    last = op.layout("nxg") | {"c": per_group}
    return [weights, values, *centre, stage("out", last if op.channels_last else grouped, finish)]
