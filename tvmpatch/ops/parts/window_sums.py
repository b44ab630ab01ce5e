"""Sums over windows, along one axis at a time. Nothing is subtracted, so no infinity or large value spoils its
neighbours, as in a running sum."""

import math
from collections.abc import Sequence

from ...core.geometry import Axis, Dim
from .roles import Role
from .stages import Array, Expr, Index, long, stage, summed

LONG = 24  # A window of more taps is a sum of blocks, which its neighbours share.
MOST_PIXELS = 2**20  # A window may span so many, as a tile holds a few windows.


def are_modest(axes: Sequence[Axis]) -> bool:
    return math.prod(axis.extent for axis in axes) <= MOST_PIXELS


def steps(axis: Axis) -> int:
    """The additions for one window along that axis."""
    return _steps(axis, _block(axis))


def window_sums(source: Array, axes: Sequence[Axis]) -> Array:
    """The sum of each window of `source`, whose axes xi span the windows. Stages, for each axis that has windows:
    perhaps `blocksI`, and `boxI`. Each holds a reduction, such as `boxI_sums`."""
    for i, axis in enumerate(axes):
        taps = source
        block = _block(axis)
        if block > 1:
            blocks = Axis(0, axis.span - (block - 1) * axis.dilation, 0, block, 1, axis.dilation)
            source = _along(f"blocks{i}", Role.BLOCK_SUMS, i, blocks, taps, taps, ())
        if axis.kernel > 1 or axis.stride > 1:
            left = range(axis.kernel // block * block * axis.dilation, axis.extent, axis.dilation)
            whole = axis._replace(kernel=axis.kernel // block, dilation=block * axis.dilation)
            source = _along(f"box{i}", Role.WINDOW_SUMS, i, whole, source, taps, left)
    return source


def _steps(axis: Axis, block: int) -> int:
    for_blocks = block * axis.stride if block > 1 else 0
    return axis.kernel // block + axis.kernel % block + for_blocks


def _block(axis: Axis) -> int:
    if axis.kernel < LONG:
        return 1
    sizes = range(1, 2 * math.isqrt(axis.kernel))
    return min(sizes, key=lambda block: _steps(axis, block))


def _along(name: str, role: Role, i: int, axis: Axis, source: Array, taps: Array, left: Sequence[int]) -> Array:
    """A window has `axis.kernel` terms from `source`. If those are blocks, the taps `left` come from `taps`."""
    x = f"x{i}"
    shape: dict[str, Dim] = source.axes | {x: axis.windows}

    def at(index: Index, offset: Dim) -> Index:
        return index | {x: index[x] * axis.stride + long(offset)}

    def term(index: Index) -> Expr:
        return source[at(index, index["k"] * axis.dilation)]

    def with_the_rest(index: Index) -> Expr:
        return sum((taps[at(index, tap)] for tap in left), sums[index])

    sums = summed(f"{name}_sums", shape, {"k": axis.kernel}, term, role=Role.WINDOW_REDUCTION, of=name)
    return stage(name, shape, with_the_rest, role, along=i)
