"""The layers' operators, in the nodes that their upstream projects export."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.dtypes import real_type
from ...core.geometry import slide
from . import moving, sampling
from .sampling import FAR
from .values import Value, join, stack, total


def grid_sample(op: Any, image: Value, grid: Value) -> Value:
    *leading, width = op.grid_size
    grid = grid.cast(op.position_type).arrange("ngkqi")
    grid = grid.reshape({"n": op.batch, "k": math.prod(leading), "q": width, "i": op.rank})
    found = sampling.read(moving.planes(op, image), grid, op.padding, op.align_corners)
    return found.reshape(op.output.axes)


def flow_splat(op: Any, values: Value, flow: Value) -> Value:
    queries = flow.count("q", 0, op.points)
    width = flow.size(op.size[1])
    pixels = stack([queries.apply("Mod", width), queries / width], "i", 1).cast(op.position_type)
    positions = flow.cast(op.position_type).arrange("ngkqi").merged("n", "g") + pixels
    values = values.cast(real_type(op.dtype)).arrange("ngckq").merged("n", "g")
    return sampling.splat(values, positions, op.size, "zeros").arrange(["n", "g", "c", *op.pixels])


def softsplat(op: Any, epsilon: float, values: Value, *others: Value) -> Value:
    *metric, flow = others
    values = values.cast(real_type(op.dtype)).pad({"c": (0, 1)}, 1)
    if metric:
        weights = metric[0].cast(values.dtype).merged("g", "k")
        values = values * (weights.apply("Exp") if op.exponential else weights)
    sums = flow_splat(op, values, flow)
    last = op.channels - 1
    totals = sums.take("c", sums.size(last))
    if op.guard == "zeroeps":
        totals = totals.constant(1).where(totals.apply("Equal", 0, dtype="bool"), totals)
    else:
        totals = totals.apply("Max" if op.guard == "clipeps" else "Add", epsilon)
    return sums.slice("c", 0, last) / totals


def deformable_attention(op: Any, image: Value, weights: Value, coordinates: Value) -> Value:
    if not op.shapes:
        raise ValueError("ONNX needs the levels' shapes as sizes")
    real = real_type(op.dtype)
    image = image.cast(real).arrange(["n", "g", "c", "x0"]).merged("n", "g")
    weights = weights.cast(real).arrange("ngckq").merged("n", "g")
    grid = (coordinates.cast(op.position_type).clip(-FAR, FAR) * 2 - 1).arrange("ngkqi").merged("n", "g")
    return moving.by_groups(op, total(_attended_levels(op, image, weights, grid)))


def _attended_levels(op: Any, image: Value, weights: Value, grid: Value) -> Iterator[Value]:
    pixel, tap = 0, 0
    for number, ((height, width), count) in enumerate(zip(op.shapes, op.counts), 1):
        # The last level takes all that is left, so its reshape fails if the shapes do not add up.
        level = image.slice("x0", pixel, height * width) if number < len(op.counts) else image.rest("x0", pixel)
        level = level.reshape(image.axes | {"x0": height, "x1": width})
        yield (sampling.read(level, grid.slice("k", tap, count)) * weights.slice("k", tap, count)).sum("k")
        pixel = pixel + height * width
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
    return moving.sample(op, image, *weights, positions)


def deformable_convolution(op: Any, *inputs: Value) -> Value:
    """One `DeformConv` where the opset has it, and otherwise the columns and a matrix product."""
    real = real_type(op.dtype)
    named = dict(zip((buffer.name for buffer in op.inputs), inputs))
    filters = named.pop("filters").cast(real)
    bias = named.pop("bias").cast(real) if op.biased else None
    if filters.graph.opset < 19 or op.position_type != real:
        columns = deformable_columns(op, *named.values())
        terms = {"n": op.batch, "h": op.filter_groups, "d": op.depth * op.taps, "q": op.points}
        products = filters.merged("d", "k").arrange("nhfd").times(columns.reshape(terms))
        return products if bias is None else products + bias

    kernel, strides, pads, dilations = map(list, zip(*op.window))
    rows = slide(op.size[0], kernel[0], strides[0], dilations[0], (pads[0], pads[0])).windows
    windows = {"o0": rows, "o1": op.width}
    image = named["image"].cast(real).arrange(["n", "g", "c", *op.pixels]).merged("g", "c")
    offsets = named["positions"].cast(real).reshape({"n": op.batch, "k": op.groups * op.taps * 2} | windows)
    count = {"f": op.filter_groups * op.filters}
    others = [filters.reshape(count | {"d": op.depth, "k0": kernel[0], "k1": kernel[1]}), offsets]
    if bias is not None:
        others.append(bias.reshape(count))
    elif op.weighted:  # The older exporter cannot leave out an input that another follows.
        others.append(filters.constant(np.zeros(count["f"]), "f"))
    if op.weighted:
        others.append(named["weights"].cast(real).reshape({"n": op.batch, "k": op.groups * op.taps} | windows))
    window = {"kernel_shape": kernel, "strides": strides, "pads": 2 * pads, "dilations": dilations}
    groups = {"group": op.filter_groups, "offset_group": op.groups}
    return image.deform_conv({"n": op.batch} | count | windows, *others, **window, **groups).reshape(op.output.axes)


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
    """Each level is read in the products of all pairs. From features, every lookup asks for the same products, which
    an exporter or a runtime then works out once."""
    *features, coordinates = inputs
    centres = coordinates.cast(op.position_type).slice("i", 0, op.rank).arrange("nqi")
    shifts = np.array(list(itertools.product(*moving.ranges(op))))
    if len(features) == 2:
        batch = op.batch * op.pyramids
        own = features[0].reshape({"n": batch, "q": op.width if op.rank == 1 else op.points, "c": op.channels})
        whole = features[1].reshape({"n": batch, "x0": op.length, "c": op.channels}).arrange(["n", "c", "x0"])

    costs, start = [], 0
    for number in range(op.levels):
        size = [extent // 2**number for extent in op.size]
        if len(features) == 2:
            pairs = own.times(whole.slice("x0", start, math.prod(size)))
        else:
            pairs = features[0].slice("x0", start, math.prod(size))
        costs.append(moving.in_pairs(pairs, size, centres * 0.5**number if number else centres, shifts, "zeros"))
        start += math.prod(size)
    return join(costs, "k").arrange("nkq").reshape(op.output.axes)
