"""A correlation in a half type, on tensor cores: see `tvmpatch.ops.parts.bands`.

A block is a tile, and each of its warps a run. The block fetches the other image a row at a time, for all its runs.
"""

import functools
from collections.abc import Sequence
from typing import Any

from tvmpatch.ops import Aggregate
from tvmpatch.ops.parts.bands import ALIGNED, RUN, Tile, pixels_in_reach, vector_of

from ..primitives import Columns, Once, Optimistic, Rows, Scatter, Skips, Steps, WarpTasks, Wide
from ..space import Loop, Loops, Space, ceil_div, divisor
from .hardware import WARP, has_tensor_cores, most_shared_bytes
from .warp_tiles import copy_vectors, fetch, grid_of_warps, in_registers, multiply

WARPS = 8
MOST_IN_FRAGMENTS = 160  # A lane's fragments may take so many registers.
ENOUGH_CHANNELS = 96  # On an H100, hand-written bands beat `register_tiles` from about so many on.


def is_legal(space: Space) -> bool:
    fits = bool(_tiles(space)) and _in_fragments(space, _most_channels(space)) <= MOST_IN_FRAGMENTS
    return has_tensor_cores(space.target) and fits


def pays(space: Space) -> bool:
    """Rows of an odd length could not be copied asynchronously."""
    return space.op.channels // space.op.groups >= ENOUGH_CHANNELS and vector_of(space.op) > 1


def parameters(space: Space) -> dict[str, Any]:
    tiles = _tiles(space)
    return {"tile": tiles[space.choose("band_tile", 0, range(len(tiles)))]}


def _tiles(space: Space) -> list[Tile]:
    """Those that fit shared memory, the largest first. Rows share nothing unless there are as many shifts down."""
    down, across = space.op.axes
    rows = next(count for count in (4, 2, 1) if count <= down.shifts)
    most_runs = min(WARPS // rows, ceil_div(across.size, RUN))
    tiles = dict.fromkeys([Tile(rows, most_runs), Tile(rows, ceil_div(most_runs, 2)), Tile(ceil_div(rows, 2), 1)])
    return [tile for tile in tiles if _shared_bytes(space, tile) <= most_shared_bytes(space.target)]


def _is_gradient(space: Space) -> bool:
    return isinstance(space.op, Aggregate)


def _most_channels(space: Space) -> int:
    """A block of a gradient takes only a part of the channels."""
    channels = space.op.channels // space.op.groups
    return RUN * divisor(channels // RUN, 128 // RUN) if _is_gradient(space) else channels


def _in_fragments(space: Space, channels: int) -> int:
    """Of a tile of 16 rows, a lane holds a number for every two columns. Two halves share a register."""
    reach = pixels_in_reach(space.op)
    return channels // 2 + reach // 4 if _is_gradient(space) else channels // 4 + reach // 2


def _shared_bytes(space: Space, tile: Tile) -> int:
    """What is fetched has two copies. Each line may have a gap after it."""
    op = space.op
    reach = pixels_in_reach(op)
    under = 2 * _most_channels(space) * ((tile.runs - 1) * RUN + reach + ALIGNED)
    line = (reach if _is_gradient(space) and op.transposed else RUN) + ALIGNED
    band = tile.rows * tile.runs * op.axes[1].shifts * line
    return 2 * (under + (2 * band if _is_gradient(space) else band))


def costs(space: Space) -> None:
    """A run's own pixels stay in registers. Its band goes through shared memory, so that the stores are whole
    sectors."""
    out = _scatter(space, "out", space.loops("out"), ["n", "g", "b", "w", "m", "s1", "v", "s0", "o0", "o1", "e"])
    _grid(space, [out[name] for name in "ngb"], out["w"], _most_channels(space))
    space.mark(out["m"], Once())
    space.mark(out["m"], Steps())
    space.mark(out["s1"], WarpTasks())
    space.unroll(out["e"])
    space.mark(out["e"], Wide())

    band = _scatter(space, "band", _each_step(space, "band", out["w"], "shared"), ["m", "j", "p", "s1"])
    in_registers(space, band["j"], band["p"])
    space.mark(band["m"], Once())
    _read_whole(space, "products", "under", "u")
    products = _each_step(space, "products", out["w"], "local")
    multiply(space, "products", [products["c"]], products["p"], products["j"], start=products["c"])
    own = space.place("own", out["w"], "local")
    in_registers(space, own["j"], own["c"])
    _for_all_runs(space, out["w"])


def aggregated(space: Space) -> None:
    """A run's sums stay in registers, and each step lays its weights out as a band there."""
    loops = space.loops("out")
    most = _most_channels(space)
    channels = space.choose("band_channels", most, [each for each in (32, 64) if most % each == 0])
    loops["part"], loops["c"] = space.sch.split(loops["c"], [None, channels])
    out = _scatter(space, "out", loops, ["n", "g", "b", "part", "w", "j", "x0", "x1", "c"])
    _grid(space, [out[name] for name in ("n", "g", "b", "part")], out["w"], channels)
    for name, primitive in (("j", Once()), ("j", Rows()), ("c", Columns())):
        space.mark(out[name], primitive)

    _read_whole(space, "sums", "under", "u")
    sums = space.place("sums", out["w"], "local")
    space.sch.reorder(sums["m"], sums["p"], sums["c"], sums["j"])
    multiply(space, "sums", [sums["p"]], sums["c"], sums["j"], start=sums["m"])
    space.mark(sums["p"], Optimistic())
    space.mark(sums["m"], Steps())
    _read_whole(space, "dense", "given", "s1")
    dense = _each_step(space, "dense", out["w"], "local")
    in_registers(space, dense["j"], dense["p"])

    given = _each_step(space, "given", out["w"], "shared")
    _, vector = space.sch.split(given["u"], [None, vector_of(space.op)])
    space.mark(given["s1"], WarpTasks())
    copy_vectors(space, "given", vector)
    _for_all_runs(space, out["w"])


def _scatter(space: Space, stage: str, loops: Loops, order: Sequence[str]) -> Loops:
    space.sch.reorder(*(loops[name] for name in order))
    for name in space.scattered(stage):
        space.mark(loops[name], Scatter())
    return loops


def _grid(space: Space, blocks: list[Loop], warps: Loop, channels: int) -> None:
    grid_of_warps(space, blocks, warps, _in_fragments(space, channels))


def _each_step(space: Space, stage: str, warp: Loop, scope: str) -> Loops:
    loops = space.place(stage, warp, scope)
    space.mark(loops["m"], Steps())
    return loops


def _read_whole(space: Space, stage: str, source: str, axis: str) -> None:
    """The stage may read its source anywhere along that axis. Along the others, TVM's own bounds stand."""
    (region,) = (each.region for each in space.block(stage).reads if each.source.name == source)

    def spans(axes: list[str], _: Loops, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
        along = zip(axes, region, shape)
        return [(n * 0, n) if name == axis else (span.min, span.min + span.extent) for name, span, n in along]

    space.reads(stage, source, functools.partial(spans, list(space.loops(source))))


def _for_all_runs(space: Space, warp: Loop) -> None:
    meets = _each_step(space, "meets", warp, "local")
    space.mark(meets["j"], Rows())
    space.mark(meets["j"], Skips())
    under = _each_step(space, "under", warp, "shared")
    fetch(space, "under", under["c"], under["u"], WARP, space.op.axes[1].size)
