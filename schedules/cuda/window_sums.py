"""Separable windows on a GPU. A block keeps each stage of its tile in shared memory, and sums along one axis after
another."""

import math
from collections.abc import Sequence

from tvmpatch.core.geometry import Axis
from tvmpatch.ops.parts import window_sums
from tvmpatch.ops.parts.roles import Role
from tvmpatch.ops.parts.windowed import Shifts

from ..correlation import window_stages
from ..space import Loop, Space, ceil_div, even_tile
from .common import Tile, are_enough, block_each, grown, real_size, spread
from .hardware import SHARED_BYTES, WARP


def compare_then_sum(space: Space) -> None:
    """A thread compares one pixel at a few shifts, straight from the images, and the block then sums the windows. The
    work no longer grows with a window's area."""
    op = space.op
    threads = space.choose("threads", 256, [128, 512])
    extents = op.layout("gso")
    shifts = f"s{len(op.axes) - 1}"
    tile = _least_tile(op) | {shifts: 1}

    def fits(tile: Tile) -> bool:
        return _nbytes(op, tile) <= SHARED_BYTES and are_enough(space, tile, extents)

    times = space.choose("task_windows", 4, [2, 8])
    windows = [(f"o{i}", max(times * axis.extent // axis.stride, 8)) for i, axis in enumerate(op.axes)]
    steps = [(shifts, 2), *reversed(windows), (shifts, space.choose("shifts", 8, [2, 4])), (windows[-1][0], 256)]
    block, inner = block_each(space, space.loops("out"), grown(tile, extents, steps, fits), threads)
    for stage in space.with_role(Role.PADDED, Role.SHIFTED):
        space.sch.compute_inline(stage)
    _place_sums(space, spread(space, list(inner.values()), threads, 4), block, threads)
    hold_in_shared(space, "compared", "sums", block, threads)


def comparisons_fit(space: Space) -> bool:
    """Whether a cost volume's tile of one shift fits in shared memory, and is not mostly halo."""
    return _nbytes(space.op, _least_tile(space.op)) <= SHARED_BYTES


def weights_fit(space: Space) -> bool:
    """Whether the weights of one shift, for a few warps of `aggregate`, leave half of shared memory for the values."""
    op = space.op
    pixels = [1, 4, WARP][-len(op.axes) :] if len(op.axes) > 1 else [4 * WARP]
    return elements(spreading(op), pixels) * real_size(op) <= SHARED_BYTES // 2


def spreading(op: Shifts) -> list[Axis]:
    """The windows over which `aggregate` spreads its weights. There is one at every pixel."""
    return [axis._replace(stride=1) for axis in op.axes]


def elements(axes: Sequence[Axis], windows: Sequence[int]) -> int:
    """A bound on the elements that the stages before the last hold, for so many windows."""
    sizes = [(count - 1) * axis.stride + axis.extent for count, axis in zip(windows, axes)]
    total = 0
    for i, axis in enumerate(axes):
        if axis.kernel > 1 or axis.stride > 1:
            stages = 2 if axis.kernel >= window_sums.LONG else 1
            total += stages * math.prod(sizes)
        sizes[i] = windows[i]
    return total


def place_with_reader(space: Space, stage: str, loop: Loop, threads: int) -> None:
    """Place the windows' sums in shared memory, with the `stage` that reads the last of them."""
    _place_sums(space, spread(space, list(space.place(stage, loop, "shared").values()), threads, 4), loop, threads)


def hold_in_shared(space: Space, stage: str, sums: str, loop: Loop, threads: int) -> None:
    """Place a stage in shared memory, and the reduction that it holds in registers."""
    thread = spread(space, list(space.hold(stage, loop, "shared").values()), threads, 8)
    space.accumulate(sums, thread, space.summed(sums), 8)


def _place_sums(space: Space, thread: Loop, loop: Loop, threads: int) -> None:
    """The last sum is done by the `thread` that needs it. The others are held in shared memory at `loop`."""
    *earlier, last = window_stages(space)
    space.sch.compute_inline(last)
    space.accumulate(space.parts_of(last)[0], thread, ["k"], 16)
    for stage in reversed(earlier):
        hold_in_shared(space, stage, space.parts_of(stage)[0], loop, threads)


def _least_tile(op: Shifts) -> Tile:
    sizes = [ceil_div(axis.extent, 4 * axis.stride) for axis in op.axes]
    sizes[-1] = max(sizes[-1], WARP // op.axes[-1].stride)
    return {name: even_tile(extent, size) for (name, extent), size in zip(op.along("o").items(), sizes)}


def _nbytes(op: Shifts, tile: Tile) -> int:
    count = elements(op.axes, [tile[name] for name in op.along("o")]) * tile.get(f"s{len(op.axes) - 1}", 1)
    return count * real_size(op)
