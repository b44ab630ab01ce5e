"""What `cost_volume` and `aggregate` share."""

from ...core.dtypes import real_type
from ...core.geometry import Axis, Dim
from .lazy_tvm import tirx
from .numerics import widen
from .roles import Role
from .stages import Array, Expr, Index, Term, long, stage, when, within
from .windowed import Shifts
from .windows import under_a_window


def reach(first: int, step: int, count: int) -> tuple[int, int]:
    """The lowest of `count` shifts, and how far above it the highest is."""
    return min(first, first + step * (count - 1)), abs(step) * (count - 1)


def padded(
    name: str, role: Role, op: Shifts, image: Array, ranges: list[tuple[Dim, Dim]], windowed: bool = False
) -> Array:
    """`image` by group and in the type of the sums, over a (start, length) per axis. It is zero outside, and if
    `windowed`, also where no window reads it."""
    per_group = op.channels // op.groups
    real = real_type(op.dtype)
    axes = {"n": op.batch, "g": op.groups, "c": per_group} | {f"x{i}": length for i, (_, length) in enumerate(ranges)}

    def element(index: Index) -> Expr:
        at = {f"x{i}": index[f"x{i}"] + long(start) for i, (start, _) in enumerate(ranges)}
        inside = [within(at[f"x{i}"], axis.size) for i, axis in enumerate(op.axes)]
        if windowed:
            inside += under_a_window(op, at)
        inside.append(index["c"] < per_group)
        value = image[index | at | {"c": index["g"] * per_group + index["c"]}]
        # TVM would fold a product with a plain 0, and so lose a NaN on some schedules only.
        return when(inside, widen(value, op.dtype, real), tirx.call_intrin(real, "tirx.fabs", tirx.const(0, real)))

    return stage(name, axes, element, role)


def compared(name: str, op: Shifts, image: Array, shifted: bool) -> Term:
    """What a comparison reads of a padded image, at a tap of a window or else at a place in the windows' span."""
    reaches = [reach(a.first, a.step, a.shifts) if shifted else (0, 0) for a in op.axes]
    role = Role.SHIFTED if shifted else Role.PADDED
    array = padded(
        name, role, op, image, [(low - a.before, a.span + width) for a, (low, width) in zip(op.axes, reaches)]
    )

    def read(index: Index) -> Expr:
        at = dict(index)
        for i, (axis, (low, _)) in enumerate(zip(op.axes, reaches)):
            if f"k{i}" in index:
                at[f"x{i}"] = index[f"o{i}"] * axis.stride + index[f"k{i}"] * axis.dilation
            if shifted:
                at[f"x{i}"] = at[f"x{i}"] + index[f"s{i}"] * axis.step + long(axis.first - low)
        return array[at]

    return read


def normalized(op: Shifts, total: Expr) -> Expr:
    terms = op.channels // op.groups * op.volume("k")
    return total * tirx.const(1 / max(terms, 1), real_type(op.dtype)) if op.normalize else total


def meets_image(op: Shifts, index: Index) -> Expr:
    """Whether window o, shifted by s, has a tap inside the image."""

    def along(axis: Axis, window: Expr, shift: Expr) -> Expr:
        start = window * axis.stride - axis.before + shift * axis.step + axis.first
        overlaps = tirx.all(start + axis.extent > 0, start < long(axis.size))
        if axis.kernel == 1 or axis.dilation == 1:
            return overlaps
        return tirx.all(overlaps, start % axis.dilation < long(axis.size))  # The taps may straddle a small image.

    return tirx.all(*(along(axis, index[f"o{i}"], index[f"s{i}"]) for i, axis in enumerate(op.axes)))
