"""The baselines of `cost_volume` and `aggregate`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...core.dtypes import DTYPES
from ...frontends.libraries import Array
from . import steps
from .steps import EAGER, Baseline, Step, Way, chain, library, padded, reshaped

BAND = 32  # One matrix product takes so many pixels of a row.


def comparing(op: Any, device: str | None) -> Iterator[Way]:
    """Each sums over the channels for every pixel, and then over the windows along one axis at a time."""
    if op.fill:
        return
    first, second, starts = _operands(op, [(-a.before, a.span) for a in op.axes], 1, device)
    finish = chain(*(_window_sums(op, i, device) for i in range(len(op.axes))), _scaled(op))

    def baseline(compare: Callable[[Array, Array], Array]) -> Baseline:
        return lambda a, b: finish(compare(first(a), second(b)))

    if device:
        yield Way(EAGER, baseline(_shift_by_shift(op, starts, device)), "torch.compile", op.volume("s"))
    if device and op.metric == "dot":
        yield Way(
            "PyTorch banded product", baseline(_banded(op, starts, device)), steps=op.volume("s") // op.axes[-1].shifts
        )
    if device or op.metric == "dot":
        yield steps.view_way(device, baseline(_all_shifts(op, device)))
    else:
        yield steps.view_way(device, baseline(_shift_by_shift(op, starts, device)), op.volume("s"))


def aggregating(op: Any, device: str | None) -> Iterator[Way]:
    per_pixel = all(a.kernel == a.stride == 1 and not a.before and a.size == a.windows for a in op.axes)
    if op.fill or op.metric != "dot" or not per_pixel:
        return
    size = list(op.along("x").values())
    sign = -1 if op.transposed else 1
    _, second, starts = _operands(op, [(0, a.size) for a in op.axes], sign, device)
    flat = chain(steps.typed(op.dtype, op.output.dtype, device), reshaped(op.batch, op.groups, -1, 1, *size))
    places = _places(starts, size)
    finish = chain(_scaled(op))
    if op.transposed:  # Each weight is read where its value is.
        pads = [(each[0] - a.first * sign, max(each) - each[0] + a.first * sign) for each, a in zip(starts, op.axes)]
        flat = chain(flat, _cropped_or_padded(["n", "g", "s", "c", *op.along("x")], pads, device))

    def in_turn(weights: Array, values: Array) -> Array:
        weights = flat(weights)
        values = second(values)
        total = None
        for i, place in enumerate(places):
            weight = weights[:, :, i][place] if op.transposed else weights[:, :, i]
            value = values[place]
            if total is None:
                total = weight * value
            elif device:
                total.addcmul_(weight, value)
            else:
                total = total + weight * value
        return finish(total)

    yield Way(EAGER if device else "NumPy view", in_turn, "torch.compile", len(places))
    if device and not op.transposed:
        shifted = _shifted_view(op, size, device)
        summed = list(range(3, 3 + len(size)))
        shaped = chain(flat, reshaped(op.batch, op.groups, 1, *op.layout("sx").values()))
        yield steps.view_way(
            device, lambda weights, values: finish((shaped(weights) * shifted(second(values))).sum(summed))
        )


def _operands(
    op: Any, spans: list[tuple[int, int]], sign: int, device: str | None
) -> tuple[Baseline, Baseline, list[range]]:
    """How to get each image by group, over a (start, length) per axis, the second with room for its shifts; and where
    in that each shift starts."""
    shifts = [range(sign * a.first, sign * (a.first + a.shifts * a.step), sign * a.step) for a in op.axes]

    def over(spans: list[tuple[int, int]]) -> Baseline:
        pads = [(-start, start + length - a.size) for (start, length), a in zip(spans, op.axes)]
        grouped = reshaped(op.batch, op.groups, -1, *(length for _, length in spans))
        return chain(
            steps.typed(op.dtype, op.output.dtype, device), _cropped_or_padded(list(op.image), pads, device), grouped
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


def _scaled(op: Any) -> Step:
    terms = op.channels // op.groups * op.volume("k")
    return (lambda x: x / terms) if op.normalize else None


def _shifted_view(op: Any, size: list[int], device: str | None) -> Baseline:
    """A view of (N, G, C, *padded) as (N, G, C, *shifts, *size)."""
    lib = library(device)
    falling = [3 + i for i, a in enumerate(op.axes) if a.step < 0]
    slides = [steps.sliding(3 + i, a.shifts, abs(a.step), n, 1, device) for i, (a, n) in enumerate(zip(op.axes, size))]
    return chain(*slides, (lambda x: lib.flip(x, falling)) if falling else None)


def _shift_by_shift(op: Any, starts: list[range], device: str | None) -> Callable[[Array, Array], Array]:
    places = _places(starts, [a.span for a in op.axes])
    stack = library(device).stack
    if op.metric == "dot":
        return lambda a, b: stack([(a * b[place]).sum(2) for place in places], 2)
    return lambda a, b: stack([abs(a - b[place]).sum(2) for place in places], 2)


def _all_shifts(op: Any, device: str | None) -> Callable[[Array, Array], Array]:
    spans = [a.span for a in op.axes]
    shifted = _shifted_view(op, spans, device)
    alone = (op.batch, op.groups, -1, *[1] * len(spans), *spans)
    if not device:
        return lambda a, b: np.einsum("ngc...,ngc...->ng...", a.reshape(alone), shifted(b))
    if op.metric == "dot":
        return lambda a, b: (a.reshape(alone) * shifted(b)).sum(2)
    return lambda a, b: abs(a.reshape(alone) - shifted(b)).sum(2)


def _banded(op: Any, starts: list[range], device: str) -> Callable[[Array, Array], Array]:
    """Pieces of each row times pieces of the shifted rows, of which products only a band is kept."""
    torch = library(device)
    *rows, last = op.axes
    block = min(BAND, last.span)
    reach = max(starts[-1])
    extra = -last.span % block
    places = _places(starts[:-1], [a.span for a in rows])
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


def _window_sums(op: Any, i: int, device: str | None) -> Step:
    a = op.axes[i]
    spans = [each.windows if j < i else each.span for j, each in enumerate(op.axes)]
    if a.kernel == a.stride == 1:
        return None
    if device and a.dilation == 1 and i == len(spans) - 1 and DTYPES[op.output.dtype].kind == "float":
        pool = library(device).nn.functional.avg_pool2d
        window = ((1, a.kernel), (1, a.stride))
        return chain(reshaped(-1, 1, a.span), lambda x: pool(x, *window, divisor_override=1))
    slide = steps.sliding(1 + i, a.windows, a.stride, a.kernel, a.dilation, device)
    return chain(reshaped(-1, *spans), slide, lambda x: x.sum(-1))
