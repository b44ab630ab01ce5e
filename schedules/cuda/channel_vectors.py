"""Moving windows on a GPU, over pixels whose channels lie side by side.

A block takes a tile of queries of one group, so that its reads meet in the L1 cache. What is the same for all channels
is worked out once, in shared memory.
"""

import math
from collections.abc import Sequence

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.core.geometry import of_kind
from tvmpatch.ops import Lookup, Sample
from tvmpatch.ops.parts.roles import Role

from ..primitives import AcrossLanes, Atomic, BlockEach, InFlight, Wide
from ..queries import has_channels_last, image_passes
from ..space import Loop, Loops, Space, divisor
from .common import real_size
from .corners import in_order, place_points, read_corners, store_corners
from .hardware import LINE, SECTOR, VECTOR_BYTES, WARP, has_vector_atomics
from .passes import cleared_first, copy_pass, fitting_queries, join, last_stages, read_own_channels

MOST_UNROLLED = 12  # A thread has so many taps in flight.


def channel_vectors(space: Space) -> None:
    """Neighbouring threads share a pixel, with 16 bytes of it each, so every access is a whole sector. They add up a
    dot product by shuffles, and add to an image by vector atomics."""
    op = space.op
    threads = space.choose("threads", 128 if op.channels > 1 else 256, [64, 128, 256])
    for stage in _cheap_stages(space):
        space.sch.compute_inline(stage)
    copies = {*image_passes(space), *space.with_role(Role.CHANNELS_LAST_COPY)}
    passes = [stage for stage in space.stages() if stage in copies]
    ends = last_stages(space, passes)
    in_registers = [] if op.scatters else space.with_role(Role.SUMS)
    shared = [stage for stage in space.stages() if stage not in (*passes, *ends, *in_registers)]
    for stage in passes:
        copy_pass(space, stage, threads)

    block, inner = _blocks(space, ends, shared, threads)
    for stage, loops in inner.items():
        if space.scattered(stage):
            _scatter(space, stage, loops)
        elif "c" in loops:
            _mix(space, loops)
        else:
            _elements(space, stage, loops, in_registers)
    _fill_shared(space, shared, block)


def is_legal(space: Space) -> bool:
    """An image whose channels come first is transposed, in a pass of its own. That pays where each pixel is then read
    by many windows, or gets many scattered terms."""
    op = space.op
    if (op.ordered and op.scatters) or op.channels < SECTOR // 4 or op.copies_in_vain:
        return False
    images = [each for each in (*op.inputs, *op.results) if "x0" in each.axes]
    if all(map(has_channels_last, images)) or isinstance(op, Lookup):
        return True
    return op.scatters and op.taps > 1


def _fill_shared(space: Space, stages: list[str], block: Loop) -> None:
    if space.with_role(Role.PIXEL_NUMBERS) and not space.with_role(Role.DOTS):
        place_points(space, block)
        return
    for stage in reversed(stages):
        loops = space.hold(stage, block, "shared")
        if space.summed(stage) == ["c"]:
            _dots(space, stage, loops)
        else:
            _elements(space, stage, loops, [stage] if space.summed(stage) else [])


def _cheap_stages(space: Space) -> list[str]:
    """These are not worth holding. A `sample` reads each of its values once. And where the pixels' numbers are held,
    few threads need a point's corner or shares."""
    stages = space.parts_of("values")
    if space.with_role(Role.PIXEL_NUMBERS):
        stages += space.with_role(Role.CORNER, Role.SHARES)
    return stages


def _blocks(space: Space, ends: list[str], shared: list[str], threads: int) -> tuple[Loop, dict[str, Loops]]:
    """One loop over blocks for all those stages, and the loops of each within a block."""
    op, sch = space.op, space.sch
    # A lookup's levels have nothing in common but their sum, and each has many taps.
    by_level = isinstance(op, Lookup) and "k" in space.loops(ends[0])
    outer = [name for name in ("ngk" if by_level else "ng") if name in space.loops(ends[0])]
    wanted = space.choose("queries", _usual_queries(space, threads), [8, 16, 32, 64])
    queries = fitting_queries(space, wanted, _bytes_per_query(space, shared, outer))

    tiles, inner = [], {}
    for stage in ends:
        if space.scattered(stage):
            stage, loops = cleared_first(space, stage, threads)
        else:
            loops = space.loops(stage)
        tile, loops["q"] = sch.split(loops["q"], [None, queries])
        sch.reorder(*(loops.pop(name) for name in outer), tile, *loops.values())
        tiles.append(tile)
        inner[stage] = loops
    return join(space, tiles, inner, BlockEach(threads))


