"""`combine` on a GPU. Each thread gathers the terms of a few elements, so there are no atomics.

Where the patches' order is not the image's, one side goes through shared memory.
"""

import math
from collections.abc import Sequence
from typing import Any

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.core.geometry import Axis
from tvmpatch.ops.algorithms import Algorithm

from ..space import Loop, Loops, Space, ceil_div
from .common import Tile, are_enough, block_each, grown, spread, stage_in_shared, thread_each, threads_for
from .extract import is_dense, runs_across_channels
from .hardware import SHARED_BYTES, WARP

MOST_LOADS = 96  # A thread holds all its loads in registers.


def in_image_order(space: Space) -> None:
    """The threads follow the image, and read the patches where they lie. With the taps unrolled, all of a thread's
    loads are in flight at once."""
    sums = _inline_all_but_sums(space)
    most = min(_elements_per_thread(space), _elements_in_flight(space))
    thread = thread_each(space, list(space.loops("out").values()), _threads(space), most)
    _sum_in_registers(space, sums, thread)


def windows_in_shared(space: Space) -> None:
    """The patches are dense along their taps. So a block copies the windows that meet its tile into shared memory, in
    their own order, and its threads gather from there."""
    sums = _inline_all_but_sums(space)
    tile = _tile(space)
    threads = threads_for(_staged(space, tile), _threads(space))
    block, inner = block_each(space, space.loops("out"), tile, threads)
    _cache_windows(space, tile)
    thread = spread(space, list(inner.values()), threads, _elements_per_thread(space))
    _sum_in_registers(space, sums, thread)
    stage_in_shared(space, "patches_shared", block, threads)


def can_stage_windows(space: Space) -> bool:
    """A tile's windows must be known, which needs fixed padding, and only one sum may read them."""
    op = space.op
    if op.fastest_kind != "k" or None in (axis.before for axis in op.axes):
        return False
    dtype = DTYPES[op.dtype]
    sums_halves = op.reduce == "mean" and dtype.integral and dtype.size == 8 and not op.weights
    reads_beyond_tile = op.folds_padding and space.algorithm == Algorithm.DIRECT
    if sums_halves or reads_beyond_tile or not _least_tile_fits(space):
        return False
    # With more windows for each stride, most of a block's would be other blocks' too.
    along = _along(op.axes, _tile(space))
    return math.prod(_windows(axis, pixels) / ceil_div(pixels, axis.stride) for axis, pixels in along) <= 4


def sums_in_shared(space: Space) -> None:
    """The threads follow the patches' order, so that their reads coalesce, and leave their sums in shared memory. From
    there the block stores them in the image's order."""
    sums = _inline_all_but_sums(space)
    tile = _tile(space)
    most = min(2 * _elements_per_thread(space), _elements_in_flight(space))
    _sum_in_registers(space, sums, _by_phase(space, tile, _threads(space), most))


def can_stage_sums(space: Space) -> bool:
    return space.op.fastest_kind != "k" and _least_tile_fits(space)


def staging_pays(space: Space) -> bool:
    """Neighbouring pixels read neighbouring taps only within one stride."""
    return not is_dense(space.op, most_taps=space.op.axes[-1].stride)


def _threads(space: Space) -> int:
    return space.choose("threads", 256, [64, 128, 512])


def _elements_per_thread(space: Space) -> int:
    return space.choose("each", 4 if space.op.folds_padding else 8, [1, 2, 4, 16])


