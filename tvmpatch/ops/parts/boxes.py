"""Sums over windows, along one axis at a time. Nothing is subtracted, so no infinity or large value spoils its
neighbours, as in a running sum."""

import math
from collections.abc import Sequence

from ...core.geometry import Axis, Dim
from .stages import Array, Index, long, stage, summed

LONG = 24  # taps; a longer window is a sum of blocks, which its neighbours share
MOST_PIXELS = 2**20  # that a window may span, as a tile holds a few


def are_modest(axes: Sequence[Axis]) -> bool:
    return math.prod(axis.extent for axis in axes) <= MOST_PIXELS


def steps(axis: Axis) -> int:
    """The additions for one window along that axis."""
    return _steps(axis, _block(axis))


def boxes(source: Array, axes: Sequence[Axis]) -> Array:
    """The sum of each window of `source`, whose axes xi span the windows. Stages, for each axis that has windows:
    perhaps `blocksI`, and `boxI`. Each holds a reduction, such as `boxI_sums`."""
    for i, axis in enumerate(axes):
        taps, block = source, _block(axis)
        if block > 1:
            blocks = Axis(0, axis.span - (block - 1) * axis.dilation, 0, block, 1, axis.dilation)
            source = _along(f"blocks{i}", f"x{i}", blocks, taps, taps, ())
        if axis.kernel > 1 or axis.stride > 1:
            left = range(axis.kernel // block * block * axis.dilation, axis.extent, axis.dilation)
            whole = axis._replace(kernel=axis.kernel // block, dilation=block * axis.dilation)
            source = _along(f"box{i}", f"x{i}", whole, source, taps, left)
    return source


def _steps(axis: Axis, block: int) -> int:
    return axis.kernel // block + axis.kernel % block + block * axis.stride * (block > 1)


def _block(axis: Axis) -> int:
    if axis.kernel < LONG:
        return 1
    sizes = range(1, 2 * math.isqrt(axis.kernel))
    return min(sizes, key=lambda block: _steps(axis, block))


def _along(name: str, x: str, axis: Axis, source: Array, taps: Array, left: Sequence[int]) -> Array:
    """A window has `axis.kernel` terms from `source`. If those are blocks, the taps `left` come from `taps`."""
    shape: dict[str, Dim] = source.axes | {x: axis.windows}

    def at(index: Index, offset: Dim) -> Index:
        return index | {x: index[x] * axis.stride + long(offset)}

    sums = summed(
        f"{name}_sums", shape, {"k": axis.kernel}, lambda index: source[at(index, index["k"] * axis.dilation)]
    )
    return stage(name, shape, lambda index: sum((taps[at(index, tap)] for tap in left), sums[index]))
