"""Attention on a CPU. A tile of a walk takes its whole box through one stage after another."""

import functools
import math
from typing import Any

from tvmpatch.core.dtypes import real_type
from tvmpatch.ops.moving.walks import Tiling
from tvmpatch.ops.parts.roles import Role

from ..primitives import Bounded, DynamicTiles, Once, Turns
from ..space import Loop, Loops, Space
from ..walks import TILE_AXES, adds_to_bias, bias_tables, join, pairs, scatter_loops, sides_for, walks_of
from . import walk_stages
from .common import real_lanes, vectorize

CHUNK = 8
BIAS_TASKS = 32  # A large batch gives the bias's gradient about so many.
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
    can_read_in_place = real_type(space.op.dtype) == space.op.dtype and not space.op.additional
    if can_read_in_place and not space.choose("copies", 0, [1]):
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
    take_turns = not all(space.attribute(stage, "once") for stage in ends)
    space.force_parallel(tiles[:2] if take_turns else tiles)
    space.mark(tiles[0], DynamicTiles())
    if adds_to_bias(space, ends):
        space.mark(tiles[0], Turns(bias_tables(space.op, BIAS_TASKS)))
    op = space.op
    next_tile = parameters(space)["tiling"].sides[-1] * op.along[-1].dilation * op.sharing
    for loops in inner.values():
        _store(space, loops, next_tile)
    for stage in reversed([each for each in stages if each not in ends]):
        walk_stages.place(space, stage, tiles[-1], next_tile)


def _join_ends(space: Space, ends: list[str]) -> tuple[list[Loop], dict[str, Loops]]:
    """Give a walk's scatters one nest of loops over the tiles. A plane lies within the loop over its head."""
    planes = space.with_role(Role.PLANE)
    nests = dict(scatter_loops(space, end, functools.partial(_pass, space)) for end in ends if end not in planes)
    if not planes:
        return join(space, nests, TILE_AXES)

    head, nests = _join_heads(space, nests)
    for plane in planes:
        space.sch.compute_at(plane, head, preserve_unit_loops=True, index=0)
        stage, loops = scatter_loops(space, plane, lambda cleared: vectorize(space, [cleared["c"]], real_lanes(space)))
        # This plane went before all else, and the joined loops must come after every clearing.
        nests = {stage: loops} | nests
    return join(space, nests, "hb")


def _join_heads(space: Space, nests: dict[str, Loops]) -> tuple[Loop, dict[str, Loops]]:
    """Give those scatters and the planes' copies one loop over the heads. This gives that loop, and the scatters' loops
    within it, with the first stage's last."""
    copies = {copy: space.loops(copy) for copy in space.with_role(Role.PLANE_COPY)}
    every = nests | copies
    (_, head), within = join(space, {stage: every[stage] for stage in space.stages() if stage in every}, "ng")
    for copy in copies:
        walk_stages.store_channels(space, within[copy]["c"], pixels_ahead=8)
    return head, {stage: within[stage] for stage in reversed(nests)}


def _store(space: Space, loops: Loops, pixels_ahead: int) -> None:
    if "m" in loops:
        space.mark(loops["m"], Bounded())
        vectorize(space, [list(loops.values())[-1]], real_lanes(space))
        return
    space.mark(loops["j"], Once())
    if "c" in loops:
        walk_stages.store_channels(space, loops["c"], pixels_ahead)
