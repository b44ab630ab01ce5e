"""What `cost_volume` and `aggregate` share."""

from ...core.dtypes import real_type
from ...core.geometry import Axis, Dim
from .late import tirx
from .numerics import widen
from .stages import Array, Expr, Index, Term, long, stage, when, within
from .windowed import Shifts
from .windows import under_a_window


def reach(first: int, step: int, count: int) -> tuple[int, int]:
    """The lowest of `count` shifts, and how far above it the highest is."""
    return min(first, first + step * (count - 1)), abs(step) * (count - 1)


def padded(name: str, w: Shifts, image: Array, ranges: list[tuple[Dim, Dim]], windowed: bool = False) -> Array:
    """`image` by group and in the type of the sums, over a (start, length) per axis. It is zero outside, and if
    `windowed`, also where no window reads it."""
    per_group, real = w.channels // w.groups, real_type(w.dtype)
    axes = {"n": w.batch, "g": w.groups, "c": per_group} | {f"x{i}": length for i, (_, length) in enumerate(ranges)}

    def element(index: Index) -> Expr:
        at = {f"x{i}": index[f"x{i}"] + long(start) for i, (start, _) in enumerate(ranges)}
        inside = [within(at[f"x{i}"], axis.size) for i, axis in enumerate(w.axes)]
        if windowed:
            inside += under_a_window(w, at)
        inside.append(index["c"] < per_group)
        value = image[index | at | {"c": index["g"] * per_group + index["c"]}]
        # TVM would fold a product with a plain 0, and so lose a NaN on some schedules only.
        return when(inside, widen(value, w.dtype, real), tirx.call_intrin(real, "tirx.fabs", tirx.const(0, real)))

    return stage(name, axes, element)


def compared(name: str, w: Shifts, image: Array, shifted: bool) -> Term:
    """What a comparison reads of a padded image, at a tap of a window or else at a place in the windows' span."""
    reaches = [reach(a.first, a.step, a.shifts) if shifted else (0, 0) for a in w.axes]
    array = padded(name, w, image, [(low - a.before, a.span + width) for a, (low, width) in zip(w.axes, reaches)])

    def read(index: Index) -> Expr:
        at = dict(index)
        for i, (axis, (low, _)) in enumerate(zip(w.axes, reaches)):
            if f"k{i}" in index:
                at[f"x{i}"] = index[f"o{i}"] * axis.stride + index[f"k{i}"] * axis.dilation
            if shifted:
                at[f"x{i}"] = at[f"x{i}"] + index[f"s{i}"] * axis.step + long(axis.first - low)
        return array[at]

    return read


def normalized(w: Shifts, total: Expr) -> Expr:
    terms = w.channels // w.groups * w.volume("k")
    return total * tirx.const(1 / max(terms, 1), real_type(w.dtype)) if w.normalize else total


def meets_image(w: Shifts, index: Index) -> Expr:
    """Whether window o, shifted by s, has a tap inside the image."""

    def along(axis: Axis, window: Expr, shift: Expr) -> Expr:
        start = window * axis.stride - axis.before + shift * axis.step + axis.first
        overlaps = tirx.all(start + axis.extent > 0, start < long(axis.size))
        if axis.kernel == 1 or axis.dilation == 1:
            return overlaps
        return tirx.all(overlaps, start % axis.dilation < long(axis.size))  # the taps may straddle a small image

    return tirx.all(*(along(axis, index[f"o{i}"], index[f"s{i}"]) for i, axis in enumerate(w.axes)))
