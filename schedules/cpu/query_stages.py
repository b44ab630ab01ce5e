"""Scheduling the single stages of a moving window on a CPU, for the strategies in `moving`, `scatter` and
`convolution`.

Dot products and weighted sums run in vectors along the channels, and all else in vectors along the queries.
"""

import math

from tvmpatch.core.dtypes import DTYPES, real_type
from tvmpatch.core.geometry import kind_of, of_kind
from tvmpatch.ops import Lookup
from tvmpatch.ops.algorithms import Algorithm
from tvmpatch.ops.parts.roles import Role

from ..queries import image_passes
from ..space import Loop, Loops, Space, divisor
from .common import evenly, lane_loops, real_lanes, skip_missing_terms, tile, transpose, vectorize
from .hardware import L1_BYTES

ALONG_QUERIES = Algorithm.DIRECT, Algorithm.PIXEL_PAIRS  # Their stages have the queries side by side.


def queries_per_tile(space: Space) -> int:
    """An array with a plane for each channel and tap has too many planes for a short run in each."""
    arrays = *space.op.inputs, *space.op.results
    has_many_planes = any({"k", "c"} <= {*list(array.axes)[:-1]} for array in arrays)
    default = 128 if has_many_planes and space.algorithm == Algorithm.CHANNELS_INNER else 16
    return space.choose("queries", default, [8, 16, 32, 64, 128])


# Stages over a whole image


def copy_images(space: Space) -> None:
    """Give each stage that has no queries a pass of its own."""
    for stage in image_passes(space):
        loops = space.loops(stage)
        over_image(space, loops, _dense_in_source(space, stage, loops))


def over_image(space: Space, loops: Loops, dense_in_source: str | None = None) -> None:
    """A task takes a piece of one row."""
    *rows, columns = of_kind(loops, "x")
    pieces, loops[columns] = tile(space, loops[columns], 64, exact=True)
    tasks = [*(loops.pop(name) for name in ("n", "g", *rows)), pieces]
    space.sch.reorder(*tasks, *loops.values())
    space.parallel(*tasks)
    vectorize_tile(space, loops, dense_in_source)


# Stages over a tile of queries


def fill_tiles(space: Space, stages: list[str], task: Loop) -> None:
    """Compute those stages for the queries of one iteration of `task`. Each is placed after those that read it."""
    lines: dict[str, Loop] = {}  # Each stage of dot products has a loop over its lines of taps.
    place_of_sums = task
    for stage in reversed(stages):
        role = space.role(stage)
        if role == Role.PARTIAL_SUMS:
            _partial_sums(space, stage, space.hold(stage, lines[space.attribute(stage, "of")], "local"))
            continue
        if role == Role.SUMS and goes_line_by_line(space):
            _sums_line_by_line(space, stage, task)
            continue
        loops = space.hold(stage, place_of_sums if role == Role.SUMS else task)
        if role == Role.COLUMNS:  # Their sums are needed for only one tap at a time.
            place_of_sums = loops["k"]
        if role == Role.DOTS and space.parts_of(stage):
            lines[stage] = _lines(space, loops)
        _fill_tile(space, stage, loops)


def goes_line_by_line(space: Space) -> bool:
    """Whether all of a tile's queries take one line of their windows before the next. A lookup's neighbouring windows
    nearly coincide, and a line of them may stay in the L1 cache where a whole window would not."""
    op = space.op
    if not (isinstance(op, Lookup) and op.result in ("a", "b") and space.algorithm == Algorithm.CHANNELS_INNER):
        return False
    is_large = op.terms * op.channels * DTYPES[real_type(op.dtype)].size > L1_BYTES
    return len(op.levels_axis | op.taps) > 1 and bool(space.choose("by_lines", int(is_large), [0, 1]))


def _sums_line_by_line(space: Space, stage: str, task: Loop) -> None:
    loops = space.place(stage, task)
    *lines, along = (loops.pop(name) for name in space.summed(stage))
    channels = loops["c"]
    space.sch.reorder(loops["n"], loops["g"], *lines, loops["q"], along, channels)
    vectorize(space, [channels], channel_lanes(space, space.extent(channels) or 1))
    space.sch.decompose_reduction(stage, lines[0])
    skip_missing_terms(space, [along])


