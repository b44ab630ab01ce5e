"""Attention on a GPU. A block is one tile of a walk, and each of its warps has 16 rows in registers.

The block takes its box a chunk at a time through shared memory. See `tvmpatch.backends.cuda.codegen.warps`.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.ops.moving.walks import Tiling
from tvmpatch.ops.parts.roles import Role

from ..primitives import (
    Atomic,
    Bounded,
    Columns,
    Once,
    Optimistic,
    Primitive,
    Rows,
    RunningPeak,
    Skips,
    Steps,
    Turns,
    WarpProduct,
)
from ..space import Loop, Loops, Space, ceil_div, sized
from ..walks import TILE_AXES, adds_to_bias, bias_tables, join, scatter_loops, sides_for, walks_of
from .common import real_size, thread_each
from .hardware import MULTIPROCESSORS, SHARED_BYTES, VECTOR_BYTES, WARP, most_shared_bytes
from .warp_tiles import WARP_ROWS, fetch, grid_of_warps, in_registers, multiply, start_at, uses_tensor_cores

ATOMIC_TABLES = 32  # The atomic additions for the bias spread over about so many tables.
MOST_IN_SUMS = 128  # So many of a thread's registers may hold sums with channels.
MOST_HELD = 192  # So many may hold those and the rows' own channels.
# These go on the loop over a stage's rows.
MARKS: dict[str | None, Primitive] = {Role.PEAK: RunningPeak(), Role.CHUNK_TEST: Skips(), Role.SEEN_TOTAL: Optimistic()}


def is_legal(space: Space) -> bool:
    """Two of the narrowest chunks must fit shared memory."""
    return _shared_bytes(space, _step(space)) <= most_shared_bytes(space.target)


def parameters(space: Space) -> dict[str, Any]:
    op = space.op
    chunks = [each for each in (32, 16, 8, 64) if each >= _step(space) and _shared_bytes(space, each) <= SHARED_BYTES]
    chunks = chunks or [_step(space)]
    per_remainder = math.prod(ceil_div(sized(size), axis.dilation) for size, axis in zip(op.size, op.along))
    rows = next((each for each in (16, 32) if per_remainder <= each), 64)
    widest = max(_padded(space, op.channels), _padded(space, op.value_width))
    tiling = Tiling(
        sides_for(op, space.choose("rows", rows, [16, 32, 64])),
        space.choose("chunk", chunks[0], chunks),
        channel_step=_step(space),
        in_one_pass=True,
        most_sums=2 if 2 * _registers(widest, real_size(op)) <= MOST_IN_SUMS else 1,
        bias_tables=bias_tables(op, MULTIPROCESSORS if op.ordered else ATOMIC_TABLES),
    )
    return {"tiling": tiling}


def chunk_by_chunk(space: Space) -> None:
    """The scores of a chunk never leave the registers: one product's result is the next one's factor. Each column that
    is fetched serves all the block's rows."""
    for stage in space.with_role(Role.PIXEL_NUMBERS, Role.BIAS_TABLE):
        space.sch.compute_inline(stage)
    for stages in walks_of(space):
        _walk(space, stages)
    for stage in space.with_role(Role.BIAS_SUMS):
        loops = space.loops(stage)
        (terms,) = map(loops.pop, space.summed(stage))
        _pass(space, loops)
        start_at(space, stage, terms)  # An empty batch has no terms.


def _step(space: Space) -> int:
    """A product's terms come in multiples of this."""
    return 16 if uses_tensor_cores(space) else 8


def _padded(space: Space, channels: int) -> int:
    return ceil_div(channels, _step(space)) * _step(space)


def _shared_bytes(space: Space, chunk: int) -> int:
    """A column has a key and a value, a gap after each, and a few numbers."""
    op = space.op
    channels = _padded(space, op.channels) + _padded(space, op.value_width)
    return 2 * chunk * (channels * DTYPES[op.dtype].size + 6 * VECTOR_BYTES)


def _registers(columns: int, size: int) -> int:
    """What a lane needs for a warp's tile of so many columns, whose elements have that size."""
    return WARP_ROWS * columns * size // (4 * WARP)


def _pass(space: Space, loops: Loops) -> None:
    thread_each(space, list(loops.values()), 256)


def _walk(space: Space, stages: list[str]) -> None:
    ends = [stage for stage in stages if space.scattered(stage)]
    others = [stage for stage in stages if stage not in ends]
    threads = (space.extent(space.loops(ends[0])["j"]) or 1) // WARP_ROWS * WARP
    sums, own, dots = (_held(space, stages, role) for role in (Role.SUMS, Role.ROW_COPY, Role.DOTS))
    reloads = sums + own > MOST_HELD
    in_order = space.op.ordered and adds_to_bias(space, ends)
    _read_padding_too(space, ends)

    (*tiles, warp), inner = _join_ends(space, ends)
    grid_of_warps(space, tiles[:-1] if in_order else tiles, warp, sums + dots + (0 if reloads else own))
    if in_order:  # One block takes all the tiles that add to its table.
        space.mark(tiles[0], Turns(bias_tables(space.op, MULTIPROCESSORS)))
    for loops in inner.values():
        _store(space, loops)
    for stage in reversed(others):
        _place(space, stage, warp, threads, reloads)