def _usual_queries(space: Space, threads: int) -> int:
    """A block has one query for each group of threads that shares a pixel, or a warp of them if there are no
    channels."""
    lanes = min(max(space.op.channels // _width(space), 1), LINE // VECTOR_BYTES)
    return WARP if space.op.channels == 1 else min(threads // lanes, WARP)


def _bytes_per_query(space: Space, stages: list[str], outer: list[str]) -> int:
    """The shared memory of those stages for one query, in the variant with 64-bit indices."""
    total = 0
    for stage in stages:
        skipped = {*outer, "q", *space.summed(stage)}
        extents = [space.extent(loop) or 1 for name, loop in space.loops(stage).items() if name not in skipped]
        total += math.prod(extents) * DTYPES[space.dtype(stage)].size
    return total


def _width(space: Space, size: int | None = None) -> int:
    """The channels of one access, for elements of that size. By default it is the size in the image that is read."""
    op = space.op
    if size is None:
        images = [each for each in op.inputs if "x0" in each.axes]
        is_as_given = images and all(map(has_channels_last, images))
        size = max(DTYPES[each.dtype].size for each in images) if is_as_given else real_size(op)
    return math.gcd(VECTOR_BYTES // size, op.channels)


def _own_rows_are_strided(space: Space) -> bool:
    """Whether the queries' own channels come first. A warp then takes 8 queries, to fill its sectors of them."""
    return isinstance(space.op, Sample) and not space.op.values_last


def _share_channels(space: Space, loops: Loops, width: int, own: Sequence[Loop] = ()) -> Loop:
    """Threads take all those loops but their `own`, and `width` channels each. Gives the last loop over threads."""
    pieces, channels = space.sch.split(loops.pop("c"), [None, width])
    if _own_rows_are_strided(space):
        runs, lanes = space.sch.split(pieces, [None, divisor(space.op.channels // width, max(4, 8 // width))])
        tasks = [*(loop for name, loop in loops.items() if name != "q"), runs, loops["q"], lanes]
    else:
        tasks = [*loops.values(), pieces]
    space.sch.reorder(*tasks, *own, channels)
    space.force_parallel(tasks)
    space.unroll(channels)
    space.mark(channels, Wide())
    return tasks[-1]


def _mix(space: Space, loops: Loops) -> None:
    """A thread sums its channels of all a query's taps, with several loads in flight."""
    thread = _share_channels(space, loops, _width(space))
    sums = space.place("sums", thread, "local")
    over = space.summed("sums")
    rolled, unrolled = _in_flight(space, [sums.pop(name) for name in over])
    space.sch.reorder(*rolled, *unrolled, *sums.values())
    space.unroll(*unrolled, sums["c"])
    space.sch.decompose_reduction("sums", [*rolled, *unrolled][0])
    space.mark(sums["c"], Wide())
    if space.with_role(Role.PIXEL_NUMBERS):
        read_corners(space, "sums_update", [thread, *rolled, *unrolled][-1 - space.op.rank])


def _in_flight(space: Space, taps: list[Loop]) -> tuple[list[Loop], list[Loop]]:
    """Divide loops over taps into those that stay loops and those that are unrolled."""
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
    """Take a thread's own loops out of `loops`: a point's corners, or a line of taps. They share the query's
    channels."""
    corners = of_kind(loops, "u")
    return [loops.pop(name) for name in corners] or [_line(space, loops)]


def _line(space: Space, loops: Loops) -> Loop:
    """Split a short run off the last of those loops over taps or shifts."""
    last = of_kind(loops, "s", "t")[-1]
    loops[last], line = space.sch.split(loops[last], [None, divisor(space.extent(loops[last]) or 1, MOST_UNROLLED)])
    return line


def _scatter(space: Space, stage: str, loops: Loops) -> None:
    """A thread adds its channels to the pixels of a few taps. Stored pairs have none, and it takes one tap."""
    place = loops.pop("x0")
    loops = {"q": loops["q"]} | loops
    if "c" not in loops:
        space.sch.reorder(*loops.values(), place)
        space.force_parallel(list(loops.values()))
        space.mark(loops["q"], Atomic())
        return
    # With no vector atomics, a warp's scalar ones must lie side by side.
    has_vectors = real_size(space.op) == 4 and has_vector_atomics(space.target)
    taps = _own_taps(space, loops)
    thread = _share_channels(space, loops, _width(space, 4) if has_vectors else 1, [*taps, place])
    space.unroll(*taps)
    space.mark(thread, Atomic())
    read_corners(space, stage, thread)
    space.mark(read_own_channels(space, stage, thread), Wide())


def _dots(space: Space, stage: str, loops: Loops) -> None:
    """Up to a cache line's worth of threads share the dot products of a few taps."""
    sch = space.sch
    width = _width(space)
    taps = _own_taps(space, loops)
    is_strided = _own_rows_are_strided(space)
    tasks = in_order(loops, along_queries=is_strided)
    sch.reorder(*tasks, *taps)
    space.force_parallel(tasks)
    space.unroll(*taps)

    sums = space.place(stage, tasks[-1], "local")
    pieces = space.op.channels // width
    count = min(1 << (pieces - 1).bit_length(), 4 if is_strided else LINE // VECTOR_BYTES)
    runs, lanes, channels = sch.split(sums.pop("c"), [None, count, width])
    sch.reorder(lanes, runs, *sums.values(), channels)
    space.unroll(*sums.values(), channels)
    sch.decompose_reduction(stage, lanes)
    space.mark(lanes, AcrossLanes())
    space.mark(channels, Wide())
    read_corners(space, f"{stage}_update", tasks[-1])


def _elements(space: Space, stage: str, loops: Loops, sums: list[str]) -> None:
    """A stage with no channels. Its threads run along the queries if an array that it touches does."""
    touched = {stage, *space.sources(stage)}
    along_queries = any(
        list(each.axes)[-1] == "q" for each in (*space.op.inputs, *space.op.results) if each.name in touched
    )
    corners = [loops.pop("u")] if "u" in loops else []
    is_copy = space.role(stage) == Role.PLAIN_COPY
    has_lines = of_kind(loops, "s", "t")
    # The elements of a line share their reads and their indices.
    line = [_line(space, loops)] if has_lines and not is_copy else []
    tasks = in_order(loops, along_queries)
    space.sch.reorder(*tasks, *corners, *line)
    space.force_parallel(tasks)
    space.unroll(*line)
    if is_copy:
        space.mark(tasks[0], InFlight())
    for each in corners:
        store_corners(space, each)
    for each in sums:
        space.accumulate(each, tasks[-1], space.summed(each), 8)
