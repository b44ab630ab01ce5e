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
from ..primitives import AcrossLanes, Atomic, BlockEach, GatherLanes, InFlight, Lean, Primitive, Wide
from ..queries import inverted
from ..space import Loop, Loops, Space, divisor
from .common import SHARED_BYTES, WARP, real_size, thread_each

SECTOR = 32  # bytes; a warp should use all of each one that it touches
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
        return _points(space, block)
    for stage in reversed(shared):
        loops = space.hold(stage, block, "shared")
        if space.summed(stage) == ["c"]:
            _dots(space, stage, loops)
        else:
            _elements(space, stage, loops, [stage] if space.summed(stage) else [])


def _points(space: Space, block: Loop) -> None:
    """One thread works out all that a point needs, from one read of its position."""
    sch, last, stages = space.sch, [], space.stages("pixels", "weighted")
    for stage in stages:
        loops = space.place(stage, block, "shared")
        corners = loops.pop("u")
        tasks = _in_order(loops, along_queries=[*space.op.places[0].axes][-1] == "q")
        sch.reorder(*tasks, corners)
        last.append(tasks[-1])
    sch.merge(*last)
    for stage in stages:
        *outer, corners = sch.get_loops(stage)
        _store_corners(space, corners)
    apart(space, outer[-len(tasks) :])
    for stage in space.stages("position0", "position1", "position2"):
        space.place(stage, outer[-1], "local")


def _in_order(loops: Loops, along_queries: bool) -> list[Loop]:
    return [loops[name] for name in sorted(loops, key=lambda name: along_queries and name == "q")]


def _store_corners(space: Space, corners: Loop) -> None:
    vector = _vector(space, corners)
    space.sch.vectorize(vector)
    space.mark(vector, GatherLanes())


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
    queries = min(
        space.choose("queries", _usual_queries(space, threads), [8, 16, 32, 64]), 1 << fitting.bit_length() - 1
    )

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


def join(space: Space, last: list[Loop], inner: dict[str, Loops], grid: Primitive) -> tuple[Loop, dict[str, Loops]]:
    """Make the outer loops of some stages one grid, down to the `last` of each. Gives that loop, and those within."""
    sch, stages = space.sch, [*inner]
    if len(stages) > 1:
        sch.merge(*last)
    nests = {stage: sch.get_loops(stage) for stage in stages}
    depth = len(nests[stages[0]]) - len(inner[stages[0]])
    outer = nests[stages[0]][:depth]
    apart(space, outer)
    space.mark(outer[0], grid)
    space.mark(outer[0], Lean(space.choose("registers", 64, [40, 128])))
    return outer[-1], {stage: dict(zip(inner[stage], nests[stage][depth:])) for stage in stages}


