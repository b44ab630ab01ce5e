"""The tiling of the image that `cost_volume` and `aggregate` share.

Blocks of channels that stay in cache gain about as much as adding up the blocks costs. Prefetching inside the
multiply-add loop, reading the first image in place, and huge pages for the tiles gain nothing.
"""

import math
from dataclasses import dataclass

from ..primitives import Overshoots, Ring, Rolls
from ..space import Loop, Loops, Space, even_tile
from .common import TILE_BYTES, pack


@dataclass
class Tiles:
    tasks: list[Loop]  # the last one goes down the image, except in 1-D
    columns: Loop  # over a task's vectors
    lanes: Loop
    registers: list[Loop]  # over a task's rows; empty in 1-D
    advance: int  # the rows of the image from one task to the next; 0 in 1-D
    nbytes: int  # of a task's padded copy of the shifted input

    @property
    def are_huge(self) -> bool:
        return self.nbytes > 64 * TILE_BYTES


def pixel_tiles(space: Space, loops: Loops, letter: str, rows: int, lanes: int) -> Tiles:
    """Cut the pixels into tasks of a few rows. A task copies its inputs with their halo. It is as wide as the cache
    allows, since long rows are what the processor prefetches."""
    w, sch = space.op, space.sch
    extents = list(w.along(letter).values())
    last = len(extents) - 1

    def nbytes(width: int) -> int:
        pixels = [1] * (last - 1) + [rows] * (last > 0) + [width]
        spans = [(n - 1) * a.stride + a.extent if letter == "o" else n for n, a in zip(pixels, w.axes)]
        halos = [(a.shifts - 1) * abs(a.step) for a in w.axes]
        weights = math.prod(pixels) * w.volume("s") * (letter == "x")
        copied = math.prod(map(sum, zip(spans, halos))) * (w.channels // w.groups) + weights
        return copied * space.target.vector_bytes // lanes

    widths = (128, 256) if extents[-1] or not last else (128,)  # a free width may be small
    fitting = [width for width in widths if nbytes(width) <= TILE_BYTES]
    if last and extents[-1] and nbytes(extents[-1]) <= 3 * TILE_BYTES:  # whole rows are worth spilling into L3
        fitting += [width for width in (128, 256, 512, 1024, 2048) if width < 2 * extents[-1]]
    width = space.choose("task_columns", max(fitting, default=64), [32, 64, 128, 256, 512, 1024])
    likely = extents[-1] or (w.usual if last else None)
    vectors = even_tile(likely and -(-likely // lanes), width // lanes)
    across, columns, lane = sch.split(loops[f"{letter}{last}"], [None, vectors, lanes])
    space.mark(lane, Overshoots())
    tasks = [loops["n"], loops["g"], *(loops[f"{letter}{i}"] for i in range(last - 1)), across]
    if not last:
        return Tiles(tasks, columns, lane, [], 0, nbytes(vectors * lanes))
    down, inner = sch.split(loops[f"{letter}{last - 1}"], [None, rows])
    advance = rows * (w.axes[-2].stride if letter == "o" else 1)
    return Tiles([*tasks, down], columns, lane, [inner], advance, nbytes(vectors * lanes))


def pack_inputs(space: Space, tiles: Tiles, lanes: int, few: bool = False) -> None:
    """Copy each task's inputs, for a kernel that reads all channels at a time, or a `few`. Huge strides or shifts would
    make the copy huge, so then they are read in place."""
    w, sch = space.op, space.sch
    if tiles.are_huge:
        for stage in space.stages("first", "second"):
            sch.compute_inline(stage)
        return
    rows_outermost = space.choose("rows_outermost", int(not few), [0, 1])
    planes = space.choose("planes_ahead", 1, [0, 2, 4])
    ahead = space.step(1, "c", planes * (not w.channels_last))
    transposed = w.channels_last and w.channels // w.groups >= 4
    for stage in space.stages("first", "second"):
        # A tile is a short piece of each channel, which the processor's own prefetcher does not foresee.
        loops = pack(space, stage, tiles.tasks[-1], lanes, ahead, transposed)
        rows = loops.get(f"x{len(w.axes) - 2}")
        if stage == "second" and tiles.advance and (space.extent(rows) or 0) > tiles.advance:
            space.mark(tiles.tasks[-1], Rolls(tiles.advance))
            space.mark(rows, Ring())
        if rows_outermost:  # so that the channels of a row are near each other
            sch.transform_layout(stage, ("write", 0), lambda *i: (*i[:2], *i[3:-1], i[2], i[-1]))
        sch.storage_align(stage, 0, len(w.axes) + 1, lanes, 0)
        if few and len(w.axes) > 1:
            stagger(space, stage, len(w.axes), lanes)


def stagger(space: Space, stage: str, axis: int, lanes: int) -> None:
    """Make a step along that axis an odd number of vectors, or the steps would share a few sets of the cache."""
    space.sch.storage_align(stage, 0, axis, 2 * lanes, lanes)
