"""`cost_volume` and `aggregate`, a shift at a time, so that a runtime holds one shifted copy at once."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from ...core.dtypes import real_type
from ...core.geometry import Axis, Dim
from ..parts.shifts import reach
from .patches import overlap_add
from .values import Value, stack, total

Spans = list[tuple[Dim, Dim]]


def cost_volume(op: Any, a: Value, b: Value) -> Value:
    spans = [(-axis.before, axis.span) for axis in op.axes]
    first = _grouped(op, a).over(dict(zip(op.along("x"), spans)))

    def compare(second: Value, _: tuple[int, ...]) -> Value:
        return (first * second if op.metric == "dot" else (first - second).apply("Abs")).sum("c")

    costs = _shifted(op, _grouped(op, b), spans, 1, compare, lambda i, each: stack(each, f"s{i}", 2))
    for i, axis in enumerate(op.axes):
        costs = _window_sums(costs, i, axis)
    costs = _normalized(op, costs)
    if op.fill:
        meets = functools.reduce(Value.__and__, (_meets_image(costs, i, axis) for i, axis in enumerate(op.axes)))
        costs = costs.where(meets, float(op.fill))
    return costs


def aggregate(op: Any, weights: Value, values: Value, *centre: Value) -> Value:
    if op.fill:
        raise ValueError("ONNX cannot hold the gradient of a cost volume with fill")
    spread = _spread(op, weights.cast(real_type(op.dtype)))
    image = [(0, axis.size) for axis in op.axes]
    values, *own = (_grouped(op, each) for each in (values, *centre))

    def at(padded: Value, moves: Iterable[int]) -> Value:
        return padded.over({f"x{i}": (a.before + move, a.size) for i, (a, move) in enumerate(zip(op.axes, moves))})

    # A pixel under no window has no terms, and its weights of 0 would not hide a NaN.
    covered = at(_spread(op, spread.zeros(op.along("o")) + 1), [0] * len(image)) > 0
    spread = spread if op.transposed else at(spread, [0] * len(image))
    values = values.where(covered, 0) if op.transposed else values

    def term(there: Value, shift: tuple[int, ...]) -> Value:
        weight = spread
        for i, number in enumerate(shift):
            weight = weight.take(f"s{i}", weight.size(number))
        if op.transposed:  # Each weight is read where its value is.
            weight = at(weight, (-axis.first - number * axis.step for axis, number in zip(op.axes, shift)))
        if not own:
            return there * weight
        return weight.where(own[0] > there, 0) - weight.where(own[0] < there, 0)

    sums = _shifted(op, values, image, -1 if op.transposed else 1, term, lambda _, each: total(each))
    sums = _normalized(op, sums if op.transposed else sums.where(covered, 0))
    return sums.arrange(["n", "g", "c", *op.along("x")]).reshape(op.layout("ncx"))


def _grouped(op: Any, image: Value) -> Value:
    axes = op.layout("ng") | {"c": op.channels // op.groups} | op.along("x")
    return image.cast(real_type(op.dtype)).arrange(op.layout("ncx")).reshape(axes)


def _normalized(op: Any, sums: Value) -> Value:
    return sums / sums.size(op.channels // op.groups * op.volume("k")).cast(sums.dtype) if op.normalize else sums


def _shifted(
    op: Any,
    image: Value,
    spans: Spans,
    sign: int,
    use: Callable[[Value, tuple[int, ...]], Value],
    collect: Callable[[int, Iterable[Value]], Value],
) -> Value:
    """`use` each shifted copy of those spans, and `collect` the results along one axis after another."""
    reaches = [reach(sign * axis.first, sign * axis.step, axis.shifts) for axis in op.axes]
    wider = [(start + low, length + width) for (start, length), (low, width) in zip(spans, reaches)]

    def along(x: Value, shift: tuple[int, ...]) -> Value:
        i = len(shift)
        if i == len(op.axes):
            return use(x, shift)
        starts = (sign * (op.axes[i].first + s * op.axes[i].step) - reaches[i][0] for s in range(op.axes[i].shifts))
        return collect(i, [along(x.slice(f"x{i}", at, spans[i][1]), (*shift, s)) for s, at in enumerate(starts)])

    return along(image.over(dict(zip(op.along("x"), wider)), exact=False), ())


def _window_sums(x: Value, i: int, axis: Axis) -> Value:
    x = x.renamed(f"x{i}", f"o{i}")
    if axis.kernel == axis.stride == 1:
        return x
    return total(x.slice(f"o{i}", tap * axis.dilation, axis.windows, axis.stride) for tap in range(axis.kernel))


def _spread(op: Any, x: Value) -> Value:
    """The adjoint of the windows' sums, over their span."""
    for i, axis in enumerate(op.axes):
        if axis.kernel > 1 or axis.stride > 1:
            x = overlap_add(x.expand(x.axes | {f"k{i}": axis.kernel}), i, axis)
        x = x.renamed(f"o{i}", f"x{i}")
    return x


def _meets_image(like: Value, i: int, axis: Axis) -> Value:
    """Whether each window meets the image at each shift, along one axis."""
    inside = like.zeros({f"x{i}": axis.size}) + 1
    starts = (axis.first + shift * axis.step - axis.before for shift in range(axis.shifts))
    return _window_sums(stack((inside.over({f"x{i}": (at, axis.span)}) for at in starts), f"s{i}", 0), i, axis) > 0
