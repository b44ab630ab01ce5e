"""Attention on a CPU. A task is one tile of a walk, and takes its whole box through each stage in turn."""

import functools
import math
from typing import Any

from tvmpatch.core.dtypes import real_type
from tvmpatch.ops.moving.walks import Tiling
from tvmpatch.ops.parts.roles import Role

from ..primitives import Bounded, DynamicTiles, Once, Optimistic, Prefetch, Turns
from ..space import Loop, Loops, Space, divisor
from ..walks import TILE_AXES, adds_to_bias, bias_tables, join, pairs, scatter_loops, sides_for, walks_of
from .common import evenly, real_lanes, tile, transpose, vectorize, volume

CHUNK = 8
BIAS_TASKS = 32  # A large batch gives the bias's gradient about so many.
LINE_FLOATS = 16  # A line of the cache holds so many.
SMALL_TILE = 2048  # The rows' own channels are a local tile, on the stack, if they are at most so many numbers.
COPYING = 0.25  # Fetching a column takes so much of the time that one vector of rows spends on it.
MOST_WASTE = 3  # A box may have so many times as many columns as a window.


def parameters(space: Space) -> dict[str, Any]:
    """More rows share each column, but have a larger box. With tiles `in_turn`, a task is a whole head."""
    op = space.op
    lanes = real_lanes(space)

    def cost(rows: int) -> float:
        return pairs(op, sides_for(op, rows)) * (1 + COPYING * lanes / rows)

    options = [rows for rows in (8, 16, 32, 64) if rows >= lanes]
    sides = sides_for(op, space.choose("rows", min(options, key=cost), options))
    in_turn = "mixed" not in op.walked_results and space.choose("in_turn", 1, [0])
    return {"tiling": Tiling(sides, CHUNK, in_turn=bool(in_turn), bias_tables=bias_tables(op, BIAS_TASKS))}


def pays(space: Space) -> bool:
    """Forwards, a tiny window is quicker one query at a time, as a tile would waste most of its pairs."""
    op = space.op
    sides = sides_for(op, real_lanes(space))
    box = math.prod(axis.kernel + max(side - axis.stride, 0) for axis, side in zip(op.along, sides))
    return op.result != "mixed" or op.channels < real_lanes(space) or box < MOST_WASTE * math.prod(op.taps.values())


def box_by_box(space: Space) -> None:
    """All the work is matrix products in registers, and a softmax with a row in each lane. That needs no sums across a
    vector, and so wins though a half or more of the pairs are wasted."""
    if real_type(space.op.dtype) == space.op.dtype and not space.op.additional and not space.choose("copies", 0, [1]):
        for stage in space.with_role(Role.COLUMN_COPY):
            if "c" in space.loops(stage):
                space.sch.compute_inline(stage)
    for stages in walks_of(space):
        _walk(space, stages)
    for stage in space.with_role(Role.BIAS_TABLE):
        _pass(space, space.loops(stage))
    for stage in space.with_role(Role.BIAS_SUMS):
        _sum_pass(space, stage)


def _sum_pass(space: Space, stage: str) -> None:
    loops = space.loops(stage)
    summed = [loops.pop(name) for name in space.summed(stage)]
    rows = [loops.pop("j")] if "j" in loops else []
    space.sch.reorder(*loops.values(), *summed, *rows)
    space.parallel(*loops.values())
    if rows:
        space.sch.decompose_reduction(stage, summed[0])
        vectorize(space, rows, real_lanes(space))


def _pass(space: Space, loops: Loops) -> None:
    *tasks, rows = loops.values()
    space.parallel(*tasks)
    vectorize(space, [rows], real_lanes(space))


def _walk(space: Space, stages: list[str]) -> None:
    ends = [stage for stage in stages if space.scattered(stage)]
    tiles, inner = _join_ends(space, ends)
    task = tiles[-1]
    take_turns = not all(space.attribute(stage, "once") for stage in ends)
    space.force_parallel(tiles[:2] if take_turns else tiles)
    space.mark(tiles[0], DynamicTiles())
    if adds_to_bias(space, ends):
        space.mark(tiles[0], Turns(bias_tables(space.op, BIAS_TASKS)))
    for stage, loops in inner.items():
        _store(space, stage, loops)

    for stage in reversed([each for each in stages if each not in ends]):
        role = space.role(stage)
        if role == Role.SUMS:
            _mix(space, stage, task)
        elif role == Role.DOTS:
            _dots(space, stage, task)
        elif role == Role.ROW_COPY:
            _transposed_copy(space, space.place(stage, task, "local" if _is_small(space, stage) else None))
        elif space.summed(stage):
            _along_columns(space, stage, task)
        else:
            _elements(space, space.place(stage, task))


