"""`aggregate`: sum shifted copies of an image, with weights per pixel. Both gradients of `cost_volume` are this."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..core.dtypes import product_type, real_type
from ..core.geometry import Dim
from ..core.op import Buffer, Gradient
from .parts import boxes
from .parts.late import tirx
from .parts.numerics import narrow, widen
from .parts.shifts import meets_image, normalized, padded, reach
from .parts.stages import Array, Expr, Index, held, long, placeholder, stage, summed, when, within
from .parts.windowed import Shifts
from .parts.windows import gathered, under_a_window
from .portable import shifts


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
        direct, separable = {"direct": self.define}, {"separable": functools.partial(_stages, self, True)}
        if self.volume("k") == 1 or not boxes.are_modest(self.axes):
            return direct
        readers = math.prod(min(a.taps_per_phase, a.windows if type(a.windows) is int else a.kernel) for a in self.axes)
        in_turn = sum(boxes.steps(axis._replace(stride=1)) for axis in self.axes if axis.kernel > 1)
        return separable | direct if readers >= in_turn else direct | separable

    @property
    def products(self) -> Dim:
        return self.volume("ncsx")

    @property
    def needs_exact_sizes(self) -> bool:
        return self.has_few_windows

    def portable(self, *inputs: Any) -> list[Any]:
        return [shifts.aggregate(self, *inputs)]

    def define(self, *words: Expr) -> list[Array]:
        return _stages(self)


def _stages(w: Aggregate, separable: bool = False) -> list[Array]:
    """Stages: `spread`, the weight of each shift at each pixel; the padded inputs `second` (and `first` for l1);
    the reduction `sums` over shifts; then `out`.

    If `separable`, `placed` has each window's weight at its last tap, and `boxes` spread that over the others.

    Transposed, a pixel collects from the pixels that were shifted onto it: the shifts change sign, and each weight
    is read where its value is.

    A pixel under no window has no terms. Its weights of 0 would not hide a NaN, so it is left out as well.
    """
    weights, values, *centre = (placeholder(buffer) for buffer in w.inputs)
    sign, real = -1 if w.transposed else 1, real_type(w.dtype)

    def shift(index: Index, i: int) -> Expr:
        return index[f"s{i}"] * (sign * w.axes[i].step) + long(sign * w.axes[i].first)

    def weight(index: Index) -> Expr:
        return when([meets_image(w, index)] if w.fill else [], widen(weights[index], w.dtype, real))

    def position(index: Index, i: int) -> Expr:
        return index[f"x{i}"] + shift(index, i) if w.transposed else index[f"x{i}"]

    def ending_here(index: Index) -> Expr:
        at, conditions = dict(index), []
        for i, axis in enumerate(w.axes):
            start = position(index, i) + axis.before - (axis.extent - 1)
            at[f"o{i}"] = start // axis.stride
            conditions += [within(at[f"o{i}"], axis.windows), *[start % axis.stride <= 0] * (axis.stride > 1)]
        return when(conditions, weight(at))

    axes = w.layout("ngsx")
    if separable:
        each = [axis._replace(windows=axis.size, stride=1) for axis in w.axes]
        placed = stage("placed", axes | {f"x{i}": axis.span for i, axis in enumerate(each)}, ending_here)
        spread = held("spread", boxes.boxes(placed, each))
    elif all(axis.kernel == axis.stride == 1 for axis in w.axes):
        spread = stage("spread", axes, ending_here)
    else:
        spread = gathered("spread", w, axes, weight, position=position)

    reaches = [reach(sign * axis.first, sign * axis.step, axis.shifts) for axis in w.axes]
    ranges = [(low, axis.size + width) for axis, (low, width) in zip(w.axes, reaches)]
    second = padded("second", w, values, ranges, windowed=w.transposed)
    first = padded("first", w, centre[0], [(0, axis.size) for axis in w.axes]) if centre else None

    def term(index: Index) -> Expr:
        there = {f"x{i}": index[f"x{i}"] + shift(index, i) - long(low) for i, (low, _) in enumerate(reaches)}
        if first is None:
            return spread[index] * second[index | there]
        zero, a, b = tirx.const(0, real), first[index], second[index | there]
        return tirx.Select(a > b, spread[index], tirx.Select(a < b, zero - spread[index], zero))

    per_group = w.channels // w.groups
    # (N, G, C/G, ...) is the same memory as (N, C, ...).
    grouped = w.layout("ng") | {"c": per_group} | w.along("x")
    sums = summed("sums", grouped, w.along("s"), term)

    def finish(index: Index) -> Expr:
        total = sums[index]
        if not w.transposed and (covered := under_a_window(w, index)):
            total = tirx.Select(tirx.all(*covered), total, tirx.const(0, real))
        return narrow(normalized(w, total), w.output.dtype)

    last = w.layout("nxg") | {"c": per_group}
    return [weights, values, *centre, stage("out", last if w.channels_last else grouped, finish)]
