"""The direct `cost_volume` on a GPU. A small call also splits its channels into slices, each with threads of its
own."""

import math

from ..space import Space, even_tile
from . import tiles
from .common import Tile, are_enough, real_size, stage_in_shared
from .hardware import SHARED_BYTES, WARP
from .tiles import Share, Split, threads_of, tile_of, with_half_the_elements, with_half_the_threads

MOST_THREADS = 320


def register_tiles(space: Space) -> None:
    """A block stages a few channels of both images in shared memory, the second with its halo. Each thread keeps
    adjacent pixels by a row of shifts in registers, so that most values of the second image serve several sums."""
    op = space.op
    split = _shrunk(space, _largest_split(space))
    slices = _slices(space, split)
    room = (SHARED_BYTES - _sums_bytes(space, split, slices)) // (_channel_bytes(space, tile_of(split)) * slices)
    chunk = even_tile(op.channels // op.groups // slices, min(space.choose("channels", 8, [4, 16]), room))

    stage, loops, threads = tiles.in_registers(space, split, slices)
    channels, *taps = (loops.pop(name) for name in space.summed(stage))
    chunks, channels = space.sch.split(channels, [None, chunk])
    reads_vectors = split[f"o{len(op.axes) - 1}"].elements > 1
    row_of_taps = [taps.pop()] if reads_vectors else []
    tiles.sum_in_order(space, stage, [chunks, channels, *taps], [*row_of_taps, *loops.values()], reads_vectors)
    stage_in_shared(space, "first", chunks, threads)
    stage_in_shared(space, "second", chunks, threads)


def a_row_fits(space: Space) -> bool:
    """Shared memory must hold four channels of a warp's windows."""
    return _channel_bytes(space, {f"o{len(space.op.axes) - 1}": WARP}) <= SHARED_BYTES // 4


def _largest_split(space: Space) -> Split:
    """Its axes are the vertical shifts, the horizontal shifts, the rows and the columns. In 1-D it has two of those."""
    op = space.op
    extents = space.op.layout("gso")
    *leading, across = op.along("s")
    adjacent = op.axes[-1].stride == 1 and op.axes[-1].kernel <= 4
    has_shifts_down = leading and extents[leading[-1]] > 2
    pixels = tiles.pixel_split(space, "o", adjacent, 32 if has_shifts_down else 128)
    *_, columns = pixels.values()
    shifts = even_tile(extents[across], min(space.choose("sums", 64, [32, 96]) // columns.elements, 32))
    down = {name: Share(even_tile(extents[name], space.choose("shifts_down", 9, [1, 3, 5]))) for name in leading[-1:]}
    return down | {across: Share(1, shifts)} | pixels


def _shrunk(space: Space, split: Split) -> Split:
    """Shrink a tile until it fits and there are enough blocks, first along the axes that lose the least by it."""
    extents = space.op.layout("gso")
    across = f"s{len(space.op.axes) - 1}"
    *vertical, columns = (name for name in split if name != across)

    def suits(split: Split) -> bool:
        return _fits(space, split, 1) and are_enough(space, tile_of(split), extents)

    for name in vertical * 4:
        if not suits(split):
            split = with_half_the_threads(split, name, extents[name])
    for _ in range(2):
        if not suits(split) and tile_of(split)[columns] > WARP:
            split = with_half_the_threads(split, columns, extents[columns])
    while not _fits(space, split, 1) and split[across].elements > 1:
        split = with_half_the_elements(split, across, extents[across])
    return split


def _slices(space: Space, split: Split) -> int:
    slices = space.choose("slices", 1, [2, 4])
    if not _fits(space, split, slices):
        slices = 1
    channels = space.op.channels // space.op.groups
    while space.least_tasks > 1 and 8 * slices <= channels and _fits(space, split, 2 * slices):
        slices *= 2
    return slices


def _fits(space: Space, split: Split, slices: int) -> bool:
    sums = _sums_bytes(space, split, slices)
    staged = slices * _channel_bytes(space, tile_of(split))
    has_room = sums <= SHARED_BYTES * 0.6 and sums + 4 * staged <= SHARED_BYTES
    channels = space.op.channels // space.op.groups
    return has_room and threads_of(split) * slices <= MOST_THREADS and channels % slices == 0


def _channel_bytes(space: Space, tile: Tile) -> int:
    """The shared memory for one channel of both images, with room to round their rows up."""
    axes = [(axis, tile.get(f"o{i}", 1), tile.get(f"s{i}", 1)) for i, axis in enumerate(space.op.axes)]
    first = [(windows - 1) * axis.stride + axis.extent for axis, windows, _ in axes]
    second = [size + (shifts - 1) * abs(axis.step) for size, (axis, _, shifts) in zip(first, axes)]
    return sum(math.prod(sizes[:-1]) * (sizes[-1] + 3) for sizes in (first, second)) * real_size(space.op)


def _sums_bytes(space: Space, split: Split, slices: int) -> int:
    """The shared memory for the sums, if they pass through it."""
    if slices == 1 and tiles.stores_directly(space, split):
        return 0
    return math.prod(tile_of(split).values()) * slices * real_size(space.op)
