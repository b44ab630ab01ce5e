"""Moving windows over pixels whose channels lie side by side.

A block takes a tile of queries of one group, so that its reads meet in the first-level cache. What is the same for all
channels is worked out once, in shared memory. Then neighbouring threads share a pixel, with 16 bytes of it each. They
add up a dot product by shuffles, and add to an image by vector atomics.
"""

import math
from collections.abc import Sequence
from typing import Any

from tvmpatch.core.dtypes import DTYPES

from ..graph import apart
from ..primitives import AcrossLanes, Atomic, BlockEach, InFlight, Wide
from ..space import Loop, Loops, Space, divisor
from .common import SHARED_BYTES, WARP, real_size
from .corners import in_order, place_points, read_corners, store_corners
from .passes import SECTOR, cleared_first, copy_pass, join, read_own_channels, sources

LINE = 128  # bytes of a line of the cache
MOST_UNROLLED = 12  # taps that a thread has in flight


def suits_rows(op: Any) -> bool:
    """An image whose channels come first is transposed, in a pass of its own. That pays where each pixel is then read
    by many windows, or gets many scattered terms."""
    if (op.ordered and op.scatters) or op.channels < SECTOR // 4 or op.copies_in_vain:
        return False
    images = [each for each in (*op.inputs, *op.results) if "x0" in each.axes]
    if all([*each.axes][-1] == "c" for each in images) or op.name == "lookup":
        return True
    return op.scatters and op.taps > 1


def by_rows(space: Space) -> None:
    op = space.op
    threads = space.choose("threads", 128 if op.channels > 1 else 256, [64, 128, 256])
    for stage in space.stages("values_rows", *_cheap_stages(space)):
        space.sch.compute_inline(stage)
    passes = [stage for stage in space.stages() if stage.endswith("_rows") or "q" not in space.loops(stage)]
    ends = _last_stages(space, passes)
    in_registers = [] if op.scatters else space.stages("sums")
    shared = [stage for stage in space.stages() if stage not in (*passes, *ends, *in_registers)]

    for stage in passes:
        copy_pass(space, stage, threads)
    block, inner = _blocks(space, ends, shared, threads)
    for stage in inner:
        if space.scattered(stage):
            _scatter(space, stage, inner[stage])
        elif "c" in inner[stage]:
            _mix(space, inner[stage])
        else:
            _elements(space, stage, inner[stage], in_registers)
    if space.stages("pixels") and not space.stages("dots"):
        return place_points(space, block)
    for stage in reversed(shared):
        loops = space.hold(stage, block, "shared")
        if space.summed(stage) == ["c"]:
            _dots(space, stage, loops)
        else:
            _elements(space, stage, loops, [stage] if space.summed(stage) else [])


def _cheap_stages(space: Space) -> list[str]:
    """Where the `pixels` are held, few threads need these, and each works them out for itself."""
    return ["corner0", "corner1", "corner2", "shares", "slopes"] if space.stages("pixels") else []


def _last_stages(space: Space, passes: list[str]) -> list[str]:
    """Those that a block leaves in global memory."""
    results = [result.name for result in space.op.results]
    return [each for each in space.stages() if each not in passes and (each in results or space.scattered(each))]


