"""What baselines are made of. A step is a function of one array, or None if it has nothing to do.

A `device` of None stands for NumPy.
"""

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...frontends.libraries import Array

Baseline = Callable[..., Array]
Step = Callable[[Array], Array] | None
Pads = Sequence[tuple[int, int]]

EAGER = "PyTorch eager"
NUMPY_MODES: dict[str, Any] = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Way(NamedTuple):
    name: str
    baseline: Baseline
    compiled: str | None = None  # Under torch.compile it has this name.
    steps: int = 1  # Its loop has so many.


def library(device: str | None) -> Any:
    return importlib.import_module("torch" if device else "numpy")


def view_way(device: str | None, baseline: Baseline, steps: int = 1) -> Way:
    return Way("PyTorch view" if device else "NumPy view", baseline, "torch.compile view", steps)


def chain(*steps: Step) -> Baseline:
    kept = [step for step in steps if step]

    def run(x: Array) -> Array:
        for step in kept:
            x = step(x)
        return x

    return kept[0] if len(kept) == 1 else run


def arranged(names: Iterable[str], wanted: Iterable[str], device: str | None) -> Step:
    order = [list(names).index(name) for name in wanted]
    if order == sorted(order):
        return None
    return (lambda x: x.permute(order)) if device else lambda x: x.transpose(order)


def reshaped(*shape: int) -> Step:
    return lambda x: x.reshape(shape)


def dense(device: str | None) -> Step:
    return (lambda x: x.contiguous()) if device else np.ascontiguousarray


def typed(old: str, new: str, device: str | None) -> Step:
    if old == new:
        return None
    dtype = getattr(library(device), new)
    return (lambda x: x.to(dtype)) if device else lambda x: x.astype(dtype)


def padded(names: Iterable[str], pads: Pads, device: str | None, mode: str = "zeros") -> Step:
    """`pads` are for the axes named x0, x1 and x2."""
    every = [pads[int(name[1])] if name[0] == "x" else (0, 0) for name in names]
    if not any(map(any, pads)):
        return None
    if not device:
        return lambda x: np.pad(x, every, NUMPY_MODES[mode])
    pad = library(device).nn.functional.pad
    amounts = [amount for pair in reversed(every if mode == "zeros" else pads) for amount in pair]
    if mode == "zeros":
        return lambda x: pad(x, amounts)
    first = ["n", "c", *(name for name in names if name[0] == "x")]
    return chain(arranged(names, first, device), lambda x: pad(x, amounts, mode), arranged(first, names, device))


def sliced(names: Iterable[str], spans: Iterable[slice]) -> tuple[slice, ...]:
    """The index that takes `spans` of the axes named x0, x1 and x2."""
    along = {f"x{i}": span for i, span in enumerate(spans)}
    return tuple(along.get(name, slice(None)) for name in names)


def sliding(axis: int, count: int, step: int, size: int, dilation: int, device: str | None) -> Step:
    """A view in which `axis` runs over `count` windows, and a new last axis over their taps."""
    extent = (size - 1) * dilation + 1
    before = (slice(None),) * axis
    if not device:
        index: Any = (*before, slice(0, count * step, step), ..., slice(None, None, dilation))
        return lambda x: np.lib.stride_tricks.sliding_window_view(x, extent, axis)[index]

    def view(x: Array) -> Array:
        x = x.unfold(axis, extent, step)
        x = x if x.shape[axis] == count else x.narrow(axis, 0, count)
        return x if dilation == 1 else x[..., ::dilation]

    return view


def window_pads(op: Any) -> list[tuple[int, int]]:
    return [(a.before, max(a.span - a.before - a.size, 0)) for a in op.axes]