def _fill_tile(space: Space, stage: str, loops: Loops) -> None:
    if space.role(stage) == Role.PIXEL_PAIRS:
        vectorize(space, [loops["q"], loops["j"]], real_lanes(space))
        return
    summed = space.summed(stage)
    vector = vectorize_tile(space, loops, _dense_in_source(space, stage, loops), last_axis_only=bool(summed))
    if summed:
        sums = space.accumulate(stage, vector, of_kind(summed, "u"), 8)
        if list(loops)[-1] == "c":
            skip_missing_terms(space, [sums[name] for name in summed])


def _lines(space: Space, loops: Loops) -> Loop:
    """Split off the loop over lines of taps, whose partial sums and addresses fit the registers."""
    last = of_kind(loops, "t", "u")[-1]
    if kind_of(last) == "u":  # A point's few corners are one line.
        return loops["k"]
    most = space.choose("sums", 8, [4, 12])
    if divisor(space.extent(loops[last]) or 1, most) < 3:  # A few more are far better than one at a time.
        most = space.target.registers - 3
    outer, loops[last] = evenly(space, loops[last], most)
    return outer


def _partial_sums(space: Space, stage: str, loops: Loops) -> None:
    """A query's own channels are loaded once for a whole line of taps."""
    if not space.summed(stage):
        vectorize(space, [loops["q"], loops["l"]], real_lanes(space))
        return
    taps = [loops[name] for name in of_kind(loops, "t", "u")]
    space.sch.reorder(loops["q"], loops["l"], *taps)
    vectorize(space, [loops["l"]], real_lanes(space))
    space.unroll(*taps)
    sums = space.accumulate(stage, loops["l"], ["c"], 4)
    skip_missing_terms(space, [sums["c"]])


# Vectors


def vectorize_stage(space: Space, stage: str, loops: Loops) -> Loop:
    return vectorize_tile(space, loops, _dense_in_source(space, stage, loops))


def vectorize_tile(
    space: Space, loops: Loops, dense_in_source: str | None = None, last_axis_only: bool = False
) -> Loop:
    """Vectorize a tile along its last axes, and give the outermost of their loops. If its source is dense along another
    axis, squares of it are transposed."""
    lanes = real_lanes(space)
    last = list(loops)[-1]
    if dense_in_source:
        across, read = tile(space, loops.pop(dense_in_source), lanes, exact=True)
        down, stored = tile(space, loops.pop(last), lanes, exact=True)
        space.sch.reorder(*loops.values(), across, down, read, stored)
        transpose(space, [read], [stored], lanes)
        return read
    if last == "c" and space.algorithm not in ALONG_QUERIES:
        names = [last]
        lanes = channel_lanes(space, space.extent(loops["c"]) or 1)
    elif last_axis_only or last == "q":
        names = [last]
    else:
        names = lane_loops(space, loops, lanes // 2, lanes)
    vector = [loops[name] for name in names]
    vectorize(space, vector, lanes)
    return vector[0]


def channel_lanes(space: Space, channels: int) -> int:
    """Along the channels, several of the processor's vectors go at a time, as they share an address and a weight."""
    covering = 1 << math.ceil(math.log2(max(channels, 2)))
    return min(covering, real_lanes(space) * space.choose("vectors", 4, [2, 8, 16]))


def _dense_in_source(space: Space, stage: str, loops: Loops) -> str | None:
    """The axis along which a stage's source is dense, if the stage moves the channels from first to last or back."""
    if space.role(stage) == Role.CHANNELS_LAST_COPY:
        return of_kind(loops, "q", "x")[-1]
    is_result = stage in (result.name for result in space.op.results)
    has_channel_planes = (is_result or space.role(stage) == Role.COLUMNS) and "c" in list(loops)[:-1]
    return "c" if has_channel_planes and space.algorithm == Algorithm.CHANNELS_INNER else None
