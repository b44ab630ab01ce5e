"""The separable `cost_volume` on a CPU, for windows that overlap."""

import math

from ..primitives import Aligned, Prefetch
from ..space import Loop, Space, ceil_div, even_tile, sized
from .common import evenly, real_lanes, vectorize
from .hardware import TILE_BYTES
from .tiles import Tiles, pack_inputs
from .window_sums import place_window_sums


def compare_then_sum(space: Space) -> None:
    """A task copies a tile of both images. For a few shifts at a time, it compares them once at every pixel, and then
    sums the windows in the cache. The work no longer grows with a window's area."""
    op = space.op
    sch = space.sch
    lanes = real_lanes(space)
    loops = space.loops("out")
    last = len(op.axes) - 1
    rows = space.choose("rows", 2, [1, 2, 3, 4]) if last else 1
    sizes = _tile(space)
    outer, inner = zip(*(sch.split(loops[f"o{i}"], [None, size]) for i, size in enumerate(sizes)))
    blocks, across = sch.split(loops[f"s{last}"], [None, _shifts_at_once(space, sizes, rows)])
    tasks = [loops["n"], loops["g"], *outer]
    shifts_down = [loops[f"s{i}"] for i in range(last)]
    sch.reorder(*tasks, *shifts_down, blocks, across, *inner)
    if last and not space.choose("shifts_outside", int(_tiles_of_an_image(space, sizes) >= 4), [0, 1]):
        tasks.append(shifts_down[0])  # There would be too few tasks without it.
    space.parallel(*tasks)

    vectorize(space, [inner[-1]], lanes)
    band = evenly(space, inner[-2], 4)[0] if last else across
    ahead = lanes * space.choose("vectors_ahead", 0 if last else 2, [0, 1, 2])
    next_band = space.step(2, f"o{max(last - 1, 0)}", 4)
    space.mark(inner[-1], Prefetch(ahead or next_band))
    place_window_sums(space, inner[-1], band, across)
    columns = _compare(space, blocks, rows)
    pack_inputs(space, Tiles(tasks, blocks, columns, [], 0, _copy_bytes(space, sizes)), lanes)


def _compare(space: Space, shifts: Loop, rows: int) -> Loop:
    """Compare a tile's pixels, with the sums over the channels in registers. This gives the loop along a row."""
    sch = space.sch
    lanes = real_lanes(space)
    last = len(space.op.axes) - 1
    loops = space.place("compared", shifts)
    sch.storage_align("compared", 0, len(loops) - 2, lanes, 0)
    *outer, columns = (loops[name] for name in space.op.along("x"))
    in_registers = [loops[f"s{last}"]]
    if last:
        outer[-1], own_rows = evenly(space, outer[-1], rows)
        in_registers.append(own_rows)
    sch.reorder(*outer, columns, *in_registers)
    vectorize(space, [columns], lanes)
    if space.choose("aligned", int(lanes > 8), [0, 1]):
        space.mark(columns, Aligned())
    space.unroll(*in_registers)
    space.accumulate("sums", columns)
    return columns


def _shifts_at_once(space: Space, sizes: list[int], rows: int) -> int:
    """Their sums must fit the registers, and their comparisons the cache."""
    op = space.op
    in_registers = (space.target.registers - 4) // rows // space.choose("narrower", 1, [2, 4])
    pixels = math.prod((size - 1) * axis.stride + axis.extent for size, axis in zip(sizes, op.axes))
    in_cache = TILE_BYTES * real_lanes(space) // space.target.vector_bytes // pixels
    return even_tile(op.axes[-1].shifts, min(in_registers, 2 * op.channels // op.groups, in_cache))


def _tiles_of_an_image(space: Space, sizes: list[int]) -> int:
    op = space.op
    return op.groups * math.prod(ceil_div(sized(axis.windows), size) for size, axis in zip(sizes, op.axes))


def _tile(space: Space) -> list[int]:
    """A task's windows along each axis. Its halo is work done twice, so a tile is as large as the cache allows."""
    *leading, last = space.op.axes
    narrowest = min(max(ceil_div(ceil_div(2 * last.extent, last.stride), 64) * 64, 64), 1024)
    widths = (512, 256, 128) if last.windows or not leading else (128,)  # A dynamic width may be small.
    shapes = [*((4, width) for width in widths if width > narrowest), (4, narrowest), (2, narrowest)]
    fitting = (shape for shape in shapes if _copy_bytes(space, _sizes(space, *shape)) <= TILE_BYTES)
    height, width = next(fitting, (2 - len(leading) // 2, narrowest))
    height = space.choose("task_windows", height, [1, 2, 4, 8])
    width = space.choose("task_columns", width, [32, 64, 128, 256, 512, 1024])
    return _sizes(space, height, width)


def _sizes(space: Space, height: int, width: int) -> list[int]:
    """An even tile that is about `height` times as high as a window, and at most `width` windows wide."""
    op = space.op
    lanes = real_lanes(space)
    *leading, last = op.axes
    sizes = []
    for axis in leading:
        rows = even_tile(axis.windows or op.size_hint, min(max(height * axis.extent // axis.stride, 2 * height), 256))
        sizes.append(ceil_div(rows, 4) * 4 if rows > 2 else rows)
    columns = last.windows or (op.size_hint if leading else None)
    return [*sizes, even_tile(ceil_div(columns, lanes), width // lanes) * lanes]


def _copy_bytes(space: Space, sizes: list[int]) -> int:
    """The bytes of a tile's copy of the shifted image."""
    op = space.op
    spans = (
        (n - 1) * axis.stride + axis.extent + (axis.shifts - 1) * abs(axis.step) for n, axis in zip(sizes, op.axes)
    )
    return math.prod(spans) * (op.channels // op.groups) * space.target.vector_bytes // real_lanes(space)
