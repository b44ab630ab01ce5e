"""What people use today: the same results from NumPy and PyTorch. No public function ever calls these."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.op import Op
from ..frontends import arrays
from ..frontends.base import Array
from ..ops import Aggregate, Combine, CostVolume, Extract

Peer = Callable[..., Array]
EAGER = "PyTorch eager"
MOST_COMPILED = 100  # shifts in a loop; torch.compile takes minutes over more


def peers(w: Any, on_gpu: bool = False, with_torch: bool = True) -> dict[str, Peer]:
    """By name; those named NumPy take arrays and the others tensors. Options that the frameworks lack have no peers."""
    if (written := _written(w)) is None or w.output.dtype != w.dtype:
        return {}
    view, eager = written
    found: dict[str, Peer] = {} if on_gpu or w.dtype == "bfloat16" else {"NumPy view": functools.partial(view, w)}
    if not with_torch:
        return found
    import torch

    torch.compiler.reset()
    functions = {"PyTorch view": view} if view is not eager else {}
    if w.products or (len(w.axes) == 2 and getattr(torch, w.dtype).is_floating_point):
        functions[EAGER] = eager
    for name, function in functions.items():
        found[name] = functools.partial(function, w)
        steps = {_add_views: "k", _compare_shifts: "s", _sum_shifts: "s"}.get(function)
        if steps is None or w.volume(steps) <= MOST_COMPILED:
            found["torch.compile" + " view" * (name != EAGER)] = torch.compile(
                found[name], dynamic=False, fullgraph=True
            )
    if view is _add_views:
        found["PyTorch index_add_"] = _index_add(w, "cuda" if on_gpu else "cpu")
    return found


@functools.singledispatch
def _written(w: Op) -> tuple[Peer, Peer] | None:
    """As a strided view, and as PyTorch's users usually write it."""
    return None


@_written.register
def _(w: Extract) -> tuple[Peer, Peer] | None:
    return (_copy_view, _unfold) if _is_usual(w) and w.pad_value == "0" else None


@_written.register
def _(w: Combine) -> tuple[Peer, Peer] | None:
    return (_add_views, _fold) if _is_usual(w) else None


@_written.register
def _(w: CostVolume) -> tuple[Peer, Peer] | None:
    return (_compare_view, _compare_shifts) if _is_per_pixel(w) else None


@_written.register
def _(w: Aggregate) -> tuple[Peer, Peer] | None:
    return (_sum_shifts, _sum_shifts) if _is_per_pixel(w) and w.metric == "dot" and not w.transposed else None


def _is_usual(w: Extract | Combine) -> bool:
    return not w.weights and w.reduce == "sum" and w.pad_mode == "zeros"


def _is_per_pixel(w: CostVolume | Aggregate) -> bool:
    return not w.fill and all(a.kernel == a.stride == 1 and not a.before and a.size == a.windows for a in w.axes)


def _library(x: Array) -> Any:
    return sys.modules["torch"] if arrays.is_tensor(x) else np


def _arranged(x: Array, names: Sequence[str], wanted: Sequence[str]) -> Array:
    order = [list(names).index(name) for name in wanted]
    return x.permute(order) if arrays.is_tensor(x) else x.transpose(order)


def _dense(x: Array) -> Array:
    return x.contiguous() if arrays.is_tensor(x) else np.ascontiguousarray(x)


def _padded(w: Any, x: Array, pads: Sequence[tuple[int, int]]) -> Array:
    if not any(map(any, pads)):
        return x
    every = [pads[int(name[1])] if name[0] == "x" else (0, 0) for name in w.image]
    if arrays.is_tensor(x):
        return _library(x).nn.functional.pad(x, [amount for pair in reversed(every) for amount in pair])
    return np.pad(x, every)


def _window_pads(w: Any) -> list[tuple[int, int]]:
    return [(a.before, max(a.span - a.before - a.size, 0)) for a in w.axes]


