"""The peers of `extract` and `combine`."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.dtypes import DTYPES
from ...frontends.base import Array
from . import steps
from .steps import EAGER, Pads, Peer, Step, Way, arranged, chain, dense, library, padded, reshaped, window_pads


def extracting(w: Any, device: str | None) -> Iterator[Way]:
    if w.weights or w.reduce != "sum" or w.pad_value != "0":
        return
    copy = library(device).contiguous_format if device else None
    view = chain(padded(w.image, window_pads(w), device, w.pad_mode), _windows(w, w.order, device))
    yield steps.view_way(device, (lambda x: view(x).clone(memory_format=copy)) if device else lambda x: view(x).copy())
    if not device:
        return
    if _has_function(w, device):
        (window, pads), unfold = _arguments(w), library(device).nn.functional.unfold
        inward = padded(w.image, pads, device, w.pad_mode), arranged(w.image, w.layout("ncx"), device)
        flat = reshaped(w.batch, w.channels, 1, -1) if len(w.axes) == 1 else None
        outward = reshaped(*w.layout("ncko").values()), arranged(w.layout("ncko"), w.layout(w.order), device)
        last = (*outward, dense(device)) if outward[1] else ()
        yield Way(EAGER, chain(*inward, flat, lambda x: unfold(x, *window), *last), "torch.compile")
    index, axis, letters, pads = _index(w, device)
    rows = reshaped(w.batch, -1, w.channels) if w.channels_last else reshaped(w.batch, w.channels, -1)
    taken = padded(w.image, pads, device), rows, lambda x: x.index_select(axis, index)
    outward = reshaped(*w.layout(letters).values()), arranged(w.layout(letters), w.layout(w.order), device)
    yield Way("PyTorch index_select", chain(*taken, *outward, dense(device)))


def combining(w: Any, device: str | None) -> Iterator[Way]:
    mean = w.reduce == "mean"
    if w.weights == "array" or ((mean or w.weights) and (DTYPES[w.dtype].integral or not device)):
        return
    plain = w.replace(dtype=w.output.dtype.replace("uint64", "int64"), pad_mode="zeros" if mean else w.pad_mode)
    window = _taper(w, device) if w.weights else None
    before = steps.typed(w.dtype, plain.dtype, device), None if window is None else lambda x: x * window
    overlap = _overlap(plain, window, device) if mean else None
    for way in _summing(plain, device):
        yield way._replace(peer=chain(*before, way.peer, None if overlap is None else lambda x: x / overlap))


def _summing(w: Any, device: str | None) -> Iterator[Way]:
    fewer = min("k", "o", key=w.volume)
    yield steps.view_way(device, _add_views(w, fewer, device), w.volume(fewer))
    if not device:
        return
    if _has_function(w, device):
        (window, pads), fold = _arguments(w), library(device).nn.functional.fold
        size = [1, *_padded_size(w, pads)][-2:]
        inward = arranged(w.layout(w.order), w.layout("ncko"), device), reshaped(w.batch, -1, w.volume("o"))
        outward = (lambda x: x[:, :, 0]) if len(w.axes) == 1 else None, arranged(w.layout("ncx"), w.image, device)
        folded = chain(*inward, lambda x: fold(x, size, *window), *outward, _unpadded(w, pads, device))
        yield Way(EAGER, folded, "torch.compile")
    yield Way("PyTorch index_add_", _index_add(w, device))


def _windows(w: Any, order: str, device: str | None) -> Step:
    """From the padded image to a view of its windows."""
    names = [name.replace("x", "o") for name in w.image]
    slides = [
        steps.sliding(names.index(f"o{i}"), a.windows, a.stride, a.kernel, a.dilation, device)
        for i, a in enumerate(w.axes)
    ]
    return chain(*slides, arranged([*names, *w.along("k")], w.layout(order), device))


def _has_function(w: Any, device: str) -> bool:
    return len(w.axes) <= 2 and getattr(library(device), w.dtype).is_floating_point


def _arguments(w: Any) -> tuple[list[list[int]], Pads]:
    """Those of `unfold` and `fold`, and the padding that they cannot express."""
    alike = all((a.size + 2 * a.before - a.extent) // a.stride + 1 == a.windows for a in w.axes)
    own = alike and w.pad_mode == "zeros"
    axes = [(1, 1, 0, 1), *((a.kernel, a.dilation, a.before * own, a.stride) for a in w.axes)][-2:]
    return [*map(list, zip(*axes))], [(0, 0)] * len(w.axes) if own else window_pads(w)


def _padded_size(w: Any, pads: Pads) -> list[int]:
    return [axis.size + sum(pad) for axis, pad in zip(w.axes, pads)]


def _padded_shape(w: Any, pads: Pads) -> list[int]:
    return [*(w.image | dict(zip(w.along("x"), _padded_size(w, pads)))).values()]


def _unpadded(w: Any, pads: Pads, device: str | None) -> Step:
    """The adjoint of the padding."""
    spans = [slice(before, before + axis.size) for (before, _), axis in zip(pads, w.axes)]
    if w.pad_mode == "zeros" or not any(map(any, pads)):
        inside = steps.sliced(w.image, spans)
        return chain((lambda x: x[inside]) if any(map(any, pads)) else None, dense(device))

    def along(i: int) -> Step:
        axis, lib = [*w.image].index(f"x{i}"), library(device)
        sources = np.pad(np.arange(w.axes[i].size), pads[i], steps.NUMPY_MODES[w.pad_mode])
        border = np.delete(np.arange(len(sources)), spans[i])
        border, sources = (lib.asarray(each, device=device) for each in (border, sources[border]))
        before: Any = (slice(None),) * axis

        def add(x: Array) -> Array:
            if device:
                return x[(*before, spans[i])].index_add(axis, sources, x.index_select(axis, border))
            np.add.at(inner := x[(*before, spans[i])].copy(), (*before, sources), x.take(border, axis))
            return inner

        return add

    return chain(*map(along, range(len(w.axes))), dense(device))


def _add_views(w: Any, letter: str, device: str | None) -> Peer:
    """A loop over the taps, "k", or over the windows, "o"."""
    other, lib, shape = "ko".replace(letter, ""), library(device), _padded_shape(w, window_pads(w))
    order = letter + (f"n{other}c" if w.channels_last else f"nc{other}")
    spans = []
    for a in w.axes:
        move, step, count = (a.dilation, a.stride, a.windows) if letter == "k" else (a.stride, a.dilation, a.kernel)
        spans.append(
            [slice(i * move, i * move + (count - 1) * step + 1, step) for i in range(a.kernel + a.windows - count)]
        )
    pieces = itertools.product(*map(range, w.along(letter).values()))
    places = [
        *itertools.islice(zip(pieces, (steps.sliced(w.image, each) for each in itertools.product(*spans))), 2**16)
    ]

    def add(patches: Array) -> Array:
        total = lib.zeros(shape, dtype=patches.dtype, device=patches.device)
        for piece, place in places:
            view = total[place]
            view += patches[piece]
        return total

    return chain(arranged(w.layout(w.order), w.layout(order), device), add, _unpadded(w, window_pads(w), device))


def _index(w: Any, device: str) -> tuple[Array, int, str, Pads]:
    """The pixel that each tap of each window reads; the axis, and the order, to use that in; and the zeros to add."""
    pads = window_pads(w) if w.pad_mode == "zeros" else [(0, 0)] * len(w.axes)
    size, plane = _padded_size(w, pads), w.replace(batch=1, channels=1, channels_last=False)
    pixels = "".join(letter for letter in w.order if letter in "ko")
    repeated = None if w.pad_mode == "zeros" else padded(plane.image, window_pads(w), None, w.pad_mode)
    index = chain(repeated, _windows(plane, f"nc{pixels}", None))(np.arange(math.prod(size)).reshape(1, 1, *size))
    axis, letters = (1, f"n{pixels}c") if w.channels_last else (2, f"nc{pixels}")
    return library(device).asarray(index.flatten(), device=device), axis, letters, pads


def _index_add(w: Any, device: str) -> Peer:
    index, axis, letters, pads = _index(w, device)
    shape, last = _padded_shape(w, pads), axis + len(w.axes) - 1

    def add(terms: Array) -> Array:
        total = terms.new_zeros(shape)
        total.flatten(axis, last).index_add_(axis, index, terms.flatten(axis, last + len(w.axes)))
        return total

    return chain(arranged(w.layout(w.order), w.layout(letters), device), add, _unpadded(w, pads, device))


def _taper(w: Any, device: str | None) -> Array:
    window = np.ones(())
    for name, extent in w.layout(w.order).items():
        place = (np.arange(extent) + 0.5) / extent
        line = np.sin(np.pi * place) ** 2 if w.weights == "hann" else np.exp(-32 * (place - 0.5) ** 2)
        window = np.multiply.outer(window, line if name[0] == "k" else np.ones(1))
    torch = library(device)
    return torch.asarray(window, dtype=getattr(torch, w.dtype), device=device)


def _overlap(w: Any, window: Array | None, device: Any) -> Array:
    """What a mean divides by, which a user would keep."""
    single, torch = w.replace(batch=1, channels=1), library(device)
    ones = torch.ones(single.inputs[0].shape, dtype=getattr(torch, w.dtype), device=device)
    total = _index_add(single, device)(ones if window is None else ones * window)
    return total.where(total != 0, 1)
