"""Each thread gathers the terms of a few elements: no atomics, and with the taps unrolled all its loads are in flight.

Where the patches' order is not the image's, one side goes through shared memory. If they are dense along their taps,
a block copies its windows there. Otherwise its threads follow the patches' order, and leave their sums there.
"""

import math
from collections.abc import Sequence
from typing import Any

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.core.geometry import Axis

from ..space import Loop, Loops, Space
from .common import SHARED_BYTES, WARP, Tile, are_enough, block_each, grown, share, spread, thread_each, threads_for
from .extract import is_dense, runs_across_channels

MOST_LOADS = 96  # of a thread, which holds them all in registers


def combine(space: Space) -> None:
    w, sch, threads = space.op, space.sch, space.choose("threads", 256, [64, 128, 512])
    plain = space.algorithm == "direct" and (w.pad_mode == "zeros" or w.reduce == "mean")
    most = space.choose("each", 8 if plain else 4, [1, 2, 4, 16])
    loads = max(MOST_LOADS // math.prod(axis.taps_per_phase for axis in w.axes), 2)
    for stage in space.stages():
        if stage != "out" and not space.summed(stage):
            sch.compute_inline(stage)
    sums, by_taps = space.stages()[:-1], w.fastest[0] == "k"
    # A tile's windows are known where the padding is, and only `sums` reads them from there.
    known = None not in (axis.before for axis in w.axes) and "high" not in sums and (plain or space.algorithm == "rim")
    tile = _tile(space, by_taps) if w.name == "combine" and (known or not by_taps) else None
    if not (tile and space.choose("shared", int(not is_dense(w, "stride")), [0, 1])):
        thread = thread_each(space, [*space.loops("out").values()], threads, min(most, loads))
    elif by_taps:
        threads = threads_for(_staged(space, tile), threads)
        block, inner = block_each(space, space.loops("out"), tile, threads)
        _cache_windows(space, tile)
        thread = spread(space, [*inner.values()], threads, most)
    else:
        thread = _by_phase(space, tile, threads, min(2 * most, loads))

    unroll = space.choose("unroll", 16, [1, 4, 64])
    for stage in reversed(sums):
        if any(name[0] == "m" for name in space.summed(stage)):  # by the element, so that most can skip it
            space.accumulate(stage, sch.get_loops("out")[-1])
        else:
            space.accumulate(stage, thread, space.summed(stage), unroll)
    for stage in space.stages("patches_shared"):
        share(space, stage, block, threads)


def _tile(space: Space, by_taps: bool) -> Tile | None:
    """A block's elements, in whole strides or all of a shorter axis; None if even the fewest overfill shared memory."""
    w, size = space.op, DTYPES[space.op.dtype if by_taps else space.op.output.dtype].size
    extents = {"c": w.channels} | {f"x{i}": a.size and -(-a.size // a.stride) for i, a in enumerate(w.axes)}
    last, room = f"x{len(w.axes) - 1}", space.choose("tile_kib", 24 if by_taps else 16, [8, 16, 32]) * 1024

    def pixels(strides: Tile) -> Tile:
        tile = {f"x{i}": strides[f"x{i}"] * min(a.stride, a.size or a.stride) for i, a in enumerate(w.axes)}
        return strides | tile | ({"z": 2} if DTYPES[w.dtype].parts == 2 else {})

    def nbytes(strides: Tile) -> int:
        tile = pixels(strides) | {"z": 1}
        return size * (_staged(space, tile) if by_taps else math.prod(tile.values()))

    def fits(strides: Tile) -> bool:
        return nbytes(strides) <= room and are_enough(space, strides, extents)

    tile, across = dict.fromkeys(extents, 1), runs_across_channels(w)
    if nbytes(tile) > SHARED_BYTES:
        return None
    halos = [(f"x{i}", 2 * ((axis.extent - 1) // axis.stride)) for i, axis in enumerate(w.axes)] if by_taps else []
    tile = grown(tile, extents, [(last, 16), ("c", 16 * across), *halos], lambda each: nbytes(each) <= SHARED_BYTES)
    steps = [(last, 2 * WARP), ("c", WARP * across), *((name, 512) for name in reversed(tile))]
    tile = grown(tile, extents, steps, fits)
    if by_taps and math.prod(_windows(a, n) / -(-n // a.stride) for a, n in _along(w.axes, pixels(tile))) > 4:
        return None  # most of its windows would be other blocks' too
    return pixels(tile)


def _along(axes: Sequence[Axis], tile: Tile) -> list[tuple[Axis, int]]:
    return [(axis, tile[f"x{i}"]) for i, axis in enumerate(axes)]


def _windows(axis: Axis, pixels: int) -> int:
    """The most that can meet so many pixels, which start at a whole stride."""
    phase = axis.before % axis.stride
    back = (axis.extent - 1 - phase) // axis.stride
    most = (phase + pixels - 1) // axis.stride + back + 1
    return min(most, axis.windows or most)


def _staged(space: Space, tile: Tile) -> int:
    w = space.op
    return tile["c"] * w.volume("k") * math.prod(max(_windows(*each), 1) for each in _along(w.axes, tile))


def _cache_windows(space: Space, tile: Tile) -> None:
    w, sch = space.op, space.sch

    def spans(index: Loops, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
        found = {name: (at, at + 1) for name, at in index.items()}
        for i, axis in enumerate(w.axes):
            x = index[f"x{i}"] + axis.before
            found[f"o{i}"] = (x - axis.extent) // axis.stride + 1, x // axis.stride + 1
            if _windows(axis, tile[f"x{i}"]) == axis.windows:
                found[f"o{i}"] = x * 0, x * 0 + axis.windows
            found[f"k{i}"] = x * 0, x * 0 + axis.kernel
        return [found[name] for name in [*w.layout(w.order), "z"][: len(shape)]]

    reads = [region.source.name for region in sch.get(sch.get_sblock("sums")).reads]
    sch.cache_read("sums", reads.index("patches"), "shared", [sch.get_sblock("sums")])
    space.reads("sums", "patches_shared", spans)


def _by_phase(space: Space, tile: Tile, threads: int, most: int) -> Loop:
    """An element's phase in the stride says which taps read it. A thread has several phases, and its neighbours have
    the next windows."""
    w, sch, names = space.op, space.sch, [*space.loops("out")]
    copy = sch.cache_write("out", 0, "shared")
    threads = threads_for(math.prod(tile.values()), threads)
    block, inner = block_each(space, dict(zip(names, sch.get_loops(copy))), tile, threads)
    spread(space, [*inner.values()], threads)
    loops = space.place("out", block)
    phases: list[Loop] = []
    for i, axis in enumerate(w.axes):
        loops[f"o{i}"], phase = sch.split(loops.pop(f"x{i}"), [None, min(axis.stride, tile[f"x{i}"])])
        phases.insert(0, phase)
    ordered = [loops[name] for name in [*w.layout(w.order), "z"] if name in loops]
    return spread(space, [*phases, *ordered], threads, most)
