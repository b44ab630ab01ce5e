"""`extract` and `combine`, an axis at a time."""

import functools
from typing import Any

import numpy as np

from ...core.dtypes import DTYPES, real_type
from ...core.geometry import Axis, Dim, positive
from .values import WIDER, Value, join, stack, total

MOST_SLICES = 8  # Slices are faster than one gather, but each is a node.


def extract(op: Any, image: Value, *weights: Value) -> Value:
    if op.weights or op.reduce == "mean":
        raise ValueError("ONNX cannot hold the gradient of a combine with weights or with reduce='mean'")
    x = image.cast(WIDER.get(op.dtype, op.dtype))
    spans = {f"x{i}": (-axis.before, _padded_length(op, i)) for i, axis in enumerate(op.axes)}
    if op.pad_mode == "zeros":
        x = x.over(spans, int(op.pad_value) if DTYPES[op.dtype].integral else float(op.pad_value), exact=False)
    for name, (start, length) in spans.items() if op.pad_mode != "zeros" else ():
        before, after = _borders(x, name, x.axes[name], -start, length, op.pad_mode)
        x = join([x.take(name, before), x, x.take(name, after)], name)
    for i in reversed(range(len(op.axes))):
        x = _windows(op, x, i)
    return x


def _by_strides(op: Any, i: int) -> bool:
    """Rather than by single taps, which are slow along a row if far apart, and many nodes if they are many."""
    axis = op.axes[i]
    return axis.dilation == 1 and axis.stride > 4 and axis.kernel > (4 if i == len(op.axes) - 1 else 64)


def _strides(axis: Axis) -> int:
    """How many a window meets."""
    return (axis.extent - 1) // axis.stride + 1


def _padded_length(op: Any, i: int) -> Dim:
    axis = op.axes[i]
    return (axis.windows + _strides(axis) - 1) * axis.stride if _by_strides(op, i) else axis.span


def _borders(like: Value, name: str, size: Dim, before: Dim, length: Dim, mode: str) -> list[Value]:
    """The elements that the padding repeats, before the image and after it."""
    spans = (-before, before), (size, positive(length - before - size))
    return [source(like.count(name, *span), size, mode) for span in spans]


def source(position: Value, size: Dim, mode: str) -> Value:
    """The element that the padding repeats at `position`."""
    if mode == "replicate":
        return position.apply("Max", 0).apply("Min", position.size(size - 1))
    if mode == "symmetric":  # It mirrors about the image's edges, and so repeats the outer pixels.
        wrapped = position.apply("Mod", position.size(2 * size))
        return wrapped.apply("Min", position.size(2 * size - 1) - wrapped)
    period = position.size(size if mode == "circular" else positive(2 * size - 3) + 1)
    wrapped = position.apply("Mod", period)
    return wrapped if mode == "circular" else wrapped.apply("Min", period - wrapped)


def _windows(op: Any, x: Value, i: int) -> Value:
    """Axis xi becomes oi and ki."""
    axis = op.axes[i]
    taps_first = op.order.index("k") < op.order.index("o")
    x = x.renamed(f"x{i}", f"o{i}")
    window = f"o{i}"
    tap = f"k{i}"
    spatial = [place for place, name in enumerate(x.axes) if name[0] in "xok"]
    if (_strides(axis) if _by_strides(op, i) else axis.kernel) > MOST_SLICES:
        places = x.count(window, 0, axis.windows) * axis.stride + x.count(tap, 0, axis.kernel) * axis.dilation
        return x.take(window, places.arrange([tap, window] if taps_first else [window, tap]))
    if not _by_strides(op, i):
        taps = (x.slice(window, t * axis.dilation, axis.windows, axis.stride) for t in range(axis.kernel))
        last = max(place for place, name in enumerate(x.axes) if name[0] in "xo")
        return stack(taps, tap, spatial[0] if taps_first else last + 1)
    axes = list(x.axes.items())
    place = list(x.axes).index(window)
    axes[place : place + 1] = (window, axis.windows + _strides(axis) - 1), (tap, axis.stride)
    x = x.over({window: (0, _padded_length(op, i))}).reshape(dict(axes))
    pieces = [x.slice(window, q, axis.windows) for q in range(_strides(axis))] if _strides(axis) > 1 else [x]
    return join(pieces, tap).over({tap: (0, axis.kernel)})


