"""The peers of `cost_volume` and `aggregate`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...core.dtypes import DTYPES
from ...frontends.base import Array
from . import steps
from .steps import EAGER, Peer, Step, Way, chain, library, padded, reshaped

BAND = 32  # pixels of a row that one matrix product takes


def comparing(w: Any, device: str | None) -> Iterator[Way]:
    """Each sums over the channels for every pixel, and then over the windows along one axis at a time."""
    if w.fill:
        return
    first, second, starts = _operands(w, [(-a.before, a.span) for a in w.axes], 1, device)
    finish = chain(*(_window_sums(w, i, device) for i in range(len(w.axes))), _scaled(w))

    def peer(compare: Callable[[Array, Array], Array]) -> Peer:
        return lambda a, b: finish(compare(first(a), second(b)))

    if device:
        yield Way(EAGER, peer(_shift_by_shift(w, starts, device)), "torch.compile", w.volume("s"))
    if device and w.metric == "dot":
        yield Way("PyTorch banded product", peer(_banded(w, starts, device)), steps=w.volume("s") // w.axes[-1].shifts)
    if device or w.metric == "dot":
        yield steps.view_way(device, peer(_all_shifts(w, device)))
    else:
        yield steps.view_way(device, peer(_shift_by_shift(w, starts, device)), w.volume("s"))


def aggregating(w: Any, device: str | None) -> Iterator[Way]:
    per_pixel = all(a.kernel == a.stride == 1 and not a.before and a.size == a.windows for a in w.axes)
    if w.fill or w.metric != "dot" or not per_pixel:
        return
    size, sign = [*w.along("x").values()], -1 if w.transposed else 1
    _, second, starts = _operands(w, [(0, a.size) for a in w.axes], sign, device)
    flat = chain(steps.typed(w.dtype, w.output.dtype, device), reshaped(w.batch, w.groups, -1, 1, *size))
    places, finish = _places(starts, size), chain(_scaled(w))
    if w.transposed:  # each weight is read where its value is
        pads = [(each[0] - a.first * sign, max(each) - each[0] + a.first * sign) for each, a in zip(starts, w.axes)]
        flat = chain(flat, _cropped_or_padded(["n", "g", "s", "c", *w.along("x")], pads, device))

    def in_turn(weights: Array, values: Array) -> Array:
        weights, values, total = flat(weights), second(values), None
        for i, place in enumerate(places):
            pair = weights[:, :, i][place] if w.transposed else weights[:, :, i], values[place]
            total = (
                pair[0] * pair[1] if total is None else total.addcmul_(*pair) if device else total + pair[0] * pair[1]
            )
        return finish(total)

    yield Way(EAGER if device else "NumPy view", in_turn, "torch.compile", len(places))
    if device and not w.transposed:
        shifted, summed = _shifted_view(w, size, device), [*range(3, 3 + len(size))]
        shaped = chain(flat, reshaped(w.batch, w.groups, 1, *w.layout("sx").values()))
        yield steps.view_way(
            device, lambda weights, values: finish((shaped(weights) * shifted(second(values))).sum(summed))
        )


def _operands(w: Any, spans: list[tuple[int, int]], sign: int, device: str | None) -> tuple[Peer, Peer, list[range]]:
    """How to get each image by group, over a (start, length) per axis, the second with room for its shifts; and where
    in that each shift starts."""
    shifts = [range(sign * a.first, sign * (a.first + a.shifts * a.step), sign * a.step) for a in w.axes]

    def over(spans: list[tuple[int, int]]) -> Peer:
        pads = [(-start, start + length - a.size) for (start, length), a in zip(spans, w.axes)]
        grouped = reshaped(w.batch, w.groups, -1, *(length for _, length in spans))
        return chain(
            steps.typed(w.dtype, w.output.dtype, device), _cropped_or_padded([*w.image], pads, device), grouped
        )

    wider = [(start + min(each), length + max(each) - min(each)) for (start, length), each in zip(spans, shifts)]
    return (
        over(spans),
        over(wider),
        [range(each.start - min(each), each.stop - min(each), each.step) for each in shifts],
    )


def _cropped_or_padded(names: list[str], pads: steps.Pads, device: str | None) -> Step:
    kept = steps.sliced(names, (slice(max(-before, 0), min(after, 0) or None) for before, after in pads))
    added = padded(names, [(max(before, 0), max(after, 0)) for before, after in pads], device)
    return chain(added, lambda x: x[kept]) if min(map(min, pads)) < 0 else added


def _places(starts: list[range], size: list[int]) -> list[tuple[Any, ...]]:
    return [(..., *(slice(s, s + n) for s, n in zip(start, size))) for start in itertools.product(*starts)]


def _scaled(w: Any) -> Step:
    terms = w.channels // w.groups * w.volume("k")
    return (lambda x: x / terms) if w.normalize else None


def _shifted_view(w: Any, size: list[int], device: str | None) -> Peer:
    """From (N, G, C, *padded) to (N, G, C, *shifts, *size)."""
    lib, falling = library(device), [3 + i for i, a in enumerate(w.axes) if a.step < 0]
    slides = [steps.sliding(3 + i, a.shifts, abs(a.step), n, 1, device) for i, (a, n) in enumerate(zip(w.axes, size))]
    return chain(*slides, (lambda x: lib.flip(x, falling)) if falling else None)


def _shift_by_shift(w: Any, starts: list[range], device: str | None) -> Callable[[Array, Array], Array]:
    places, stack = _places(starts, [a.span for a in w.axes]), library(device).stack
    if w.metric == "dot":
        return lambda a, b: stack([(a * b[place]).sum(2) for place in places], 2)
    return lambda a, b: stack([abs(a - b[place]).sum(2) for place in places], 2)


def _all_shifts(w: Any, device: str | None) -> Callable[[Array, Array], Array]:
    spans = [a.span for a in w.axes]
    shifted, alone = _shifted_view(w, spans, device), (w.batch, w.groups, -1, *[1] * len(spans), *spans)
    if not device:
        return lambda a, b: np.einsum("ngc...,ngc...->ng...", a.reshape(alone), shifted(b))
    if w.metric == "dot":
        return lambda a, b: (a.reshape(alone) * shifted(b)).sum(2)
    return lambda a, b: abs(a.reshape(alone) - shifted(b)).sum(2)


def _banded(w: Any, starts: list[range], device: str) -> Callable[[Array, Array], Array]:
    """Pieces of each row times pieces of the shifted rows, of which products only a band is kept."""
    torch, (*rows, last) = library(device), w.axes
    block, reach = min(BAND, last.span), max(starts[-1])
    extra, places = -last.span % block, _places(starts[:-1], [a.span for a in rows])
    places = [(*place[1:], ...) for place in places]

    def compare(a: Array, b: Array) -> Array:
        a, b = (torch.nn.functional.pad(x, (0, extra)) if extra else x for x in (a, b))
        a = a.unflatten(-1, (-1, block)).movedim(2, -1).movedim((0, 1), (-4, -3)).contiguous()
        b = b.unfold(-1, block + reach, block).movedim(2, -2).movedim((0, 1), (-4, -3)).contiguous()
        bands = [(a @ b[place]).flatten(-2).unfold(-1, reach + 1, block + reach + 1) for place in places]
        bands = [each[..., :: abs(last.step)].movedim((-4, -3, -1), (0, 1, 2)) for each in bands]
        costs = torch.stack(bands, 2).flatten(-2)[..., : last.span]
        return costs.flip(3) if last.step < 0 else costs.contiguous()

    return compare


def _window_sums(w: Any, i: int, device: str | None) -> Step:
    a, spans = w.axes[i], [each.windows if j < i else each.span for j, each in enumerate(w.axes)]
    if a.kernel == a.stride == 1:
        return None
    if device and a.dilation == 1 and i == len(spans) - 1 and DTYPES[w.output.dtype].kind == "float":
        pool, window = library(device).nn.functional.avg_pool2d, ((1, a.kernel), (1, a.stride))
        return chain(reshaped(-1, 1, a.span), lambda x: pool(x, *window, divisor_override=1))
    slide = steps.sliding(1 + i, a.windows, a.stride, a.kernel, a.dilation, device)
    return chain(reshaped(-1, *spans), slide, lambda x: x.sum(-1))