def _usual_queries(space: Space, threads: int) -> int:
    """One for each group of threads that shares a pixel; a whole warp of them where there are no channels."""
    lanes = min(max(space.op.channels // _width(space), 1), LINE // 16)
    return WARP if space.op.channels == 1 else min(threads // lanes, WARP)


def _bytes_per_query(space: Space, stages: list[str], outer: list[str]) -> int:
    """As the variant with 64-bit indices has them."""
    total = 0
    for stage in stages:
        skipped = {*outer, "q", *space.summed(stage)}
        elements = math.prod(
            space.extent(loop) or 1 for name, loop in space.loops(stage).items() if name not in skipped
        )
        total += elements * DTYPES[space.dtype(stage)].size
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


def _share_channels(space: Space, loops: Loops, width: int, own: Sequence[Loop] = ()) -> tuple[Loop, Loop]:
    """Threads take all those loops but their `own`. Gives the last loop over threads, and that over a thread's
    channels."""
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
    return tasks[-1], channels


def _mix(space: Space, loops: Loops) -> None:
    thread, _ = _share_channels(space, loops, _width(space))
    sums, over = space.place("sums", thread, "local"), space.summed("sums")
    rolled, unrolled = _in_flight(space, [sums.pop(name) for name in over])
    space.sch.reorder(*rolled, *unrolled, *sums.values())
    space.unroll(*unrolled, sums["c"])
    space.sch.decompose_reduction("sums", [*rolled, *unrolled][0])
    space.mark(sums["c"], Wide())
    if space.stages("pixels"):
        _read_corners(space, "sums_update", [thread, *rolled, *unrolled][-1 - space.op.rank])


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
    thread, _ = _share_channels(space, loops, _width(space, 4) if has_vectors else 1, [*taps, place])
    space.unroll(*taps)
    space.mark(thread, Atomic())
    _read_corners(space, stage, thread)
    space.mark(read_own_channels(space, stage, thread), Wide())


def read_own_channels(space: Space, scatter: str, loop: Loop) -> Loop:
    """Load them once for all the taps, each of which has a branch of its own. Gives the loop over those channels."""
    sch, with_channels = space.sch, {each.name: [*each.axes] for each in space.op.inputs if "c" in each.axes}
    (name,) = (name for name in _sources(space, scatter) if name.removesuffix("_rows") in with_channels)
    copy = sch.cache_read(scatter, _sources(space, scatter).index(name), "local", [scatter])
    sch.compute_at(copy, loop, preserve_unit_loops=True)
    axes = with_channels.get(name, ["c"])
    loops = sch.get_loops(copy)[axes.index("c") - len(axes) :]
    if len(loops) > 1:
        sch.reorder(*loops[1:], loops[0])
    space.unroll(loops[0])
    return loops[0]


def _dots(space: Space, stage: str, loops: Loops) -> None:
    sch, width = space.sch, _width(space)
    taps = _own_taps(space, loops)
    is_strided = _own_rows_are_strided(space)
    tasks = _in_order(loops, along_queries=is_strided)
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
    _read_corners(space, f"{stage}_update", tasks[-1])


def _read_corners(space: Space, stage: str, point: Loop) -> None:
    """A point's pixels, and their shares, each come from shared memory as one vector."""
    sch = space.sch
    for name in space.stages("pixels", "weighted"):
        read = _sources(space, stage)
        if name in read:
            copy = sch.cache_read(stage, read.index(name), "local", [stage])
            sch.compute_at(copy, point, preserve_unit_loops=True)
            sch.vectorize(_vector(space, sch.get_loops(copy)[-1]))


def _sources(space: Space, stage: str) -> list[str]:
    return [region.source.name for region in space.sch.get(space.sch.get_sblock(stage)).reads]


def _vector(space: Space, corners: Loop) -> Loop:
    rest, vector = space.sch.split(corners, [None, min(space.extent(corners) or 1, 16 // real_size(space.op))])
    space.unroll(rest)
    return vector


def _elements(space: Space, stage: str, loops: Loops, sums: list[str]) -> None:
    """A stage with no channels. Its threads run along the queries if an array that it touches does."""
    touched = {stage, *_sources(space, stage)}
    along_queries = any(
        [*each.axes][-1] == "q" for each in (*space.op.inputs, *space.op.results) if each.name in touched
    )
    corners = [loops.pop("u")] if "u" in loops else []
    is_copy, has_lines = stage in ("given", "dots"), any(name[0] in "st" for name in loops)
    line = (
        [_line(space, loops)] if has_lines and not is_copy else []
    )  # its elements share their reads and their indices
    tasks = _in_order(loops, along_queries)
    space.sch.reorder(*tasks, *corners, *line)
    apart(space, tasks)
    space.unroll(*line)
    if is_copy:
        space.mark(tasks[0], InFlight())
    for each in corners:
        _store_corners(space, each)
    for each in sums:
        space.accumulate(each, tasks[-1], space.summed(each), 8)


def copy_pass(space: Space, stage: str, threads: int) -> None:
    """A pass that moves the channels of an array, or narrows it. A warp takes 8 pixels by 4 vectors of channels, which
    fills its sectors on both sides."""
    sch, loops, width = space.sch, space.loops(stage), _width(space, real_size(space.op))
    pieces, channels = sch.split(loops.pop("c"), [None, width])
    tasks = [*loops.values(), pieces]
    if stage.endswith("_rows") or [*space.op.output.axes][-1] != "c":
        *others, pixels = loops.values()
        runs, pixels = sch.split(pixels, [None, SECTOR // DTYPES[space.op.dtype].size])
        tasks = [*others, runs, pieces, pixels]
    sch.reorder(*tasks, channels)
    thread_each(space, tasks, threads, lanes=[channels])
    space.unroll(channels)
    space.mark(channels, Wide())


def cleared_first(space: Space, stage: str, threads: int) -> tuple[str, Loops]:
    """Clear a scatter in a pass of its own. Gives the name and the loops of what is left of the stage."""
    cleared, loops = inverted(space, stage)
    *others, last = cleared.values()
    vectors, lanes = space.sch.split(last, [None, math.gcd(16 // real_size(space.op), space.extent(last) or 1)])
    thread_each(space, [*others, vectors], max(threads, 256), lanes=[lanes])
    space.unroll(lanes)
    space.mark(lanes, Wide())
    return f"{stage}_update", loops
