"""`cost_volume`: compare one image with shifted copies of another."""

from tvm import tirx

from ..core.dtypes import real_type
from ..core.geometry import Axis, Dim
from ..core.workload import Workload
from .numerics import bits_type, narrow, widen
from .stages import SLACK, Array, Expr, Index, long, placeholder, stage, summed, when, with_slack, within
from .windows import under_a_window


def cost_volume(w: Workload, fill: Expr | None = None) -> list[Array]:
    """Stages: the padded inputs `first` and `second`, the reduction `sums` over channels and taps, then `out`."""
    a, b = (placeholder(buffer) for buffer in w.inputs)
    spans = [axis.span + SLACK * axis.stride for axis in w.axes]
    reaches = [reach(axis.first, axis.step, axis.shifts + SLACK) for axis in w.axes]
    first = padded("first", w, a, [(-axis.before, span) for axis, span in zip(w.axes, spans)])
    second = padded(
        "second", w, b, [(low - axis.before, span + width) for axis, span, (low, width) in zip(w.axes, spans, reaches)]
    )

    def term(index: Index) -> Expr:
        here, there = dict(index), dict(index)
        for i, (axis, (low, _)) in enumerate(zip(w.axes, reaches)):
            here[f"x{i}"] = index[f"o{i}"] * axis.stride + index[f"k{i}"] * axis.dilation
            there[f"x{i}"] = here[f"x{i}"] + index[f"s{i}"] * axis.step + long(axis.first - low)
        return first[here] * second[there] if w.metric == "dot" else tirx.abs(first[here] - second[there])

    sums = summed("sums", with_slack(w.output.axes, "so"), {"c": w.channels // w.groups, **w.along("k")}, term)

    def finish(index: Index) -> Expr:
        value = normalized(w, sums[index])
        if fill is not None:
            real = real_type(w.dtype)
            value = tirx.Select(meets_image(w, index), value, tirx.reinterpret(real, fill.astype(bits_type(real))))
        return narrow(value, w.output.dtype)

    return [a, b, stage("out", w.output.axes, finish)]


def reach(first: int, step: int, count: int) -> tuple[int, int]:
    """The lowest of `count` shifts, and how far above it the highest is."""
    return min(first, first + step * (count - 1)), abs(step) * (count - 1)


def padded(
    name: str, w: Workload, image: Array, ranges: list[tuple[Dim, Dim]], slack: str = "", windowed: bool = False
) -> Array:
    """`image` by group and in the type of the sums, over a (start, length) per axis. It is zero outside, and if
    `windowed`, also where no window reads it."""
    per_group, real = w.channels // w.groups, real_type(w.dtype)
    axes = {"n": w.batch, "g": w.groups, "c": per_group} | {f"x{i}": length for i, (_, length) in enumerate(ranges)}

    def element(index: Index) -> Expr:
        at = {f"x{i}": index[f"x{i}"] + long(start) for i, (start, _) in enumerate(ranges)}
        inside = [within(at[f"x{i}"], axis.size) for i, axis in enumerate(w.axes)]
        if windowed:
            inside += under_a_window(w, at)
        if "c" in slack:
            inside.append(index["c"] < per_group)
        value = image[index | at | {"c": index["g"] * per_group + index["c"]}]
        # TVM would fold a product with a plain 0, and so lose a NaN on some schedules only.
        return when(inside, widen(value, w.dtype, real), tirx.call_intrin(real, "tirx.fabs", tirx.const(0, real)))

    return stage(name, with_slack(axes, slack), element)


def normalized(w: Workload, total: Expr) -> Expr:
    terms = w.channels // w.groups * w.volume("k")
    return total * tirx.const(1 / max(terms, 1), real_type(w.dtype)) if w.normalize else total


def meets_image(w: Workload, index: Index) -> Expr:
    """Whether window o, shifted by s, has a tap inside the image."""

    def along(axis: Axis, window: Expr, shift: Expr) -> Expr:
        start = window * axis.stride - axis.before + shift * axis.step + axis.first
        overlaps = tirx.all(start + axis.extent > 0, start < long(axis.size))
        if axis.kernel == 1 or axis.dilation == 1:
            return overlaps
        return tirx.all(overlaps, start % axis.dilation < long(axis.size))  # the taps may straddle a small image

    return tirx.all(*(along(axis, index[f"o{i}"], index[f"s{i}"]) for i, axis in enumerate(w.axes)))
