"""The baselines of `extract` and `combine`."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.dtypes import DTYPES
from ...frontends.libraries import Array
from . import steps
from .steps import EAGER, Baseline, Pads, Step, Way, arranged, chain, dense, library, padded, reshaped, window_pads


def extracting(op: Any, device: str | None) -> Iterator[Way]:
    if op.weights or op.reduce != "sum" or op.pad_value != "0":
        return
    copy = library(device).contiguous_format if device else None
    view = chain(padded(op.image, window_pads(op), device, op.pad_mode), _windows(op, op.order, device))
    yield steps.view_way(device, (lambda x: view(x).clone(memory_format=copy)) if device else lambda x: view(x).copy())
    if not device:
        return
    if _has_function(op, device):
        window, pads = _arguments(op)
        unfold = library(device).nn.functional.unfold
        inward = padded(op.image, pads, device, op.pad_mode), arranged(op.image, op.layout("ncx"), device)
        flat = reshaped(op.batch, op.channels, 1, -1) if len(op.axes) == 1 else None
        outward = reshaped(*op.layout("ncko").values()), arranged(op.layout("ncko"), op.layout(op.order), device)
        last = (*outward, dense(device)) if outward[1] else ()
        yield Way(EAGER, chain(*inward, flat, lambda x: unfold(x, *window), *last), "torch.compile")
    index, axis, letters, pads = _index(op, device)
    rows = reshaped(op.batch, -1, op.channels) if op.channels_last else reshaped(op.batch, op.channels, -1)
    taken = padded(op.image, pads, device), rows, lambda x: x.index_select(axis, index)
    outward = reshaped(*op.layout(letters).values()), arranged(op.layout(letters), op.layout(op.order), device)
    yield Way("PyTorch index_select", chain(*taken, *outward, dense(device)))


def combining(op: Any, device: str | None) -> Iterator[Way]:
    mean = op.reduce == "mean"
    if op.weights == "array" or ((mean or op.weights) and (DTYPES[op.dtype].integral or not device)):
        return
    plain = op.replace(dtype=op.output.dtype.replace("uint64", "int64"), pad_mode="zeros" if mean else op.pad_mode)
    window = _taper(op, device) if op.weights else None
    before = steps.typed(op.dtype, plain.dtype, device), None if window is None else lambda x: x * window
    overlap = _overlap(plain, window, device) if mean else None
    for way in _summing(plain, device):
        yield way._replace(baseline=chain(*before, way.baseline, None if overlap is None else lambda x: x / overlap))


def _summing(op: Any, device: str | None) -> Iterator[Way]:
    fewer = min("k", "o", key=op.volume)
    yield steps.view_way(device, _add_views(op, fewer, device), op.volume(fewer))
    if not device:
        return
    if _has_function(op, device):
        window, pads = _arguments(op)
        fold = library(device).nn.functional.fold
        size = [1, *_padded_size(op, pads)][-2:]
        inward = arranged(op.layout(op.order), op.layout("ncko"), device), reshaped(op.batch, -1, op.volume("o"))
        outward = (lambda x: x[:, :, 0]) if len(op.axes) == 1 else None, arranged(op.layout("ncx"), op.image, device)
        folded = chain(*inward, lambda x: fold(x, size, *window), *outward, _unpadded(op, pads, device))
        yield Way(EAGER, folded, "torch.compile")
    yield Way("PyTorch index_add_", _index_add(op, device))


def _windows(op: Any, order: str, device: str | None) -> Step:
    """A function from the padded image to a view of its windows."""
    names = [name.replace("x", "o") for name in op.image]
    slides = [
        steps.sliding(names.index(f"o{i}"), a.windows, a.stride, a.kernel, a.dilation, device)
        for i, a in enumerate(op.axes)
    ]
    return chain(*slides, arranged([*names, *op.along("k")], op.layout(order), device))


def _has_function(op: Any, device: str) -> bool:
    return len(op.axes) <= 2 and getattr(library(device), op.dtype).is_floating_point


def _arguments(op: Any) -> tuple[list[list[int]], Pads]:
    """The arguments of `unfold` and `fold`, and the padding that they cannot express."""
    alike = all((a.size + 2 * a.before - a.extent) // a.stride + 1 == a.windows for a in op.axes)
    own = alike and op.pad_mode == "zeros"
    axes = [(1, 1, 0, 1), *((a.kernel, a.dilation, a.before * own, a.stride) for a in op.axes)][-2:]
    return list(map(list, zip(*axes))), [(0, 0)] * len(op.axes) if own else window_pads(op)


def _padded_size(op: Any, pads: Pads) -> list[int]:
    return [axis.size + sum(pad) for axis, pad in zip(op.axes, pads)]


def _padded_shape(op: Any, pads: Pads) -> list[int]:
    return list((op.image | dict(zip(op.along("x"), _padded_size(op, pads)))).values())


def _unpadded(op: Any, pads: Pads, device: str | None) -> Step:
    """The adjoint of the padding."""
    spans = [slice(before, before + axis.size) for (before, _), axis in zip(pads, op.axes)]
    if op.pad_mode == "zeros" or not any(map(any, pads)):
        inside = steps.sliced(op.image, spans)
        return chain((lambda x: x[inside]) if any(map(any, pads)) else None, dense(device))

    def along(i: int) -> Step:
        axis = list(op.image).index(f"x{i}")
        lib = library(device)
        sources = np.pad(np.arange(op.axes[i].size), pads[i], steps.NUMPY_MODES[op.pad_mode])
        border = np.delete(np.arange(len(sources)), spans[i])
        border, sources = (lib.asarray(each, device=device) for each in (border, sources[border]))
        before: Any = (slice(None),) * axis

        def add(x: Array) -> Array:
            if device:
                return x[(*before, spans[i])].index_add(axis, sources, x.index_select(axis, border))
            inner = x[(*before, spans[i])].copy()
            np.add.at(inner, (*before, sources), x.take(border, axis))
            return inner

        return add

    return chain(*map(along, range(len(op.axes))), dense(device))


def _add_views(op: Any, letter: str, device: str | None) -> Baseline:
    """A loop over the taps, "k", or over the windows, "o"."""
    other = "ko".replace(letter, "")
    lib = library(device)
    shape = _padded_shape(op, window_pads(op))
    order = letter + (f"n{other}c" if op.channels_last else f"nc{other}")
    spans = []
    for a in op.axes:
        move, step, count = (a.dilation, a.stride, a.windows) if letter == "k" else (a.stride, a.dilation, a.kernel)
        spans.append(
            [slice(i * move, i * move + (count - 1) * step + 1, step) for i in range(a.kernel + a.windows - count)]
        )
    pieces = itertools.product(*map(range, op.along(letter).values()))
    places = list(
        itertools.islice(zip(pieces, (steps.sliced(op.image, each) for each in itertools.product(*spans))), 2**16)
    )

    def add(patches: Array) -> Array:
        total = lib.zeros(shape, dtype=patches.dtype, device=patches.device)
        for piece, place in places:
            view = total[place]
            view += patches[piece]
        return total

    return chain(arranged(op.layout(op.order), op.layout(order), device), add, _unpadded(op, window_pads(op), device))


def _index(op: Any, device: str) -> tuple[Array, int, str, Pads]:
    """The pixel that each tap of each window reads; the axis, and the order, to use that in; and the zeros to add."""
    pads = window_pads(op) if op.pad_mode == "zeros" else [(0, 0)] * len(op.axes)
    size = _padded_size(op, pads)
    plane = op.replace(batch=1, channels=1, channels_last=False)
    pixels = "".join(letter for letter in op.order if letter in "ko")
    repeated = None if op.pad_mode == "zeros" else padded(plane.image, window_pads(op), None, op.pad_mode)
    index = chain(repeated, _windows(plane, f"nc{pixels}", None))(np.arange(math.prod(size)).reshape(1, 1, *size))
    axis, letters = (1, f"n{pixels}c") if op.channels_last else (2, f"nc{pixels}")
    return library(device).asarray(index.flatten(), device=device), axis, letters, pads


def _index_add(op: Any, device: str) -> Baseline:
    index, axis, letters, pads = _index(op, device)
    shape = _padded_shape(op, pads)
    last = axis + len(op.axes) - 1

    def add(terms: Array) -> Array:
        total = terms.new_zeros(shape)
        total.flatten(axis, last).index_add_(axis, index, terms.flatten(axis, last + len(op.axes)))
        return total

    return chain(arranged(op.layout(op.order), op.layout(letters), device), add, _unpadded(op, pads, device))


def _taper(op: Any, device: str | None) -> Array:
    window = np.ones(())
    for name, extent in op.layout(op.order).items():
        place = (np.arange(extent) + 0.5) / extent
        line = np.sin(np.pi * place) ** 2 if op.weights == "hann" else np.exp(-32 * (place - 0.5) ** 2)
        window = np.multiply.outer(window, line if name[0] == "k" else np.ones(1))
    torch = library(device)
    return torch.asarray(window, dtype=getattr(torch, op.dtype), device=device)


def _overlap(op: Any, window: Array | None, device: Any) -> Array:
    """What a mean divides by, which a user would keep."""
    single = op.replace(batch=1, channels=1)
    torch = library(device)
    ones = torch.ones(single.inputs[0].shape, dtype=getattr(torch, op.dtype), device=device)
    total = _index_add(single, device)(ones if window is None else ones * window)
    return total.where(total != 0, 1)
