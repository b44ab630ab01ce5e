"""Separable windows. A block keeps each stage of its tile in shared memory, and sums along one axis after another."""

import math
from collections.abc import Sequence

from tvmpatch.core.geometry import Axis
from tvmpatch.ops.parts import boxes
from tvmpatch.ops.parts.windowed import Shifts

from ..space import Loop, Space, even_tile
from .common import SHARED_BYTES, WARP, Tile, are_enough, block_each, grown, real_size, spread


def separable(space: Space) -> None:
    """The cost volume. A thread compares one pixel at a few shifts, straight from the images."""
    w, threads = space.op, space.choose("threads", 256, [128, 512])
    extents, shifts = w.layout("gso"), f"s{len(w.axes) - 1}"
    tile = _least_tile(w) | {shifts: 1}

    def fits(tile: Tile) -> bool:
        return _nbytes(w, tile) <= SHARED_BYTES and are_enough(space, tile, extents)

    times = space.choose("task_windows", 4, [2, 8])
    windows = [(f"o{i}", max(times * axis.extent // axis.stride, 8)) for i, axis in enumerate(w.axes)]
    steps = [(shifts, 2), *reversed(windows), (shifts, space.choose("shifts", 8, [2, 4])), (windows[-1][0], 256)]
    block, inner = block_each(space, space.loops("out"), grown(tile, extents, steps, fits), threads)
    for stage in ("first", "second"):
        space.sch.compute_inline(stage)
    _boxes(space, spread(space, [*inner.values()], threads, 4), block, threads)
    hold(space, "compared", "sums", block, threads)


def applies(w: Shifts) -> bool:
    """Whether a tile of one shift fits in shared memory, and is not mostly halo."""
    if w.name == "cost_volume":
        return _nbytes(w, _least_tile(w)) <= SHARED_BYTES
    pixels = [1, 4, WARP][-len(w.axes) :] if len(w.axes) > 1 else [4 * WARP]
    return elements(spreading(w), pixels) * real_size(w) <= SHARED_BYTES // 2


def spreading(w: Shifts) -> list[Axis]:
    """The boxes of an `aggregate`."""
    return [axis._replace(stride=1) for axis in w.axes]


def elements(axes: Sequence[Axis], windows: Sequence[int]) -> int:
    """A bound on those that the stages before the last hold, for so many windows."""
    sizes, total = [(count - 1) * axis.stride + axis.extent for count, axis in zip(windows, axes)], 0
    for i, axis in enumerate(axes):
        if axis.kernel > 1 or axis.stride > 1:
            total += math.prod(sizes) * (1 + (axis.kernel >= boxes.LONG))
        sizes[i] = windows[i]
    return total


def in_shared(space: Space, stage: str, loop: Loop, threads: int) -> None:
    """Place the boxes, and the `stage` that holds the last."""
    _boxes(space, spread(space, [*space.place(stage, loop, "shared").values()], threads, 4), loop, threads)


def hold(space: Space, stage: str, sums: str, loop: Loop, threads: int) -> None:
    """Place a stage in shared memory, and the reduction that it holds in registers."""
    thread = spread(space, [*space.hold(stage, loop, "shared").values()], threads, 8)
    space.accumulate(sums, thread, space.summed(sums), 8)


def _boxes(space: Space, thread: Loop, loop: Loop, threads: int) -> None:
    """The last is summed by the `thread` that needs it."""
    *earlier, last = space.stages(*(f"{name}{i}" for i in range(3) for name in ("blocks", "box")))
    space.sch.compute_inline(last)
    space.accumulate(f"{last}_sums", thread, ["k"], 16)
    for stage in reversed(earlier):
        hold(space, stage, f"{stage}_sums", loop, threads)


def _least_tile(w: Shifts) -> Tile:
    sizes = [-(-axis.extent // axis.stride // 4) for axis in w.axes]
    sizes[-1] = max(sizes[-1], WARP // w.axes[-1].stride)
    return {name: even_tile(extent, size) for (name, extent), size in zip(w.along("o").items(), sizes)}


def _nbytes(w: Shifts, tile: Tile) -> int:
    count = elements(w.axes, [tile[name] for name in w.along("o")]) * tile.get(f"s{len(w.axes) - 1}", 1)
    return count * real_size(w)