def _blocks(space: Space, ends: list[str], shared: list[str], threads: int) -> tuple[Loop, dict[str, Loops]]:
    """One loop over blocks for all those stages, and the loops of each within a block."""
    op, sch = space.op, space.sch
    # A lookup's levels have nothing in common but their sum, and each has many taps.
    by_level = hasattr(op, "levels") and "k" in space.loops(ends[0])
    outer = [name for name in ("ngk" if by_level else "ng") if name in space.loops(ends[0])]
    # If even one query overfills shared memory, the compiler finds room: see `compiler.cuda.spill`.
    fitting = max(SHARED_BYTES // _bytes_per_query(space, shared, outer), 1)
    queries = space.choose("queries", _usual_queries(space, threads), [8, 16, 32, 64])
    queries = min(queries, 1 << fitting.bit_length() - 1)

    tiles, inner = [], {}
    for stage in ends:
        if space.scattered(stage):
            stage, loops = cleared_first(space, stage, threads)
        else:
            loops = space.loops(stage)
        tile, loops["q"] = sch.split(loops["q"], [None, min(queries, op.points or queries)])
        sch.reorder(*(loops.pop(name) for name in outer), tile, *loops.values())
        tiles.append(tile)
        inner[stage] = loops
    return join(space, tiles, inner, BlockEach(threads))


def _usual_queries(space: Space, threads: int) -> int:
    """One for each group of threads that shares a pixel; a whole warp of them where there are no channels."""
    lanes = min(max(space.op.channels // _width(space), 1), LINE // 16)
    return WARP if space.op.channels == 1 else min(threads // lanes, WARP)


def _bytes_per_query(space: Space, stages: list[str], outer: list[str]) -> int:
    """As the variant with 64-bit indices has them."""
    total = 0
    for stage in stages:
        skipped = {*outer, "q", *space.summed(stage)}
        extents = [space.extent(loop) or 1 for name, loop in space.loops(stage).items() if name not in skipped]
        total += math.prod(extents) * DTYPES[space.dtype(stage)].size
    return total


def _width(space: Space, size: int | None = None) -> int:
    """The channels of one access, for elements of that size; by default those of the image that is read."""
    op = space.op
    if size is None:
        images = [each for each in op.inputs if "x0" in each.axes]
        is_as_given = images and all([*each.axes][-1] == "c" for each in images)
        size = max(DTYPES[each.dtype].size for each in images) if is_as_given else real_size(op)
    return math.gcd(16 // size, op.channels)


def _own_rows_are_strided(space: Space) -> bool:
    """Whether the queries' own channels come first. A warp then takes 8 queries, to fill its sectors of them."""
    is_read_in_place = hasattr(space.op, "values_last")
    return is_read_in_place and not space.op.values_last


def _share_channels(space: Space, loops: Loops, width: int, own: Sequence[Loop] = ()) -> Loop:
    """Threads take all those loops but their `own`, and `width` channels each. Gives the last loop over threads."""
    pieces, channels = space.sch.split(loops.pop("c"), [None, width])
    if _own_rows_are_strided(space):
        runs, lanes = space.sch.split(pieces, [None, divisor(space.op.channels // width, max(4, 8 // width))])
        tasks = [*(loop for name, loop in loops.items() if name != "q"), runs, loops["q"], lanes]
    else:
        tasks = [*loops.values(), pieces]
    space.sch.reorder(*tasks, *own, channels)
    apart(space, tasks)
    space.unroll(channels)
    space.mark(channels, Wide())
    return tasks[-1]


def _mix(space: Space, loops: Loops) -> None:
    """A thread sums its channels of all a query's taps, with several loads in flight."""
    thread = _share_channels(space, loops, _width(space))
    sums, over = space.place("sums", thread, "local"), space.summed("sums")
    rolled, unrolled = _in_flight(space, [sums.pop(name) for name in over])
    space.sch.reorder(*rolled, *unrolled, *sums.values())
    space.unroll(*unrolled, sums["c"])
    space.sch.decompose_reduction("sums", [*rolled, *unrolled][0])
    space.mark(sums["c"], Wide())
    if space.stages("pixels"):
        read_corners(space, "sums_update", [thread, *rolled, *unrolled][-1 - space.op.rank])


def _in_flight(space: Space, taps: list[Loop]) -> tuple[list[Loop], list[Loop]]:
    """Those loops as the ones to keep and the ones to unroll."""
    room = space.choose("in_flight", 16, [8, 32])
    unrolled: list[Loop] = []
    while taps and (space.extent(taps[-1]) or 1) <= room:
        room //= space.extent(taps[-1]) or 1
        unrolled.insert(0, taps[-1])
        taps = taps[:-1]
    if not taps:
        return [], unrolled
    rolled, part = space.sch.split(taps[-1], [None, divisor(space.extent(taps[-1]) or 1, room)])
    return [*taps[:-1], rolled], [part, *unrolled]


def _own_taps(space: Space, loops: Loops) -> list[Loop]:
    """Take a thread's own loops from those: a point's corners, or a line of taps. They share the query's channels."""
    corners = [name for name in loops if name[0] == "u"]
    return [loops.pop(name) for name in corners] or [_line(space, loops)]


def _line(space: Space, loops: Loops) -> Loop:
    """Split a short run off the last of those loops over taps or shifts."""
    last = [name for name in loops if name[0] in "st"][-1]
    loops[last], line = space.sch.split(loops[last], [None, divisor(space.extent(loops[last]) or 1, MOST_UNROLLED)])
    return line


def _scatter(space: Space, stage: str, loops: Loops) -> None:
    """A thread adds its channels to the pixels of a few taps. Stored pairs have none, and it takes one tap."""
    place = loops.pop("x0")
    loops = {"q": loops["q"]} | loops
    if "c" not in loops:
        space.sch.reorder(*loops.values(), place)
        apart(space, [*loops.values()])
        space.mark(loops["q"], Atomic())
        return
    # With no vector atomics, a warp's scalar ones must lie side by side.
    has_vectors = real_size(space.op) == 4 and int(space.target.name.removeprefix("cuda-sm_").rstrip("a")) >= 90
    taps = _own_taps(space, loops)
    thread = _share_channels(space, loops, _width(space, 4) if has_vectors else 1, [*taps, place])
    space.unroll(*taps)
    space.mark(thread, Atomic())
    read_corners(space, stage, thread)
    space.mark(read_own_channels(space, stage, thread), Wide())


def _dots(space: Space, stage: str, loops: Loops) -> None:
    """Up to a cache line's worth of threads share the dot products of a few taps."""
    sch, width = space.sch, _width(space)
    taps = _own_taps(space, loops)
    is_strided = _own_rows_are_strided(space)
    tasks = in_order(loops, along_queries=is_strided)
    sch.reorder(*tasks, *taps)
    apart(space, tasks)
    space.unroll(*taps)

    sums = space.place(stage, tasks[-1], "local")
    pieces = space.op.channels // width
    count = min(1 << (pieces - 1).bit_length(), 4 if is_strided else LINE // 16)
    runs, lanes, channels = sch.split(sums.pop("c"), [None, count, width])
    sch.reorder(lanes, runs, *sums.values(), channels)
    space.unroll(*sums.values(), channels)
    sch.decompose_reduction(stage, lanes)
    space.mark(lanes, AcrossLanes())
    space.mark(channels, Wide())
    read_corners(space, f"{stage}_update", tasks[-1])


def _elements(space: Space, stage: str, loops: Loops, sums: list[str]) -> None:
    """A stage with no channels. Its threads run along the queries if an array that it touches does."""
    touched = {stage, *sources(space, stage)}
    along_queries = any(
        [*each.axes][-1] == "q" for each in (*space.op.inputs, *space.op.results) if each.name in touched
    )
    corners = [loops.pop("u")] if "u" in loops else []
    is_copy, has_lines = stage in ("given", "dots"), any(name[0] in "st" for name in loops)
    # The elements of a line share their reads and their indices.
    line = [_line(space, loops)] if has_lines and not is_copy else []
    tasks = in_order(loops, along_queries)
    space.sch.reorder(*tasks, *corners, *line)
    apart(space, tasks)
    space.unroll(*line)
    if is_copy:
        space.mark(tasks[0], InFlight())
    for each in corners:
        store_corners(space, each)
    for each in sums:
        space.accumulate(each, tasks[-1], space.summed(each), 8)