def combine(op: Any, patches: Value, *table: Value) -> Value:
    integral = DTYPES[op.dtype].integral
    mean = op.reduce == "mean"
    if integral and mean and DTYPES[op.dtype].size == 8 and not op.weights:
        raise ValueError(f"ONNX cannot hold reduce='mean' of {op.dtype} exactly")
    exact = "float64" if mean else "int64"
    x = patches.cast(exact if integral and not op.weights else real_type(op.dtype))
    if op.dtype == "bool":
        x = (x > 0).cast(x.dtype)
    weights = None
    if op.weights:
        weights = table[0].cast(x.dtype) if table else _taper(op, x)

    def times(weights: Value) -> Value:
        """A caller's table may hold zeros, whose terms are left out."""
        return (x * weights).where(weights.apply("Abs") > 0, 0) if table else x * weights

    if not mean:
        return _summed(op, x if weights is None else times(weights))
    x = x * op.headroom if op.headroom < 1 else x
    plain = op.replace(pad_mode="zeros")
    taps = {"n": 1, "c": 1} | op.layout("ko")

    def overlap(weights: Value) -> Value:
        single = _summed(plain.replace(batch=1, channels=1), x.zeros(taps) + weights)
        return single.reshape(op.along("x"))

    if weights is None or table:
        result = _summed(plain, x) / overlap(x.constant(1)).apply("Max", 1)
    if weights is not None:
        if table:  # They may be too small to multiply by.
            magnitude = functools.reduce(Value.sum, weights.axes, weights.apply("Abs"))
            weights = weights / magnitude.apply("Max", np.finfo(x.dtype).tiny)
        shared = overlap(weights)
        result = (_summed(plain, times(weights)) / shared).where(shared.apply("Abs") > 0, result if table else 0)
    if op.headroom < 1:
        largest = float(np.finfo(x.dtype).max)
        restored = (result / op.headroom).apply("Min", largest).apply("Max", -largest)
        return restored.where(result.apply("Abs") < largest, result)
    return result.apply("Round") if integral else result


def _taper(op: Any, like: Value) -> Value:
    lines = []
    for name, taps in op.along("k").items():
        place = (np.arange(taps) + 0.5) / taps
        line = np.sin(np.pi * place) ** 2 if op.weights == "hann" else np.exp(-32 * (place - 0.5) ** 2)
        lines.append(like.constant(line, [name]))
    return functools.reduce(Value.__mul__, lines)


def _summed(op: Any, x: Value) -> Value:
    """The adjoint of `extract`."""
    known = all(type(dim) is int for axis in op.axes for dim in axis[:3]) and op.pad_mode == "zeros"
    if x.dtype == "float32" and x.graph.opset >= 18 and len(op.axes) == 2:  # ONNX Runtime gets other ranks wrong.
        pads = [(a.before, max(a.span - a.before - a.size, 0)) if known else (0, 0) for a in op.axes]
        size = [axis.size if known else axis.span for axis in op.axes]
        window = {"strides": [a.stride for a in op.axes], "dilations": [a.dilation for a in op.axes]}
        columns = x.arrange(op.layout("ncko")).reshape({"n": op.batch, "ck": op.volume("ck"), "o": op.volume("o")})
        axes = op.layout("nc") | dict(zip(op.along("x"), size))
        window["pads"] = [n for side in zip(*pads) for n in side]
        x = columns.col2im(axes, size, list(op.along("k").values()), **window)
        if known:
            return x
    else:
        for i, axis in enumerate(op.axes):
            x = overlap_add(x, i, axis)
    for i, axis in enumerate(op.axes):
        name, padded = f"x{i}", x
        x = padded.over({name: (axis.before, axis.size)})
        if op.pad_mode != "zeros":
            before, after = _borders(x, name, axis.size, axis.before, axis.span, op.pad_mode)
            spans = (0, axis.before), (axis.before + axis.size, after.axes[name])
            x = x.add_at(name, join([before, after], name), join([padded.over({name: span}) for span in spans], name))
    return x


def overlap_add(x: Value, i: int, axis: Axis) -> Value:
    """Axes oi and ki become xi, over the windows' span or a little more. The taps of one stride go together."""
    window = f"o{i}"
    tap = f"k{i}"
    count = _strides(axis)
    together = axis.stride if axis.dilation == 1 else 1
    terms = []
    for first in range(0, axis.kernel, together):
        step, phase = divmod(first * axis.dilation, axis.stride)
        taps = min(together, axis.kernel - first)
        pads = {window: (step, count - 1 - step), tap: (phase, axis.stride - phase - taps)}
        terms.append((x.slice(tap, first, taps) if taps < axis.kernel else x).pad(pads))
    names = [name for name in x.axes if name != tap]
    x = total(terms).arrange([each for name in names for each in ((window, tap) if name == window else (name,))])
    merged = {name: x.axes[name] * axis.stride if name == window else x.axes[name] for name in names}
    return x.reshape(merged).renamed(window, f"x{i}")
