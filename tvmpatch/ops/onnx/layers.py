"""The layers' operators, as `sample` or `lookup` on each level."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.dtypes import real_type
from . import moving
from .values import Value, join, stack, total


def deformable_attention(op: Any, image: Value, weights: Value, coordinates: Value) -> Value:
    if not op.shapes:
        raise ValueError("ONNX needs the levels' shapes as sizes")
    return total(_attended_levels(op, image, weights.cast(real_type(op.dtype)), coordinates.cast(op.position_type)))


def _attended_levels(op: Any, image: Value, weights: Value, coordinates: Value) -> Iterator[Value]:
    pixel, tap = 0, 0
    for number, (shape, count) in enumerate(zip(op.shapes, op.counts), 1):
        # The last level takes all that is left, so its reshape fails if the shapes do not add up.
        pixels = image.slice("x0", pixel, math.prod(shape)) if number < len(op.counts) else image.rest("x0", pixel)
        level = op.become("sample", size=tuple(shape), taps=count, precision=op.position_type)
        own = coordinates.slice("k", tap, count)
        along = (own.take("i", own.size(1 - i)) * own.size(shape[i]).cast(own.dtype) - 0.5 for i in range(2))
        yield moving.sample(
            level, pixels.reshape(level.inputs[0].axes), weights.slice("k", tap, count), stack(along, "i", 0)
        )
        pixel = pixel + math.prod(shape)
        tap = tap + count


def deformable_columns(op: Any, image: Value, *others: Value) -> Value:
    *weights, offsets = others
    queries = offsets.count("q", 0, op.points)
    width = offsets.size(op.width)
    windows = (queries / width + queries.size(op.first_row), queries.apply("Mod", width))
    taps = np.divmod(np.arange(op.taps), op.window[1][0])
    starts = [
        window * stride + window.constant(tap * dilation - padding, ["k"])
        for window, tap, (_, stride, padding, dilation) in zip(windows, taps, op.window)
    ]
    positions = offsets.cast(op.position_type) + stack(starts, "i", 0).cast(op.position_type)
    weights = [each.cast(real_type(op.dtype)) for each in weights]
    return moving.sample(op.become("sample", precision=op.position_type), image, *weights, positions)


def pyramid(op: Any, image: Value) -> Value:
    levels = [image.cast(real_type(op.dtype)) * op.scale]
    pooled = [f"x{i}" for i in range(len(op.size))]
    while len(levels) < op.levels:
        level = levels[-1]
        for name in pooled:
            level = total(level.slice(name, start, level.axes[name] // 2, 2) * 0.5 for start in (0, 1))
        levels.append(level)
    leading = {name: image.axes[name] for name in "ncr"}
    return join([each.reshape(leading | {"p": math.prod(map(each.axes.get, pooled))}) for each in levels], "p")


def pyramid_lookup(op: Any, *inputs: Value) -> Value:
    """Each pyramid is an image of its own: a row's, or with stored pairs a query's."""
    *features, coordinates = inputs
    has_pairs = len(features) == 1
    if has_pairs:
        batch, points = op.batch * op.points, 1
    else:
        batch = op.batch * op.pyramids
        points = op.width if op.rank == 1 else op.points
    centres = stack((coordinates.take("i", coordinates.size(op.component(i))) for i in range(op.rank)), "i", 2)
    centres = centres.cast(op.position_type).reshape({"n": batch, "q": points, "i": op.rank})
    whole = features[-1].reshape({"n": batch, "x0": op.length, "g": 1, "c": op.channels})
    own = whole.constant(1) if has_pairs else features[0].reshape({"n": batch, "q": points, "g": 1, "c": op.channels})

    costs, start = [], 0
    for number in range(op.levels):
        size = tuple(extent // 2**number for extent in op.size)
        level = op.become(
            "lookup", batch=batch, points=points, size=size, precision=op.position_type, channels_last=True
        )
        image = whole.slice("x0", start, math.prod(size)).reshape(level.inputs[1].axes)
        costs.append(moving.lookup(level, own, image, centres * 0.5**number).arrange(["n", "q", "g", *op.counts]))
        start += math.prod(size)
    return stack(costs, "k", 3).reshape({"n": op.batch, "q": op.points, "g": 1, "k": op.levels, **op.counts})
