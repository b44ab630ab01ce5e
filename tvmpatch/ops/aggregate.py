"""`aggregate`: sum shifted copies of an image, with weights per pixel. Both gradients of `cost_volume` are this."""

from tvm import tirx

from ..core.dtypes import real_type
from ..core.workload import Workload
from .cost_volume import meets_image, normalized, padded, reach
from .numerics import narrow, widen
from .stages import SLACK, Array, Expr, Index, long, placeholder, stage, summed, when, with_slack, within
from .windows import gathered, under_a_window


def aggregate(w: Workload) -> list[Array]:
    """Stages: `spread`, the weight of each shift at each pixel; the padded inputs `second` (and `first` for l1);
    the reduction `sums` over shifts; then `out`.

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

    def only_window(index: Index) -> Expr:
        at = {f"o{i}": position(index, i) + axis.before for i, axis in enumerate(w.axes)}
        return when([within(at[f"o{i}"], axis.windows) for i, axis in enumerate(w.axes)], weight(index | at))

    axes = with_slack(w.layout("ngsx"), "x")
    if all(axis.kernel == axis.stride == 1 for axis in w.axes):
        spread = stage("spread", axes, only_window)
    else:
        spread = gathered("spread", w, axes, weight, position=position)

    reaches = [reach(sign * axis.first, sign * axis.step, axis.shifts) for axis in w.axes]
    ranges = [(low, axis.size + SLACK + width) for axis, (low, width) in zip(w.axes, reaches)]
    second = padded("second", w, values, ranges, "c", windowed=w.transposed)
    first = padded("first", w, centre[0], [(0, axis.size + SLACK) for axis in w.axes], "c") if centre else None

    def term(index: Index) -> Expr:
        there = {f"x{i}": index[f"x{i}"] + shift(index, i) - long(low) for i, (low, _) in enumerate(reaches)}
        if first is None:
            return spread[index] * second[index | there]
        zero, a, b = tirx.const(0, real), first[index], second[index | there]
        return tirx.Select(a > b, spread[index], tirx.Select(a < b, zero - spread[index], zero))

    per_group = w.channels // w.groups
    sums = summed("sums", with_slack(w.layout("ng") | {"c": per_group} | w.along("x"), "cx"), w.along("s"), term)
    # (N, G, C/G, ...) is the same memory as (N, C, ...).
    grouped = w.layout("ng") | {"c": per_group} | w.along("x")

    def finish(index: Index) -> Expr:
        total = sums[index]
        if not w.transposed and (covered := under_a_window(w, index)):
            total = tirx.Select(tirx.all(*covered), total, tirx.const(0, real))
        return narrow(normalized(w, total), w.output.dtype)

    return [weights, values, *centre, stage("out", grouped, finish)]
