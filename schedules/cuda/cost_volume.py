"""A block stages a few channels of both images in shared memory, the second with its halo. Each thread keeps adjacent
pixels by a row of shifts in registers, so that most values of the second image serve several sums. A small call also
splits its channels among threads."""

import math

from ..space import Space, even_tile
from . import tiles
from .common import SHARED_BYTES, WARP, Tile, are_enough, real_size, share
from .general import general
from .tiles import Split, halved, threads_of, tile_of

MOST_THREADS = 320


def cost_volume(space: Space) -> None:
    w, last = space.op, f"o{len(space.op.axes) - 1}"
    if _channel_bytes(space, {last: WARP}) > SHARED_BYTES // 4:
        return general(space)
    split, slices = _split(space)
    room = (SHARED_BYTES - _sums_bytes(space, split, slices)) // (_channel_bytes(space, tile_of(split)) * slices)
    chunk, wide = min(space.choose("channels", 8, [4, 16]), room), split[last][1] > 1

    stage, loops, threads = tiles.in_registers(space, split, slices)
    channels, *taps = (loops.pop(name) for name in space.summed(stage))
    outer, inner = space.sch.split(channels, [None, even_tile(w.channels // w.groups // slices, chunk)])
    unrolled = [taps.pop()] if wide else []
    tiles.sum_in_order(space, stage, [outer, inner, *taps], [*unrolled, *loops.values()], wide)
    share(space, "first", outer, threads)
    share(space, "second", outer, threads)


def _split(space: Space) -> tuple[Split, int]:
    """With the number of slices. The tile shrinks first along the axes that lose the least by it."""
    w, extents = space.op, space.op.layout("gso")
    channels, (*shifts, across) = w.channels // w.groups, w.along("s")
    adjacent = w.axes[-1].stride == 1 and w.axes[-1].kernel <= 4
    pixels = tiles.pixel_split(space, "o", adjacent, 32 if shifts and extents[shifts[-1]] > 2 else 128)
    *rows, columns = pixels
    count = even_tile(extents[across], min(space.choose("sums", 64, [32, 96]) // pixels[columns][1], 32))
    down = {name: (even_tile(extents[name], space.choose("shifts_down", 9, [1, 3, 5])), 1) for name in shifts[-1:]}
    split, slices = down | {across: (1, count)} | pixels, space.choose("slices", 1, [2, 4])

    def fits(slices: int) -> bool:
        sums, staged = _sums_bytes(space, split, slices), slices * _channel_bytes(space, tile_of(split))
        within = sums <= SHARED_BYTES * 0.6 and sums + 4 * staged <= SHARED_BYTES
        return within and threads_of(split) * slices <= MOST_THREADS and channels % slices == 0

    for name in [*down, *rows] * 4 + [columns] * 2:
        if not (fits(1) and are_enough(space, tile_of(split), extents)) and (
            name != columns or tile_of(split)[name] > WARP
        ):
            split = halved(split, name, extents[name])
    while not fits(1) and split[across][1] > 1:
        split = halved(split, across, extents[across], 1)
    slices = slices if fits(slices) else 1
    while space.least_tasks > 1 and 8 * slices <= channels and fits(2 * slices):
        slices *= 2
    return split, slices


def _channel_bytes(space: Space, tile: Tile) -> int:
    """Of both images' tiles, with room to round their rows up."""
    axes = [(axis, tile.get(f"o{i}", 1), tile.get(f"s{i}", 1)) for i, axis in enumerate(space.op.axes)]
    first = [(windows - 1) * axis.stride + axis.extent for axis, windows, _ in axes]
    second = [size + (shifts - 1) * abs(axis.step) for size, (axis, _, shifts) in zip(first, axes)]
    return sum(math.prod(sizes[:-1]) * (sizes[-1] + 3) for sizes in (first, second)) * real_size(space.op)


def _sums_bytes(space: Space, split: Split, slices: int) -> int:
    return (
        0
        if slices == 1 and tiles.stores_directly(space, split)
        else math.prod(tile_of(split).values()) * slices * real_size(space.op)
    )
