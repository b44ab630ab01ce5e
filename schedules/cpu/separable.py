"""A task copies a tile of both images. For a few shifts at a time, it compares them at every pixel, with the sums over
the channels in registers, and then sums the windows in the cache."""

import math

from ..primitives import Aligned, Prefetch
from ..space import Space, even_tile, sized
from .boxes import boxes
from .common import TILE_BYTES, evenly, real_lanes, vectorize
from .tiles import Tiles, pack_inputs


def separable(space: Space) -> None:
    w, sch, lanes = space.op, space.sch, real_lanes(space)
    loops, last = space.loops("out"), len(w.axes) - 1
    rows = space.choose("rows", 2, [1, 2, 3, 4]) if last else 1
    room = (space.target.registers - 4) // rows // space.choose("narrower", 1, [2, 4])
    sizes, nbytes = _tile(space, lanes)
    pixels = math.prod((size - 1) * axis.stride + axis.extent for size, axis in zip(sizes, w.axes))
    room = min(room, 2 * w.channels // w.groups, TILE_BYTES * lanes // space.target.vector_bytes // pixels)

    outer, inner = zip(*(sch.split(loops[f"o{i}"], [None, size]) for i, size in enumerate(sizes)))
    blocks, across = sch.split(loops[f"s{last}"], [None, even_tile(w.axes[-1].shifts, room)])
    tasks, shifts = [loops["n"], loops["g"], *outer], [*(loops[f"s{i}"] for i in range(last)), blocks]
    sch.reorder(*tasks, *shifts, across, *inner)
    few = w.groups * math.prod(-(-sized(axis.windows) // size) for size, axis in zip(sizes, w.axes)) < 4
    if last and not space.choose("shifts_outside", int(not few), [0, 1]):  # or there would be too few tasks
        tasks.append(shifts.pop(0))
    space.parallel(*tasks)
    vectorize(space, [inner[-1]], lanes)
    band = evenly(space, inner[-2], 4)[0] if last else across
    near = lanes * space.choose("vectors_ahead", 0 if last else 2, [0, 1, 2])
    space.mark(inner[-1], Prefetch(near or space.step(2, f"o{max(last - 1, 0)}", 4)))  # or the next band
    boxes(space, inner[-1], band, across, lanes)

    compared = space.place("compared", blocks)
    sch.storage_align("compared", 0, len(compared) - 2, lanes, 0)
    *leading, columns = (compared[f"x{i}"] for i in range(last + 1))
    leading[-1:], registers = [[each] for each in evenly(space, leading[-1], rows)] if last else [[], []]
    sch.reorder(*leading, columns, compared[f"s{last}"], *registers)
    vectorize(space, [columns], lanes)
    if space.choose("aligned", int(lanes > 8), [0, 1]):
        space.mark(columns, Aligned())
    space.unroll(compared[f"s{last}"], *registers)
    space.accumulate("sums", columns)
    pack_inputs(space, Tiles(tasks, blocks, columns, [], 0, nbytes), lanes)


def _tile(space: Space, lanes: int) -> tuple[list[int], int]:
    """Windows along each axis, and the bytes of their copy of an image. The halo is work done twice, so a tile is as
    large as the cache allows."""
    w = space.op
    *leading, last = w.axes
    columns = last.windows or (w.usual if leading else None)

    def nbytes(sizes: list[int]) -> int:
        spans = ((n - 1) * a.stride + a.extent + (a.shifts - 1) * abs(a.step) for n, a in zip(sizes, w.axes))
        return math.prod(spans) * (w.channels // w.groups) * space.target.vector_bytes // lanes

    def sizes(times: int, width: int) -> list[int]:
        rows = [
            even_tile(a.windows or w.usual, min(max(times * a.extent // a.stride, 2 * times), 256)) for a in leading
        ]
        rows = [-(-count // 4) * 4 if count > 2 else count for count in rows]
        return [*rows, even_tile(columns and -(-columns // lanes), width // lanes) * lanes]

    narrowest = min(max(-(-2 * last.extent // last.stride // 64) * 64, 64), 1024)
    widths = [width for width in (512, 256, 128) if width > narrowest and (last.windows or width == 128 or not leading)]
    options = [*((4, width) for width in widths), (4, narrowest), (2, narrowest)]
    times, width = next(
        (each for each in options if nbytes(sizes(*each)) <= TILE_BYTES), (2 - len(leading) // 2, narrowest)
    )
    chosen = sizes(
        space.choose("task_windows", times, [1, 2, 4, 8]),
        space.choose("task_columns", width, [32, 64, 128, 256, 512, 1024]),
    )
    return chosen, nbytes(chosen)
