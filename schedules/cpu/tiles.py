"""The tiling of the image that `cost_volume` and `aggregate` share on a CPU.

Blocks of channels that stay in cache gain about as much as adding up the blocks costs. Prefetching inside the
multiply-add loop, reading the first image in place, and huge pages for the tiles gain nothing.
"""

import math
from dataclasses import dataclass

from tvmpatch.ops.parts.roles import Role

from ..primitives import Overshoots, Ring, Rolls
from ..space import Loop, Loops, Space, ceil_div, even_tile
from .common import pack, real_lanes
from .hardware import TILE_BYTES


@dataclass
class Tiles:
    tasks: list[Loop]  # The last one goes down the image, except in 1-D.
    columns: Loop  # It goes over the vectors of a task's row.
    lanes: Loop
    registers: list[Loop]  # It goes over a task's rows. There is none in 1-D.
    advance: int  # The next task starts so many rows further down the image. This is 0 in 1-D.
    nbytes: int  # A task's padded copies take so many bytes.

    @property
    def are_huge(self) -> bool:
        return self.nbytes > 64 * TILE_BYTES


def pixel_tiles(space: Space, loops: Loops, kind: str, rows: int, lanes: int) -> Tiles:
    """Cut the result's axes of that kind, windows "o" or pixels "x", into tasks of so many rows."""
    op = space.op
    sch = space.sch
    last = len(space.op.axes) - 1
    width = space.choose("task_columns", _widest(space, kind, rows), [32, 64, 128, 256, 512, 1024])
    likely_columns = op.along(kind)[f"{kind}{last}"] or (op.size_hint if last else None)
    vectors = even_tile(ceil_div(likely_columns, lanes), width // lanes)
    across, columns, lane = sch.split(loops[f"{kind}{last}"], [None, vectors, lanes])
    space.mark(lane, Overshoots())
    tasks = [loops["n"], loops["g"], *(loops[f"{kind}{i}"] for i in range(last - 1)), across]
    nbytes = _copy_bytes(space, kind, rows, vectors * lanes)
    if not last:
        return Tiles(tasks, columns, lane, [], 0, nbytes)
    down, own_rows = sch.split(loops[f"{kind}{last - 1}"], [None, rows])
    advance = rows * op.axes[-2].stride if kind == "o" else rows
    return Tiles([*tasks, down], columns, lane, [own_rows], advance, nbytes)


def _widest(space: Space, kind: str, rows: int) -> int:
    """A task is as wide as the cache allows, since long rows are what the processor prefetches."""
    *leading, columns = space.op.along(kind).values()
    widths = (128, 256) if columns or not leading else (128,)  # A dynamic width may be small.
    fitting = [width for width in widths if _copy_bytes(space, kind, rows, width) <= TILE_BYTES]
    if leading and columns and _copy_bytes(space, kind, rows, columns) <= 3 * TILE_BYTES:
        # Whole rows are worth spilling into L3.
        fitting += [width for width in (128, 256, 512, 1024, 2048) if width < 2 * columns]
    return max(fitting, default=64)


def _copy_bytes(space: Space, kind: str, rows: int, width: int) -> int:
    """The bytes that a task copies: the shifted input with its halo, and for `aggregate` the weights."""
    op = space.op
    tile = [1, rows, width][-len(op.axes) :]
    if kind == "o":
        spans = [(n - 1) * axis.stride + axis.extent for n, axis in zip(tile, op.axes)]
        weights = 0
    else:
        spans = tile
        weights = math.prod(tile) * op.volume("s")
    pixels = math.prod(span + (axis.shifts - 1) * abs(axis.step) for span, axis in zip(spans, op.axes))
    return (pixels * (op.channels // op.groups) + weights) * space.target.vector_bytes // real_lanes(space)


def pack_inputs(space: Space, tiles: Tiles, lanes: int, reads_few_channels: bool = False) -> None:
    """Copy each task's inputs with their padding. Huge strides or shifts would make the copies huge, and then the
    inputs are read in place."""
    op = space.op
    sch = space.sch
    rank = len(space.op.axes)
    stages = space.with_role(Role.PADDED, Role.SHIFTED)
    if tiles.are_huge:
        for stage in stages:
            sch.compute_inline(stage)
        return
    rows_outermost = space.choose("rows_outermost", int(not reads_few_channels), [0, 1])
    # A tile is a short piece of each channel's plane, which the processor's own prefetcher does not foresee.
    planes_ahead = space.choose("planes_ahead", 1, [0, 2, 4])
    ahead = 0 if op.channels_last else space.step(1, "c", planes_ahead)
    transposed = op.channels_last and op.channels // op.groups >= 4
    for stage in stages:
        loops = pack(space, stage, tiles.tasks[-1], lanes, ahead, transposed)
        if space.role(stage) == Role.SHIFTED and tiles.advance:
            _keep_shared_rows(space, tiles, loops[f"x{rank - 2}"])
        if rows_outermost:  # The channels of a row are then near each other.
            sch.transform_layout(stage, ("write", 0), lambda *i: (*i[:2], *i[3:-1], i[2], i[-1]))
        sch.storage_align(stage, 0, rank + 1, lanes, 0)
        if reads_few_channels and rank > 1:
            stagger(space, stage, rank, lanes)


def _keep_shared_rows(space: Space, tiles: Tiles, rows: Loop) -> None:
    """The next task down the image needs most of the same rows, so it copies only the new ones."""
    if (space.extent(rows) or 0) > tiles.advance:
        space.mark(tiles.tasks[-1], Rolls(tiles.advance))
        space.mark(rows, Ring())


def stagger(space: Space, stage: str, axis: int, lanes: int) -> None:
    """Make a step along that axis an odd number of vectors, or the steps would share a few sets of the cache."""
    space.sch.storage_align(stage, 0, axis, 2 * lanes, lanes)
