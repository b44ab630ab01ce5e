"""`combine` on a CPU, from small windows that each lie in one piece of the patches."""

import math
from collections.abc import Sequence
from typing import Any

from tvmpatch.core.geometry import Axis, kind_of

from ..primitives import DynamicTiles, Overshoots, Prefetch
from ..space import Loop, Loops, Space, ceil_div, even_tile, sized
from .combine import MOST_LOADS, sum_in_registers
from .combine_vectors import Row, loads_per_tap, vectors_for
from .common import real_lanes, tile, transpose, vectorize
from .hardware import MOST_SQUARE_LANES, TILE_BYTES


def tap_planes(space: Space) -> None:
    """A task first transposes the windows that meet its tile into a plane for each tap. Its sums then read those planes
    densely, where a vector of one small window's taps would be mostly idle."""
    op = space.op
    lanes = real_lanes(space)
    space.reads("sums", "tap_planes", lambda index, shape: _windows_read(op, index, shape))
    tasks, rows, columns = _split_into_tasks(space)
    as_planes = op.replace(order="ncko")
    nest = vectors_for(Row(space, as_planes, columns, {}))
    space.sch.reorder(*tasks, *rows, *nest.outer, *nest.vector, *nest.phases)
    space.parallel(*tasks)
    space.mark(tasks[0], DynamicTiles())
    vectorize(space, [*nest.vector, *nest.phases], lanes)
    space.mark(nest.vector[0], Overshoots())
    space.mark(nest.vector[0], Prefetch(lanes * space.choose("stores_ahead", 4, [0, 16])))
    sum_in_registers(space, nest.vector[-1], MOST_LOADS // loads_per_tap(space, nest, as_planes))
    _transpose_windows(space, tasks[-1])


def is_legal(space: Space) -> bool:
    """The windows must be small and overlap, a row must have a vector of them, and the least tile must fit the
    cache."""
    op, last = space.op, space.op.axes[-1]
    if len(op.axes) != 2 or op.channels_last or last.kernel > 7 or sized(last.windows) < 10:
        return False
    if last.dilation != 1 or last.stride > _largest_stride(op):
        return False
    is_bounded = all(axis.before is not None and axis.stride <= 8 for axis in op.axes)
    return is_bounded and 4 * _elements(op, _tile(op, 0)) <= 2 * TILE_BYTES


def _largest_stride(op: Any) -> int:
    """Other algorithms are faster beyond it. One channel's taps are slower for them to read with the other channels'
    in between. With a dynamic size, tiles are too often half empty at a stride above 1."""
    last = op.axes[-1]
    by_order = {"ncok": 1 if 2 < last.kernel < 7 else 0, "nock": 2, "nokc": 3 if op.channels < 8 else 0}
    return min(last.kernel - 1, by_order[op.order], 3 if last.size else 1)


def _split_into_tasks(space: Space) -> tuple[list[Loop], list[Loop], Loop]:
    """This gives the loops over tasks, those over a task's channels and rows, and the one along a row."""
    op = space.op
    loops = space.loops("out")
    sizes = _tile(op, space.choose("turned_kib", 128, [32, 512]) * 256)
    tasks = [loops.pop("n")]
    inner = []
    for name, loop in loops.items():
        outer, within = space.sch.split(loop, [None, sizes[name]])
        tasks.append(outer)
        inner.append(within)
    if op.is_outer("o", "c"):  # With the channels innermost, the next task reads on in the same windows.
        tasks.append(tasks.pop(1))
    space.sch.reorder(*tasks, *inner)
    return tasks, inner[:-1], inner[-1]


def _transpose_windows(space: Space, task: Loop) -> None:
    """Vectors read along a window's piece of the patches, and squares of them are stored along the windows."""
    op, sch = space.op, space.sch
    loops = space.place("tap_planes", task)
    side = min(real_lanes(space), MOST_SQUARE_LANES)
    *windows, along_row = (loops.pop(name) for name in op.along("o"))
    piece = [loops.pop(name) for name in op.inputs[0].axes if name in loops and op.is_outer("o", kind_of(name))]
    sch.reorder(*loops.values(), *windows, along_row, *piece)
    fused = sch.fuse(*piece)
    across, stored = tile(space, along_row, side, exact=True)
    down, read = tile(space, fused, side, exact=True)
    sch.reorder(across, down, read, stored)
    transpose(space, [read], [stored], side)
    space.mark(read, Prefetch(loads=space.choose("pieces_ahead", 1024, [0, 256, 4096])))


def _tile(op: Any, room: int) -> dict[str, int]:
    """A task's tile of the image. It starts at some four times its halo, and grows towards `room` elements of
    patches."""
    channels = {"ncok": 1, "nock": even_tile(op.channels, max(64 // op.volume("k"), 4)), "nokc": op.channels}
    down, across = op.axes
    sizes = {
        "c": channels[op.order],
        "x0": _pixels(down, 4 * (_windows_met(down, 1) - 1), op.size_hint),
        "x1": _pixels(across, 64, op.size_hint, MOST_SQUARE_LANES),
    }
    for name, axis, multiple in (("x1", across, MOST_SQUARE_LANES), ("x0", down, 1)):
        while sizes[name] < sized(axis.size, op.size_hint or 64):
            larger = _pixels(axis, 2 * sizes[name] // axis.stride, None, multiple)
            if larger <= sizes[name] or _elements(op, sizes | {name: larger}) > room:
                break
            sizes[name] = larger
    return sizes


def _pixels(axis: Axis, strides: int, size_hint: int | None, multiple: int = 1) -> int:
    """A tile's length of about so many strides, whose number is a `multiple` of that."""
    in_image = ceil_div(axis.size or size_hint, axis.stride)
    count = even_tile(ceil_div(in_image, multiple), ceil_div(strides, multiple)) * multiple
    return min(count, in_image or count) * axis.stride


def _windows_met(axis: Axis, pixels: int) -> int:
    """A bound on the windows that meet so many neighbouring pixels."""
    return (pixels + axis.extent - 2) // axis.stride + 1


def _elements(op: Any, sizes: dict[str, int]) -> int:
    """The elements of the patches that a tile reads."""
    windows = math.prod(_windows_met(axis, sizes[f"x{i}"]) for i, axis in enumerate(op.axes))
    return sizes["c"] * op.volume("k") * windows


def _windows_read(op: Any, index: Loops, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The part of the planes that one pixel's sum reads, for `Space.reads`."""
    padded = [(index[f"x{i}"] + axis.before, axis) for i, axis in enumerate(op.axes)]
    windows = [((x - axis.extent) // axis.stride + 1, x // axis.stride + 1) for x, axis in padded]
    taps = [(n * 0, n) for n in shape[2 : 2 + len(op.axes)]]
    return [(index["n"], index["n"] + 1), (index["c"], index["c"] + 1), *taps, *windows]
