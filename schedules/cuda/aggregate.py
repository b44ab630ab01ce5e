"""`aggregate` on a GPU. A chunk is the shifts whose weights a block holds at one time."""

import math
from typing import Any

from tvmpatch.ops.algorithms import Algorithm
from tvmpatch.ops.parts.roles import Role

from ..space import Loop, Space, ceil_div, even_tile
from . import tiles, window_sums
from .common import Tile, are_enough, real_size, stage_in_shared
from .hardware import SHARED_BYTES, WARP
from .tiles import Share, Split, threads_of, tile_of, with_half_the_elements, with_half_the_threads

MOST_THREADS = 256


def register_tiles(space: Space) -> None:
    """For each chunk, a block stages its weights and some channels of the values in shared memory. Each thread keeps
    adjacent pixels of a few channels in registers. The channels share each weight, and a row of shifts its values."""
    op, sch = space.op, space.sch
    split, chunk = _fitted(space, _for_enough_blocks(space, _largest_split(space)))
    _, loops, threads = tiles.in_registers(space, split)
    chunks, shifts = zip(*(sch.split(loops.pop(name), [None, chunk.get(name, 1)]) for name in op.along("s")))
    rows_of_shifts = shifts[:-1] or [sch.add_unit_loop(shifts[0])]
    reads_vectors = list(split.values())[-1].elements > 1
    tiles.sum_in_order(space, "sums", [*chunks, *rows_of_shifts], [shifts[-1], *loops.values()], reads_vectors)
    for stage in space.with_role(Role.PADDED, Role.SHIFTED):
        stage_in_shared(space, stage, chunks[-1], threads)
    _stage_weights(space, chunks[-1], threads)


def _stage_weights(space: Space, chunk: Loop, threads: int) -> None:
    if space.algorithm == Algorithm.SEPARABLE:
        window_sums.place_with_reader(space, "spread", chunk, threads)
        stage_in_shared(space, "placed", chunk, threads)
    elif space.summed("spread"):
        window_sums.hold_in_shared(space, "spread", "spread", chunk, threads)
    else:
        stage_in_shared(space, "spread", chunk, threads)


def _extents(space: Space) -> dict[str, Any]:
    op = space.op
    return op.layout("gx") | {"c": op.channels // op.groups}


def _largest_split(space: Space) -> Split:
    """Its axes are the channels, the rows unless it is 1-D, and the columns."""
    channels = _extents(space)["c"]
    pixels = tiles.pixel_split(space, "x", adjacent=True)
    own = even_tile(channels, space.choose("channels", 4, [2, 8]))
    threads = even_tile(ceil_div(channels, own), space.choose("channel_threads", 4, [2, 8]))
    return {"c": Share(threads, own)} | pixels


def _for_enough_blocks(space: Space, split: Split) -> Split:
    """Shrink a tile until a small call has enough blocks, and a block not too many threads."""
    extents = _extents(space)
    _, *rows, columns = split
    if split["c"].elements > 2 and not are_enough(space, tile_of(split), extents):
        split = with_half_the_elements(split, "c", extents["c"])
    for name in [*rows, "c"] * 2:
        if threads_of(split) > WARP and not are_enough(space, tile_of(split), extents):
            split = with_half_the_threads(split, name, extents[name])
    while threads_of(split) > MOST_THREADS:
        name = "c" if split["c"].threads > 1 else max([*rows, columns], key=split.__getitem__)
        split = with_half_the_threads(split, name, extents[name])
    return split


def _fitted(space: Space, split: Split) -> tuple[Split, Tile]:
    """The split and the chunk that fit shared memory. The shifts and channels shrink first, and then the pixels."""
    op = space.op
    extents = _extents(space)
    across = f"s{len(op.axes) - 1}"
    _, *pixel_axes = split
    chunk = {across: even_tile(op.axes[-1].shifts, 24)}
    for _ in range(5):
        if not _fits(space, split, chunk):
            chunk = {across: even_tile(op.axes[-1].shifts, ceil_div(chunk[across], 2))}
        if not _fits(space, split, chunk):
            halve = with_half_the_threads if split["c"].threads > 1 else with_half_the_elements
            split = halve(split, "c", extents["c"])
    for name in pixel_axes * 7:
        if not _fits(space, split, chunk):
            split = with_half_the_threads(split, name, extents[name])
    return split, _with_rows_of_shifts(space, split, chunk) if len(op.axes) > 1 else chunk


def _with_rows_of_shifts(space: Space, split: Split, chunk: Tile) -> Tile:
    """A chunk takes as many rows of shifts as fit, and as divide them all."""
    down = f"s{len(space.op.axes) - 2}"
    shifts = space.op.axes[-2].shifts
    counts = range(2, space.choose("shifts_down", 3, [1, 9]) + 1)
    fitting = (n for n in counts if shifts % n == 0 and _fits(space, split, chunk | {down: n}))
    return chunk | {down: max(fitting, default=1)}


def _fits(space: Space, split: Split, chunk: Tile) -> bool:
    """Whether all that a block stages fits shared memory, with room to round the rows up."""
    op = space.op
    tile = tile_of(split)
    pixels = [tile.get(name, 1) for name in op.along("x")]
    weights = math.prod(pixels)
    if space.algorithm == Algorithm.SEPARABLE:
        weights += window_sums.elements(window_sums.spreading(op), pixels)
    with_halo = [n + (chunk.get(f"s{i}", 1) - 1) * abs(axis.step) for i, (n, axis) in enumerate(zip(pixels, op.axes))]
    per_channel = math.prod(with_halo[:-1]) * (with_halo[-1] + 3)
    if op.metric == "l1":  # It compares the values with a second image.
        per_channel += math.prod(pixels)
    if not tiles.stores_directly(space, split):
        per_channel += math.prod(pixels)
    return (math.prod(chunk.values()) * weights + tile["c"] * per_channel) * real_size(op) <= SHARED_BYTES
