"""The operators whose windows move. An image's pixels become rows of channels, which `Gather` reads."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.dtypes import real_type
from .patches import source
from .values import Value, stack, total

FAR = 2**30  # This is beyond every image that a graph can hold.
LOST = -2 * FAR  # A point that is left out lies here.


def lookup(op: Any, a: Value, b: Value, centres: Value) -> Value:
    """A line of taps at a time, as the channels under all the windows may be vast."""
    corners, fractions = _between(op, centres)
    own = a.cast(real_type(op.dtype))
    rows = _rows(op, b)
    first, *others = op.taps
    offsets = [corners[0].constant(op.offset(i, np.arange(n)), [name]) for i, (name, n) in enumerate(op.taps.items())]

    def line(tap: int) -> Value:
        positions = [corners[0] + op.offset(0, tap), *(x + offset for x, offset in zip(corners[1:], offsets[1:]))]
        return (rows.take("p", _places(op, positions, ["n", "g", *others, "q"])) * own).sum("c")

    costs = stack(map(line, range(op.taps[first])), first, 2)
    for i, (fraction, count, hop) in enumerate(zip(fractions, op.counts.values(), op.hops)):
        near, far = (costs.slice(f"t{i}", start, count, hop).renamed(f"t{i}", f"s{i}") for start in (0, 1))
        costs = near * (fraction.constant(1) - fraction) + far * fraction
    return costs * (1 / op.channels) if op.normalize else costs


def sample(op: Any, image: Value, *others: Value) -> Value:
    rows = _rows(op, image)
    read = total(rows.take("p", places) * share for places, share in _corners(op, *others))
    return read.sum("k") if op.reduced else read


def splat(op: Any, values: Value, *others: Value) -> Value:
    pixels = op.batch * op.groups * math.prod(op.size)
    values = values.cast(real_type(op.dtype))
    sums = values.zeros({"p": pixels + 1, "c": op.channels})
    flat = {"p": op.batch * op.groups * op.taps * op.points}
    for places, share in _corners(op, *others):
        terms = (values * share).arrange([*places.axes, "c"]).reshape(flat | {"c": op.channels})
        sums = sums.add_at("p", places.reshape(flat), terms)
    return sums.slice("p", 0, pixels).reshape({"n": op.batch, "g": op.groups, **op.pixels, "c": op.channels})


def attention(op: Any, value: Value, query: Value, key: Value) -> Value:
    positions, seen = [], []
    for i, (axis, size) in enumerate(zip(op.along, op.size)):
        x = _Whole(
            (query.count("q", 0, op.points) / query.size(math.prod(op.size[i + 1 :]))).apply("Mod", query.size(size))
        )
        first = axis.first(x, _Whole(query.size(size)), _Whole.least, _Whole.most).value
        positions.append(first + first.constant(np.arange(axis.kernel) * axis.dilation, [f"t{i}"]))
        if axis.causal:
            seen.append((positions[-1] > -1) & (positions[-1] < x.value + 1))
    places = _places(op, positions, ["n", "g", "q", *op.taps])
    taps = math.prod(op.taps.values())
    keys, values = (_rows(op, each).take("p", places) for each in (key, value))
    scores = (keys * query.cast(keys.dtype)).sum("c") * float(op.scale)
    for condition in seen:
        scores = scores.where(condition, -math.inf)
        values = values.where(condition, 0)
    flat = {name: scores.axes[name] for name in "ngq"} | {"t": taps}
    return (values * scores.reshape(flat).softmax("t").reshape(scores.axes)).reshape(flat | {"c": op.channels}).sum("t")


class _Whole:
    """Integers that are not negative where they are divided, with Python's operators."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def _with(kind: Any) -> Any:
        return lambda self, other: _Whole(self.value.apply(kind, getattr(other, "value", other)))

    __add__, __sub__, __mul__, __floordiv__, __mod__, least, most = map(
        _with, ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
    )


def _rows(op: Any, image: Value) -> Value:
    """An image's pixels as rows, with a row of zeros after the last."""
    rows = image.cast(real_type(op.dtype)).arrange(["n", "g", *op.pixels, "c"])
    return rows.reshape({"p": op.batch * op.groups * math.prod(op.size), "c": op.channels}).pad({"p": (0, 1)})


def _places(op: Any, positions: Sequence[Value], names: list[str]) -> Value:
    """The rows at those positions, along the axes of those names."""
    like = positions[0]
    pad_mode = getattr(op, "pad_mode", None)
    place = like.count("n", 0, op.batch) * op.groups + like.count("g", 0, op.groups)
    conditions = []
    for position, size in zip(positions, op.size):
        pixel = source(position, size, "reflect" if pad_mode == "reflect" else "replicate")
        place = place * like.size(size) + pixel
        if pad_mode == "zeros":
            conditions.append(pixel.apply("Equal", position, dtype="bool"))
        elif getattr(op, "leaves_out_nan", False):
            conditions.append(position > (LOST - FAR) // 2)
    for counts in conditions:
        place = place.where(counts, like.size(op.batch * op.groups * math.prod(op.size)))
    return place.arrange(names)


def _between(op: Any, positions: Value) -> tuple[list[Value], list[Value]]:
    """The whole parts of the positions along each axis, and their fractions."""
    bounded = positions.constant(FAR).where(
        positions > FAR, positions.constant(-FAR).where(positions < -FAR, positions)
    )
    bounded = bounded.cast(max(op.precision, real_type(op.dtype)))
    if op.leaves_out_nan:
        bounded = bounded.where(bounded < 2 * FAR, LOST)
    whole = bounded.apply("Floor")
    parts = whole.where(whole < 2 * FAR, 0).cast("int64"), (bounded - whole).cast(real_type(op.dtype))
    corners, fractions = ([each.take("i", each.size(i)) for i in range(len(op.size))] for each in parts)
    return corners, fractions


def _corners(op: Any, *inputs: Value) -> list[tuple[Value, Value]]:
    """The places and shares of the pixels around each position. The inputs are perhaps weights, and the positions."""
    corners, fractions = _between(op, inputs[-1])
    found = []
    for steps in np.ndindex(*[2] * len(op.size)):
        shares = [each if step else each.constant(1) - each for each, step in zip(fractions, steps)]
        places = _places(op, [corner + int(step) for corner, step in zip(corners, steps)], ["n", "g", "k", "q"])
        found.append((places, math.prod([*shares[1:], *inputs[:-1]], start=shares[0])))
    return found