def _place(space: Space, stage: str, warp: Loop, threads: int, reloads: bool) -> None:
    """If a warp `reloads` its rows' channels, it reads them again for each chunk, as its registers are too few."""
    role = space.role(stage)
    if role in (Role.COLUMN_COPY, Role.BOX_POSITIONS):
        loops = space.place(stage, warp, "shared")
        _steps(space, loops)
        # Each thread keeps to one column, and so works out one pixel for all the tiles.
        sharing = max(threads // (space.extent(loops["p"]) or 1), 2)
        fetch(space, stage, loops["p"], loops.get("c"), sharing, _channels_of(space, stage))
    elif role == Role.ROW_COPY:
        _own_channels(space, stage, _terms_loop(space, stage) if reloads else warp)
    else:
        _on_fragments(space, stage, space.place(stage, warp, "local"), reloads)


def _join_ends(space: Space, ends: list[str]) -> tuple[list[Loop], dict[str, Loops]]:
    """Give a walk's scatters one nest of loops over the tiles and their warps."""
    nests = dict(scatter_loops(space, end, functools.partial(_pass, space)) for end in ends)
    for loops in nests.values():
        loops["w"], loops["j"] = space.sch.split(loops["j"], [None, WARP_ROWS])
    return join(space, nests, f"{TILE_AXES}w")


def _held(space: Space, stages: list[str], role: Role) -> int:
    """The registers that the stages of that role take."""
    chosen = [stage for stage in stages if space.role(stage) == role]
    columns = (space.extent(space.loops(stage)["p" if role == Role.DOTS else "c"]) or 1 for stage in chosen)
    return sum(_registers(count, DTYPES[space.dtype(stage)].size) for count, stage in zip(columns, chosen))


def _channels_of(space: Space, stage: str) -> int:
    """The channels of the array that a stage copies, or 0."""
    arrays = [each for each in space.op.inputs if each.name in space.sources(stage) and "c" in each.axes]
    return arrays[0].axes["c"] if arrays else 0


def _read_padding_too(space: Space, ends: list[str]) -> None:
    """A product fills whole squares, though a result may need only some of their channels."""

    def spans(axes: list[str], index: Loops, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
        return [(n * 0, n) if name == "c" else (index[name], index[name] + 1) for name, n in zip(axes, shape)]

    for stage in ends:
        for source in (each for each in space.sources(stage) if space.role(each) == Role.SUMS):
            space.reads(stage, source, functools.partial(spans, list(space.loops(source))))


def _steps(space: Space, loops: Loops) -> None:
    if "m" in loops:
        space.mark(loops["m"], Steps())
        space.mark(loops["m"], Bounded())


def _store(space: Space, loops: Loops) -> None:
    """A result, or the tables of the bias's gradient."""
    _steps(space, loops)
    space.mark(loops["j"], Rows())
    if "c" in loops:
        space.mark(loops["c"], Columns(paired=(space.extent(loops["c"]) or 1) % 2 == 0))
    if "p" in loops:
        space.mark(loops["p"], Columns())
        space.mark(loops["p"], Atomic())
    else:
        space.mark(loops["j"], Once())


def _own_channels(space: Space, stage: str, loop: Loop) -> None:
    loops = space.place(stage, loop, "local")
    in_registers(space, loops["j"], loops["c"], paired=_channels_of(space, stage) % 2 == 0)


def _terms_loop(space: Space, stage: str) -> Loop:
    """The loop in which the product that reads a stage takes 16 or 8 of its terms."""
    (product,) = space.sch.get_consumers(stage)
    loops = space.sch.get_loops(product)
    return next(outer for outer, inner in itertools.pairwise(loops) if WarpProduct.marks(space.sch.get(inner)))


def _on_fragments(space: Space, stage: str, loops: Loops, reloads: bool) -> None:
    role = space.role(stage)
    if "j" not in loops:  # Every thread works out where the box lies.
        return
    if role == Role.DOTS:
        terms = space.sch.split(loops["c"], [None, _step(space)]) if reloads else [loops["c"]]
        multiply(space, stage, terms, loops["p"], loops["j"], start=terms[0])
    elif role == Role.SUMS:
        space.sch.reorder(loops["m"], loops["p"], loops["c"], loops["j"])
        multiply(space, stage, [loops["p"]], loops["c"], loops["j"], start=loops["m"])
        space.mark(loops["p"], Optimistic())
    elif "p" in loops:
        space.sch.reorder(loops["m"], loops["j"], loops["p"])
        in_registers(space, loops["j"], loops["p"])
        if space.summed(stage):
            start_at(space, stage, loops["m"])
    else:
        space.mark(loops["j"], Rows())
    if role in MARKS:
        space.mark(loops["j"], MARKS[role])
    _steps(space, loops)
