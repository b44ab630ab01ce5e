"""Scheduling the single stages of one tile of a walk on a CPU, for the strategy in `walks`."""

import math

from tvmpatch.ops.parts.roles import Role

from ..primitives import Bounded, Optimistic, Prefetch
from ..space import Loop, Loops, Space, divisor
from .common import evenly, real_lanes, tile, transpose, vectorize, volume

LINE_FLOATS = 16  # A line of the cache holds so many.
MOST_LANES = 64  # Several of the processor's vectors go as one, so that they share each single number.
SMALL_TILE = 2048  # The rows' own channels are a local tile, on the stack, if they are at most so many numbers.


def place(space: Space, stage: str, task: Loop, pixels_ahead: int) -> None:
    """Compute a stage for one tile. What it reads of the arrays is prefetched for the tile so many pixels on."""
    role = space.role(stage)
    if role == Role.SUMS:
        _mix(space, stage, task)
    elif role == Role.DOTS:
        _dots(space, stage, task, _elements_in(space, pixels_ahead, space.loops(stage)["c"]))
    elif role == Role.ROW_COPY:
        loops = space.place(stage, task, "local" if _is_small(space, stage) else None)
        _transposed_copy(space, loops, _elements_in(space, pixels_ahead, loops["c"]))
    elif space.summed(stage):
        _along_columns(space, stage, task)
    else:
        _elements(space, space.place(stage, task))


def store_channels(space: Space, channels: Loop, pixels_ahead: int) -> None:
    vectorize(space, [channels], real_lanes(space))
    space.mark(channels, Prefetch(stores=_elements_in(space, pixels_ahead, channels)))


def _elements_in(space: Space, pixels: int, channels: Loop) -> int:
    return pixels * space.op.groups * (space.extent(channels) or 1)


def _elements(space: Space, loops: Loops) -> None:
    """The numbers of a whole tile have no axis for vectors."""
    last = list(loops)[-1]
    if "m" in loops:
        space.mark(loops["m"], Bounded())
    if last != "b":
        vectorize(space, [loops[last]], real_lanes(space))


def _is_small(space: Space, stage: str) -> bool:
    loops = space.loops(stage)
    return volume(space, [loops["c"], loops["j"]]) <= SMALL_TILE


def _transposed_copy(space: Space, loops: Loops, ahead: int) -> None:
    lanes = real_lanes(space)
    across, channels = tile(space, loops["c"], lanes, exact=True)
    down, rows = tile(space, loops["j"], lanes, exact=True)
    space.sch.reorder(down, across, channels, rows)
    transpose(space, [channels], [rows], lanes)
    space.mark(channels, Prefetch(loads=ahead))


def _along_columns(space: Space, stage: str, task: Loop) -> None:
    """A sum or a maximum for each row."""
    rows = space.hold(stage, task)["j"]
    vectorize(space, [rows], real_lanes(space))
    space.mark(space.accumulate(stage, rows, ["p"])["m"], Bounded())


def _register_tile(space: Space, along: int, across: int) -> tuple[int, int]:
    """How much of two such axes a product keeps in registers. Its vectors run along the first."""
    lanes = real_lanes(space)
    sums = space.target.registers // 2
    length = min(along, lanes * (sums // 4))
    if along % lanes == 0:
        length = lanes * divisor(along // lanes, sums // 4)
    return length, divisor(across, sums // math.ceil(length / lanes))


def _product(space: Space, stage: str, vector: Loop, unrolled: Loop, most_terms: int) -> Loops:
    """Each term loads a few vectors, and multiplies them by a few single numbers. So many terms are unrolled at
    most. This gives the sum's loops."""
    sch = space.sch
    length = space.extent(vector) or 1
    vectorize(space, [vector], max(math.gcd(length, MOST_LANES), real_lanes(space)))
    space.unroll(unrolled)
    loops = space.place(stage, vector, "local")
    summed = [loops[name] for name in space.summed(stage)]
    own = [loop for name, loop in loops.items() if name not in space.summed(stage)]
    steps = evenly(space, summed.pop(), most_terms)
    sch.reorder(*summed, *steps, *own)
    space.unroll(steps[1], *own)
    sch.decompose_reduction(stage, [*summed, *steps][0])
    return loops


def _dots(space: Space, stage: str, task: Loop, ahead: int) -> None:
    is_small = _is_small(space, stage)
    loops = space.hold(stage, task)
    length, count = _register_tile(space, space.extent(loops["j"]) or 1, space.extent(loops["p"]) or 1)
    row_tiles, rows = space.sch.split(loops["j"], [None, length])
    column_tiles, columns = space.sch.split(loops["p"], [None, count])
    space.sch.reorder(column_tiles, row_tiles, rows, columns)
    space.mark(loops["m"], Bounded())
    _product(space, stage, rows, columns, LINE_FLOATS)  # A step then prefetches one line for each column.
    if is_small:  # Otherwise the rows' own channels would be prefetched too.
        space.mark(rows, Prefetch(loads=ahead))


def _mix(space: Space, stage: str, task: Loop) -> None:
    """The rows mix their columns, or the columns their rows."""
    loops = space.hold(stage, task)
    own = "p" if "p" in loops else "j"
    length, count = _register_tile(space, space.extent(loops["c"]) or 1, space.extent(loops[own]) or 1)
    channel_tiles, channels = space.sch.split(loops["c"], [None, length])
    tiles, unrolled = space.sch.split(loops[own], [None, count])
    space.sch.reorder(channel_tiles, tiles, channels, unrolled)
    space.mark(channel_tiles, Optimistic())
    sums = _product(space, stage, channels, unrolled, space.choose("unroll", 4, [8]))
    space.mark(loops.get("m", sums["m"]), Bounded())