def _elements_in_flight(space: Space) -> int:
    return max(MOST_LOADS // math.prod(axis.taps_per_phase for axis in space.op.axes), 2)


def _inline_all_but_sums(space: Space) -> list[str]:
    """This gives the sums."""
    for stage in space.stages():
        if stage != "out" and not space.summed(stage):
            space.sch.compute_inline(stage)
    return space.stages()[:-1]


def _sum_in_registers(space: Space, sums: list[str], thread: Loop) -> None:
    unroll = space.choose("unroll", 16, [1, 4, 64])
    for stage in reversed(sums):
        if space.attribute(stage, "searches_padding"):  # It goes element by element, so that most can skip it.
            space.accumulate(stage, space.sch.get_loops("out")[-1])
        else:
            space.accumulate(stage, thread, space.summed(stage), unroll)


def _tile(space: Space) -> Tile:
    """A block's elements of the image. It has whole strides, or all of a shorter axis."""
    op = space.op
    extents = _extents_in_strides(space)
    room = _room(space)

    # It first gets whole sectors along both fast axes and twice its halo, then a warp's width, then what fits.
    columns = f"x{len(op.axes) - 1}"
    least, warps = [(columns, 16)], [(columns, 2 * WARP)]
    if runs_across_channels(op):
        least.append(("c", 16))
        warps.append(("c", WARP))
    if op.fastest_kind == "k":
        least += [(f"x{i}", 2 * ((axis.extent - 1) // axis.stride)) for i, axis in enumerate(op.axes)]

    def fits(strides: Tile) -> bool:
        return _shared_bytes(space, strides) <= room and are_enough(space, strides, extents)

    strides = grown(dict.fromkeys(extents, 1), extents, least, lambda each: _shared_bytes(space, each) <= SHARED_BYTES)
    strides = grown(strides, extents, [*warps, *((name, 512) for name in reversed(strides))], fits)
    return _in_pixels(space, strides)


def _room(space: Space) -> int:
    """The bytes of shared memory that a tile grows towards."""
    return space.choose("tile_kib", 24 if space.op.fastest_kind == "k" else 16, [8, 16, 32]) * 1024


def _least_tile_fits(space: Space) -> bool:
    _room(space)  # Tuning records hold this decision even where they turn the tile off, so it is still offered.
    return _shared_bytes(space, dict.fromkeys(_extents_in_strides(space), 1)) <= SHARED_BYTES


def _extents_in_strides(space: Space) -> dict[str, Any]:
    op = space.op
    return {"c": op.channels} | {f"x{i}": ceil_div(axis.size, axis.stride) for i, axis in enumerate(op.axes)}


def _in_pixels(space: Space, strides: Tile) -> Tile:
    op = space.op
    tile = dict(strides)
    for i, axis in enumerate(op.axes):
        tile[f"x{i}"] *= min(axis.stride, axis.size or axis.stride)
    return tile | {"z": 2} if DTYPES[op.dtype].parts == 2 else tile


def _shared_bytes(space: Space, strides: Tile) -> int:
    op = space.op
    tile = _in_pixels(space, strides) | {"z": 1}
    if op.fastest_kind == "k":
        return DTYPES[op.dtype].size * _staged(space, tile)
    return DTYPES[op.output.dtype].size * math.prod(tile.values())


def _along(axes: Sequence[Axis], tile: Tile) -> list[tuple[Axis, int]]:
    return [(axis, tile[f"x{i}"]) for i, axis in enumerate(axes)]


def _windows(axis: Axis, pixels: int) -> int:
    """The most windows that can meet so many pixels, which start at a whole stride."""
    phase = axis.before % axis.stride
    back = (axis.extent - 1 - phase) // axis.stride
    most = (phase + pixels - 1) // axis.stride + back + 1
    return min(most, axis.windows or most)


def _staged(space: Space, tile: Tile) -> int:
    """The elements of the patches that a tile reads."""
    op = space.op
    return tile["c"] * op.volume("k") * math.prod(max(_windows(*each), 1) for each in _along(op.axes, tile))


def _cache_windows(space: Space, tile: Tile) -> None:
    """Have the sums read from a copy in shared memory, and tell TVM which windows one element needs."""
    op, sch = space.op, space.sch

    def spans(index: Loops, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
        found = {name: (at, at + 1) for name, at in index.items()}
        for i, axis in enumerate(op.axes):
            x = index[f"x{i}"] + axis.before
            found[f"o{i}"] = (x - axis.extent) // axis.stride + 1, x // axis.stride + 1
            if _windows(axis, tile[f"x{i}"]) == axis.windows:
                found[f"o{i}"] = x * 0, x * 0 + axis.windows
            found[f"k{i}"] = x * 0, x * 0 + axis.kernel
        return [found[name] for name in [*op.layout(op.order), "z"][: len(shape)]]

    sch.cache_read("sums", space.sources("sums").index("patches"), "shared", [sch.get_sblock("sums")])
    space.reads("sums", "patches_shared", spans)


def _by_phase(space: Space, tile: Tile, threads: int, most: int) -> Loop:
    """An element's phase in the stride says which taps read it. A thread has several phases, and its neighbours have
    the next windows."""
    op = space.op
    sch = space.sch
    names = list(space.loops("out"))
    copy = sch.cache_write("out", 0, "shared")
    threads = threads_for(math.prod(tile.values()), threads)
    block, inner = block_each(space, dict(zip(names, sch.get_loops(copy))), tile, threads)
    spread(space, list(inner.values()), threads)
    loops = space.place("out", block)
    phases: list[Loop] = []
    for i, axis in enumerate(op.axes):
        loops[f"o{i}"], phase = sch.split(loops.pop(f"x{i}"), [None, min(axis.stride, tile[f"x{i}"])])
        phases.insert(0, phase)
    ordered = [loops[name] for name in [*op.layout(op.order), "z"] if name in loops]
    return spread(space, [*phases, *ordered], threads, most)