def _join_ends(space: Space, ends: list[str]) -> tuple[list[Loop], dict[str, Loops]]:
    """Give a walk's scatters one nest of loops over the tiles. A plane lies within the loop over its head."""
    planes = space.with_role(Role.PLANE)
    outer, inner = {}, {}
    for end in (each for each in ends if each not in planes):
        stage, inner_loops = scatter_loops(space, end, functools.partial(_pass, space))
        outer[stage] = [inner_loops.pop(name) for name in TILE_AXES if name in inner_loops]
        inner[stage] = inner_loops
    if not planes:
        return join(space, outer, inner)

    head = _join_heads(space, outer, inner)
    for plane in planes:
        space.sch.compute_at(plane, head, preserve_unit_loops=True, index=0)
        stage, loops = scatter_loops(space, plane, lambda cleared: vectorize(space, [cleared["c"]], real_lanes(space)))
        outer[stage] = [loops.pop(name) for name in "hb" if name in loops]
        inner[stage] = loops
    # Each plane went before the others, and the joined loops must come after all their clearings.
    return join(space, dict(reversed(outer.items())), inner)


def _join_heads(space: Space, outer: dict[str, list[Loop]], inner: dict[str, Loops]) -> Loop:
    """Give those scatters and the planes' copies one loop over the heads, and update their loops."""
    heads = {stage: loops[:2] for stage, loops in outer.items()}
    within = {stage: dict(zip("hb"[4 - len(loops) :], loops[2:])) | inner[stage] for stage, loops in outer.items()}
    for copy in space.with_role(Role.PLANE_COPY):
        within[copy] = space.loops(copy)
        heads[copy] = [within[copy].pop(name) for name in "ng"]
    (_, head), within = join(space, {stage: heads[stage] for stage in space.stages() if stage in heads}, within)
    for stage, loops in within.items():
        if stage in outer:
            outer[stage] = [loops.pop(name) for name in "hb" if name in loops]
            inner[stage] = loops
        else:
            _channels(space, loops["c"], Prefetch(stores=_pixels_ahead(space, space.extent(loops["c"]) or 1, 8)))
    return head


def _pixels_ahead(space: Space, channels: int, pixels: int) -> int:
    return pixels * space.op.groups * channels


def _channels(space: Space, loop: Loop, ahead: Prefetch) -> None:
    vectorize(space, [loop], real_lanes(space))
    space.mark(loop, ahead)


def _store(space: Space, stage: str, loops: Loops) -> None:
    if "m" in loops:
        space.mark(loops["m"], Bounded())
        vectorize(space, [list(loops.values())[-1]], real_lanes(space))
        return
    space.mark(loops["j"], Once())
    if "c" in loops:
        _channels(space, loops["c"], Prefetch(stores=_next_tile(space, space.extent(loops["c"]) or 1)))


def _next_tile(space: Space, channels: int) -> int:
    """The elements from a query to its like in the next tile."""
    op = space.op
    side = parameters(space)["tiling"].sides[-1]
    return _pixels_ahead(space, channels, side * op.along[-1].dilation * op.sharing)


def _elements(space: Space, loops: Loops) -> None:
    last = list(loops)[-1]
    if "m" in loops:
        space.mark(loops["m"], Bounded())
    if last != "b":
        vectorize(space, [loops[last]], real_lanes(space))


def _is_small(space: Space, stage: str) -> bool:
    loops = space.loops(stage)
    return volume(space, [loops["c"], loops["j"]]) <= SMALL_TILE


def _transposed_copy(space: Space, loops: Loops) -> None:
    lanes = real_lanes(space)
    ahead = _next_tile(space, space.extent(loops["c"]) or 1)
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
    vectorize(space, [vector], max(length & -length, real_lanes(space)))
    space.unroll(unrolled)
    loops = space.place(stage, vector, "local")
    summed = [loops[name] for name in space.summed(stage)]
    tile = [loop for name, loop in loops.items() if name not in space.summed(stage)]
    steps = evenly(space, summed.pop(), most_terms)
    sch.reorder(*summed, *steps, *tile)
    space.unroll(steps[1], *tile)
    sch.decompose_reduction(stage, [*summed, *steps][0])
    return loops


def _dots(space: Space, stage: str, task: Loop) -> None:
    channels = space.extent(space.loops(stage)["c"]) or 1
    is_small = _is_small(space, stage)
    loops = space.hold(stage, task)
    length, count = _register_tile(space, space.extent(loops["j"]) or 1, CHUNK)
    row_tiles, rows = space.sch.split(loops["j"], [None, length])
    column_tiles, columns = space.sch.split(loops["p"], [None, count])
    space.sch.reorder(column_tiles, row_tiles, rows, columns)
    space.mark(loops["m"], Bounded())
    _product(space, stage, rows, columns, LINE_FLOATS)  # A step then prefetches one line for each column.
    if is_small:  # Otherwise the rows' own channels would be prefetched too.
        space.mark(rows, Prefetch(loads=_next_tile(space, channels)))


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
