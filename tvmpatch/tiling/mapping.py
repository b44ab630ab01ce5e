"""`map_tiles`, and the checks of its arguments."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..api import checks
from ..api.checks import Ints
from ..frontends.libraries import Array, is_tensor
from ..runtime.background import imported
from . import grid, shares
from .grid import Layout, Line
from .job import ERRORS, Job
from .results import by_path
from .stores import Out, Store

VAST = 2**25  # A tile of more pixels is refused if nearly all of it is padding.


def map_tiles(
    function: Callable[[Array], Any],
    x: Array,
    kernel_size: Ints,
    stride: Ints,
    *,
    batch: int = 4,
    weights: Any = "gaussian",
    reduce: str | None = None,
    halo: Ints = 0,
    scale: Any = None,
    mask: Array | None = None,
    pad_mode: str = "zeros",
    pad_value: complex = 0,
    channels_last: bool = False,
    device: Any = None,
    progress: bool = False,
    out: Any = None,
) -> Any:
    """Run `function` on `batch` tiles of `x` at a time, and put its results together.

    Floating-point results are blended by weighted mean, and the others come from the tile that weighs most. `function`
    may change the channels, the type and the scale, and may return several arrays. `x` and `out` may be on disk.
    With a `halo`, a result's size may not tell its `scale`, which must then be given.
    """
    with ERRORS:
        image = Store("x", x).intact()
        layout = _layout(image.shape, kernel_size, stride, checks.flag("channels_last", channels_last))
        lines = _lines(layout.split(image.shape)[2], kernel_size, stride, halo)
        checks.pad_value(pad_mode, pad_value, image.dtype)
        outs = None if out is None else _outs(out, image)
        job = Job(
            function,
            image,
            layout,
            checks.integer("batch", batch),
            shares.checked(weights, lines),
            None if reduce is None else checks.word("reduce", reduce, ("mean", "pick")),
            None if mask is None else _running(Store("mask", mask).intact(), lines),
            (pad_mode, pad_value),
            None if device is None else imported("torch").device(device),
            scale,
            outs,
        )
    with _progress(checks.flag("progress", progress)) as report:
        result = job.run(lines, report)
    return result if out is None else out


def _outs(out: Any, image: Store) -> dict[str, Out]:
    """The arrays in `out`, by their paths in it. None may overlap `x` or another."""
    found: dict[str, Out] = {}
    for path, each in by_path(out).items():
        store = Out(f"out{path}", each).intact()
        store.check_writable(image, list(found.values()))
        found[path] = store
    return found


def _layout(shape: Sequence[int], kernel_size: Ints, stride: Ints, channels_last: bool) -> Layout:
    """Tell the image's batch, channel and spatial axes apart."""
    per_axis: list[Any] = [value for value in (kernel_size, stride) if checks.is_sequence(value)]
    if not per_axis and len(shape) in (2, 3):
        raise ValueError(
            f"x has the shape {shape}, which does not tell its spatial axes: give kernel_size a size for each, "
            f"such as ({kernel_size}, {kernel_size}) for an image or ({kernel_size},) for signals"
        )
    rank = len(per_axis[0]) if per_axis else max(len(shape) - 2, 1)
    if not 1 <= rank <= 3 or not 0 <= len(shape) - rank <= 2:
        raise ValueError(
            f"x must have 1 to 3 spatial axes, one for each size in kernel_size {kernel_size!r}, "
            f"and at most a batch and a channel axis; got the shape {shape}"
        )
    return Layout(channels_last, len(shape) == rank + 2, len(shape) > rank)


def _lines(size: Sequence[int], kernel_size: Ints, stride: Ints, halo: Ints) -> list[Line]:
    """Where the tiles lie along each spatial axis."""
    axes = checks.windows(size, kernel_size=kernel_size, stride=stride, padding="cover", dilation=1)
    halos = checks.integers("halo", halo, len(size), 0)
    if any(axis.stride > axis.kernel - 2 * each for axis, each in zip(axes, halos)):
        limit = f"kernel_size {kernel_size}"
        if any(halos):
            limit += f" less twice the halo {halo}"
        raise ValueError(f"stride must not exceed {limit}, or tiles leave gaps; got {stride}")
    taps = math.prod(a.kernel for a in axes)
    if taps > max(VAST, 64 * math.prod(min(a.size, a.kernel) for a in axes)):
        raise ValueError(
            f"kernel_size {kernel_size} dwarfs the size {tuple(size)}: "
            f"nearly all of a tile's {taps:.1e} pixels would be padding"
        )
    return [Line.over(axis.size, axis.kernel, axis.stride, each) for axis, each in zip(axes, halos)]


def _running(mask: Store, lines: Sequence[Line]) -> np.ndarray | None:
    """Which tiles to run: those where the mask is true somewhere. This gives None if that is all of them."""
    if is_tensor(mask.given) and not mask.frontend.follows_python(mask.given):
        raise TypeError("mask would be frozen into the trace; if it is a constant, pass it as a NumPy array")
    if mask.dtype != "bool":
        raise TypeError(f"mask must have the type bool, got {mask.dtype}")
    size = tuple(line.size for line in lines)
    if mask.shape != size:
        raise ValueError(f"mask must have the image's spatial shape, {size}, got {mask.shape}")
    running = np.zeros([len(line.starts) for line in lines], bool)
    for corner in grid.corners(lines):
        spans = [line.span(tile) for line, tile in zip(lines, corner)]
        inside = tuple(slice(span.start, min(span.stop, extent)) for span, extent in zip(spans, size))
        running[corner] = bool(mask.read(inside).any())
    return None if running.all() else running


@contextlib.contextmanager
def _progress(shown: bool) -> Iterator[Callable[[int, int], None]]:
    if not shown:
        yield lambda done, total: None
        return
    console = imported("rich.console").Console(stderr=True)
    with imported("rich.progress").Progress(console=console, redirect_stdout=False) as bar:
        task = bar.add_task("tiles", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
