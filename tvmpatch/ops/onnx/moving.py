"""`sample`, `splat` and `lookup`. Each group of channels is an image of its own."""

import itertools
import math
from typing import Any

import numpy as np

from ...core.dtypes import real_type
from . import sampling
from .values import Value, are_known


def sample(op: Any, image: Value, *others: Value) -> Value:
    *weights, positions = others
    found = by_groups(op, sampling.read_at(planes(op, image), _x_first(op, positions).merged("n", "g"), op.pad_mode))
    if weights:
        found = found * weights[0].cast(found.dtype)
    return found.sum("k") if op.reduced else found


def splat(op: Any, values: Value, *others: Value) -> Value:
    *weights, positions = others
    values = values.cast(real_type(op.dtype))
    if weights:
        values = values * weights[0].cast(values.dtype)
    values = values.arrange("ngckq").merged("n", "g")
    return by_groups(op, sampling.splat(values, _x_first(op, positions).merged("n", "g"), op.size, op.pad_mode))


def lookup(op: Any, a: Value, b: Value, centres: Value) -> Value:
    """It multiplies all pairs of pixels first, unless that would hold more than the channels under all the windows."""
    own = a.cast(real_type(op.dtype)).arrange("ngqc").merged("n", "g")
    image = planes(op, b)
    centres = (
        _x_first(op, centres).expand({"n": op.batch, "g": op.groups, "q": op.points, "i": op.rank}).merged("n", "g")
    )
    shifts = np.array(list(itertools.product(*ranges(op))))[:, ::-1]
    if are_known(*op.size) and math.prod(op.size) <= len(shifts) * op.channels:
        costs = in_pairs(own.times(image.merged(*op.pixels)), op.size, centres, shifts, op.pad_mode)
    else:
        costs = (sampling.read_at(image, centres, op.pad_mode, shifts) * own).sum("c")
    costs = costs.arrange("nkq").reshape(op.output.axes)
    return costs * (1 / op.channels) if op.normalize else costs


def in_pairs(pairs: Value, size: Any, centres: Value, shifts: np.ndarray, pad_mode: str) -> Value:
    """Read each query's products with all pixels around its centre. The result has the axes n, q and k."""
    queries = {name: centres.axes[name] for name in "nq"}
    count = math.prod(queries.values())
    images = pairs.reshape({"n": count, "c": 1} | {f"x{i}": extent for i, extent in enumerate(size)})
    centres = centres.reshape({"n": count, "k": 1, "q": 1, "i": len(size)})
    return sampling.read_at(images, centres, pad_mode, shifts).reshape(queries | {"k": len(shifts)})


def ranges(op: Any) -> list[range]:
    return [range(first, first + step * count, step) for first, step, count in op.shifts]


def planes(op: Any, image: Value) -> Value:
    return image.cast(real_type(op.dtype)).arrange(["n", "g", "c", *op.pixels]).merged("n", "g")


def by_groups(op: Any, x: Value) -> Value:
    """Give the groups their own axis again."""
    _, *others = x.axes.items()
    return x.reshape({"n": op.batch, "g": op.groups} | dict(others))


def _x_first(op: Any, positions: Value) -> Value:
    """The coordinates in the other order, and along the last axis."""
    positions = positions.cast(op.position_type)
    if op.rank > 1:
        positions = positions.take("i", positions.size(0).constant(np.arange(op.rank)[::-1], "i"))
    return positions.arrange([*(name for name in positions.axes if name != "i"), "i"])
