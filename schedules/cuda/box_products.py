"""A lookup as dense products of a tile of queries and its box: see `tvmpatch.ops.moving.boxes`.

A block walks its box a chunk at a time. For each chunk it stages a few terms of both factors in shared memory, and
each thread multiplies them into 64 sums in its registers.
"""

import math
from collections.abc import Sequence
from typing import Any

from tvmpatch.ops.moving.boxes import SIDE, TILE
from tvmpatch.ops.parts.roles import Role

from ..primitives import (
    Atomic,
    BlockEach,
    Bounded,
    GatherLanes,
    InFlight,
    Interleaved,
    Lean,
    NoCollisions,
    Wide,
    WideReads,
)
from ..queries import split_off_clearing
from ..space import Loop, Loops, Space, divisor
from .corners import in_order
from .passes import cleared_first, copy_pass

THREADS = 128
TERMS = 16  # Shared memory holds so many terms of each sum at once.
VECTOR = 4  # So many elements are one access of 16 bytes.


def gives_costs(space: Space) -> bool:
    return space.op.result == "costs"


def costs(space: Space) -> None:
    """A thread multiplies 8 queries by 8 pixels, so each value from shared memory serves 8 multiply-adds."""
    sch = space.sch
    loops = space.loops("out")
    for stage in space.with_role(Role.CHANNELS_LAST_COPY):
        copy_pass(space, stage, THREADS)
    (down, rows), (across, columns) = (sch.split(loops.pop(name), [None, SIDE]) for name in ("q0", "q1"))
    blocks = [*(loops.pop(name) for name in "ngk" if name in loops), down, across]
    sch.reorder(*blocks, *loops.values(), rows, columns)
    _grid(space, blocks, THREADS)
    space.force_parallel([*loops.values(), rows, columns])

    space.place("dots", blocks[-1], "shared")
    cleared, dots = split_off_clearing(space, "dots")
    space.force_parallel(list(cleared.values()))
    (by_query, queries), (by_pixel, pixels) = (sch.split(dots.pop(name), [None, 8]) for name in "qp")
    taps = [dots.pop("t0"), dots.pop("t1")]
    chunks = dots.pop("m")
    sch.reorder(*dots.values(), chunks, by_pixel, by_query, queries, pixels, *taps)
    thread = _threads(space, by_pixel, by_query)
    space.unroll(queries, pixels)
    space.mark(queries, NoCollisions())
    space.mark(chunks, Bounded())

    terms = _multiply(space, thread, "c")
    for stage in ("own", "under"):
        space.mark(_factor(space, stage, terms, THREADS), Interleaved(8))
    _chunk(space, chunks)
    _tile(space, blocks[-1])


def gradient(space: Space) -> None:
    """A block has one level and some channels. A thread sums 16 queries or pixels by 4 channels over the whole box, and
    so needs few atomic additions."""
    sch, op = space.sch, space.op
    width = next(each for each in (128, 64, 32) if op.channels % each == 0)
    _, loops = cleared_first(space, "out", THREADS)
    parts, by_channel, channels = sch.split(loops.pop("c"), [None, width // VECTOR, VECTOR])
    if op.result == "a":
        tiles, by_row, rows = sch.split(loops.pop("q"), [None, TILE // 16, 16])
        chunks = []
    else:
        tiles = loops.pop("b")
        chunks = [loops.pop("m")]
        by_row, rows = sch.split(loops.pop("p"), [None, 16])
    blocks = [*(loops.pop(name) for name in "ngk"), tiles, parts]
    sch.reorder(*blocks, *chunks, by_row, by_channel, rows, loops["x0"], channels)
    thread = _threads(space, by_row, by_channel)
    _grid(space, blocks, width)
    space.unroll(rows, channels)
    space.mark(rows, Atomic())
    space.mark(channels, Wide())

    terms = _multiply(space, thread, "p" if op.result == "a" else "j")
    chunk = chunks[0] if chunks else sch.get_loops("products_update")[len(blocks) + 1]
    space.mark(chunk, Bounded())
    _factor(space, "under" if op.result == "a" else "own", terms, width)
    dense = space.place("dense", terms, "shared")
    space.force_parallel(list(dense.values()))
    space.reads("dense", "given", _own_costs)
    _chunk(space, chunk)
    _tile(space, blocks[-1])


def _own_costs(index: Loops, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [*((index[name], index[name] + 1) for name in "ngqk"), *((n * 0, n) for n in shape[4:])]


def _grid(space: Space, blocks: list[Loop], threads: int) -> None:
    space.force_parallel(blocks)
    space.mark(blocks[0], BlockEach(threads))
    space.mark(blocks[0], Lean(space.choose("registers", 255 if space.op.result == "a" else 168, [168, 255])))


def _threads(space: Space, *loops: Loop) -> Loop:
    thread = space.sch.fuse(*loops)
    space.sch.bind(thread, "threadIdx.x")
    return thread


def _multiply(space: Space, thread: Loop, axis: str) -> Loop:
    """Sum a thread's products along that axis. Gives the loop that stages their factors."""
    sch = space.sch
    loops = space.place("products", thread, "local")
    chunks = [loops.pop("m")] if "m" in space.summed("products") else []
    summed = loops.pop(axis)
    staged, vectors, terms = sch.split(summed, [None, divisor(space.extent(summed) or 1, TERMS) // VECTOR, VECTOR])
    sch.reorder(*chunks, staged, vectors, terms, *loops.values())
    space.unroll(terms, *loops.values())
    space.mark(vectors, WideReads())
    sch.decompose_reduction("products", [*chunks, staged][0])
    return staged


def _factor(space: Space, stage: str, terms: Loop, threads: int) -> Loop:
    """Copy some channels of some pixels to shared memory. A thread loads all its vectors before it stores any. Gives
    the loop over a vector."""
    sch = space.sch
    names = list(space.loops(stage))
    copy = sch.get(sch.cache_write(stage, 0, "local")).name_hint
    loops = dict(zip(names, space.place(copy, terms, "shared").values()))
    vectors, channels = sch.split(loops.pop("c"), [None, VECTOR])
    pixels = loops.pop("q" if "q" in loops else "p")
    count = math.prod(space.extent(each) or 1 for each in (pixels, vectors))
    pixels, own = sch.split(pixels, [None, count // threads])
    sch.reorder(*loops.values(), pixels, vectors, own, channels)
    space.force_parallel([*loops.values(), pixels, vectors])
    space.unroll(own)
    sch.vectorize(channels)
    space.mark(channels, GatherLanes())
    loads = space.place(stage, vectors)
    space.unroll(*loads.values())
    space.mark(loads["c"], Wide())
    return channels


def _chunk(space: Space, chunks: Loop) -> None:
    """Work out once, for each chunk, where its pixels lie."""
    for stage in space.with_role(Role.PIXEL_NUMBERS, Role.BOX_POSITIONS):
        space.force_parallel(list(space.place(stage, chunks, "shared").values()))


def _tile(space: Space, block: Loop) -> None:
    """Place the stages that serve a whole box. Their threads run along the queries."""
    of_points = space.with_role(Role.POSITION, Role.CORNER, Role.SHARES)
    for stage in (*space.with_role(Role.PLAIN_COPY), "box", "bounds", *reversed(of_points)):
        loops = space.hold(stage, block, "shared")
        tasks = in_order(loops, along_queries=True)
        space.sch.reorder(*tasks)
        space.force_parallel(tasks)
        if space.role(stage) == Role.PLAIN_COPY:
            space.mark(tasks[0], InFlight())
        if stage == "bounds":
            space.accumulate(stage, tasks[-1], ["j"], 8)