def _strided(x: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    return x.as_strided(shape, strides) if arrays.is_tensor(x) else np.lib.stride_tricks.as_strided(x, shape, strides)


def _windows(w: Any, padded: Array, order: str) -> Array:
    strides = dict(zip(w.image, padded.stride() if arrays.is_tensor(padded) else padded.strides))
    for i, axis in enumerate(w.axes):
        strides |= {f"o{i}": strides[f"x{i}"] * axis.stride, f"k{i}": strides[f"x{i}"] * axis.dilation}
    return _strided(padded, list(w.layout(order).values()), [strides[name] for name in w.layout(order)])


def _copy_view(w: Any, x: Array) -> Array:
    view = _windows(w, _padded(w, x, _window_pads(w)), w.order)
    return view.clone(memory_format=_library(x).contiguous_format) if arrays.is_tensor(x) else view.copy()


def _torch_window(w: Any) -> tuple[dict[str, Any], list[tuple[int, int]]]:
    """PyTorch's arguments, and the padding that they cannot express."""
    pads = _window_pads(w)
    symmetric = all((a.size + 2 * a.before - a.extent) // a.stride + 1 == a.windows for a in w.axes)
    window = {name: [getattr(a, name.split("_")[0]) for a in w.axes] for name in ("kernel_size", "stride", "dilation")}
    return (window | {"padding": [a.before for a in w.axes]}, [(0, 0)] * 2) if symmetric else (window, pads)


def _unfold(w: Any, x: Array) -> Array:
    window, pads = _torch_window(w)
    columns = _library(x).nn.functional.unfold(_arranged(_padded(w, x, pads), [*w.image], [*w.layout("ncx")]), **window)
    return _dense(_arranged(columns.view(*w.layout("ncko").values()), [*w.layout("ncko")], [*w.layout(w.order)]))


def _cropped(w: Any, x: Array, pads: Sequence[tuple[int, int]]) -> Array:
    spans = {f"x{i}": slice(before, before + a.size) for i, ((before, _), a) in enumerate(zip(pads, w.axes))}
    return _dense(x[tuple(spans.get(name, slice(None)) for name in w.image)])


def _fold(w: Any, patches: Array) -> Array:
    window, pads = _torch_window(w)
    columns = _arranged(patches, [*w.layout(w.order)], [*w.layout("ncko")]).reshape(w.batch, -1, w.volume("o"))
    image = _library(patches).nn.functional.fold(columns, [a.size + sum(pad) for a, pad in zip(w.axes, pads)], **window)
    return _cropped(w, _arranged(image, [*w.layout("ncx")], [*w.image]), pads)


def _padded_shape(w: Any) -> list[int]:
    return [size + (sum(_window_pads(w)[int(name[1])]) if name[0] == "x" else 0) for name, size in w.image.items()]


def _add_views(w: Any, patches: Array) -> Array:
    total = _library(patches).zeros(_padded_shape(w), dtype=patches.dtype, device=patches.device)
    taps = _arranged(patches, [*w.layout(w.order)], [*w.layout("knoc" if w.channels_last else "knco")])
    for tap in itertools.product(*map(range, w.along("k").values())):
        starts = [t * a.dilation for t, a in zip(tap, w.axes)]
        spans = {
            f"x{i}": slice(s, s + (a.windows - 1) * a.stride + 1, a.stride)
            for i, (s, a) in enumerate(zip(starts, w.axes))
        }
        view = total[tuple(spans.get(name, slice(None)) for name in w.image)]
        view += taps[tap]
    return _cropped(w, total, _window_pads(w))


def _index_add(w: Any, device: str) -> Peer:
    import torch

    shape = _padded_shape(w)
    size = [extent for name, extent in zip(w.image, shape) if name[0] == "x"]
    plane = w.replace(batch=1, channels=1, channels_last=False)
    pixels = "".join(letter for letter in w.order if letter in "ko")
    index = _windows(plane, torch.arange(math.prod(size), device=device).view(1, 1, *size), pixels).flatten()
    letters, axis = (f"n{pixels}c", 1) if w.channels_last else (f"nc{pixels}", 2)

    def add(patches: Array) -> Array:
        terms = _arranged(patches, [*w.layout(w.order)], [*w.layout(letters)]).flatten(axis, axis + 2 * len(size) - 1)
        total = patches.new_zeros(shape)
        total.flatten(axis, axis + len(size) - 1).index_add_(axis, index, terms)
        return _cropped(w, total, _window_pads(w))

    return add


def _shifted(w: Any, x: Array) -> tuple[Array, list[range]]:
    """`x` padded and by group, and where in it each shift starts."""
    shifts = [range(a.first, a.first + a.shifts * a.step, a.step) for a in w.axes]
    pads = [(max(-min(each), 0), max(max(each), 0)) for each in shifts]
    starts = [range(each.start + before, each.stop + before, each.step) for each, (before, _) in zip(shifts, pads)]
    return _grouped(w, _padded(w, x, pads)), starts


def _grouped(w: Any, x: Array) -> Array:
    return x.reshape(w.batch, w.groups, -1, *x.shape[2:])


def _at(w: Any, padded: Array, start: Sequence[int]) -> Array:
    return padded[(..., *(slice(s, s + a.size) for s, a in zip(start, w.axes)))]


def _scaled(w: Any, total: Array) -> Array:
    return total / (w.channels // w.groups) if w.normalize else total


def _compare_shifts(w: Any, a: Array, b: Array) -> Array:
    a, (b, starts) = _grouped(w, a), _shifted(w, b)
    pairs = (_at(w, b, start) for start in itertools.product(*starts))
    return _scaled(
        w, _library(a).stack([(a * each if w.metric == "dot" else abs(a - each)).sum(2) for each in pairs], 2)
    )


def _compare_view(w: Any, a: Array, b: Array) -> Array:
    if any(axis.step < 0 for axis in w.axes) or (w.metric == "l1" and not arrays.is_tensor(a)):
        return _compare_shifts(w, a, b)
    a, (b, starts) = _grouped(w, a), _shifted(w, b)
    b = b[(..., *(slice(each.start, None) for each in starts))]
    strides = b.stride() if arrays.is_tensor(b) else b.strides
    steps = [stride * axis.step for stride, axis in zip(strides[3:], w.axes)]
    view = _strided(b, [*a.shape[:3], *map(len, starts), *a.shape[3:]], [*strides[:3], *steps, *strides[3:]])
    a = a.reshape(*a.shape[:3], *[1] * len(starts), *a.shape[3:])
    if not arrays.is_tensor(a):
        return _scaled(w, np.einsum("ngc...,ngc...->ng...", a, view))
    return _scaled(w, (a * view if w.metric == "dot" else abs(a - view)).sum(2))


def _sum_shifts(w: Any, weights: Array, values: Array) -> Array:
    values, starts = _shifted(w, values)
    weights = weights.reshape(w.batch, w.groups, -1, *w.along("x").values())
    return _scaled(w, sum(weights[:, :, i, None] * _at(w, values, s) for i, s in enumerate(itertools.product(*starts))))
