"""For a few rows of shifts at a time, a block stages their weights and some channels of the values in shared memory.
Each thread keeps adjacent pixels of a few channels in registers. The channels share each weight, and the shifts along a
row share the values."""

import math

from ..space import Space, even_tile
from . import boxes, tiles
from .common import SHARED_BYTES, WARP, Tile, are_enough, real_size, share
from .tiles import Split, halved, threads_of, tile_of

MOST_THREADS = 256


def aggregate(space: Space) -> None:
    w, sch = space.op, space.sch
    split, chunk = _split(space)
    _, loops, threads = tiles.in_registers(space, split)
    outer, inner = zip(*(sch.split(loops.pop(name), [None, chunk.get(name, 1)]) for name in w.along("s")))
    rolled = [*outer, *inner[:-1]] if len(inner) > 1 else [*outer, sch.add_unit_loop(inner[0])]
    wide = [*split.values()][-1][1] > 1
    tiles.sum_in_order(space, "sums", rolled, [inner[-1], *loops.values()], wide)

    for stage in space.stages("first", "second"):
        share(space, stage, outer[-1], threads)
    if space.algorithm == "separable":
        boxes.in_shared(space, "spread", outer[-1], threads)
        share(space, "placed", outer[-1], threads)
    elif space.summed("spread"):
        boxes.hold(space, "spread", "spread", outer[-1], threads)
    else:
        share(space, "spread", outer[-1], threads)


def _split(space: Space) -> tuple[Split, Tile]:
    """With the shifts that are staged at a time."""
    w, channels = space.op, space.op.channels // space.op.groups
    extents, (*down, across) = w.layout("gx") | {"c": channels}, w.along("s")
    pixels = tiles.pixel_split(space, "x", True)
    each = even_tile(channels, space.choose("channels", 4, [2, 8]))
    split = {"c": (even_tile(-(-channels // each), space.choose("channel_threads", 4, [2, 8])), each)} | pixels
    *rows, columns = pixels
    chunk = {across: even_tile(w.axes[-1].shifts, 24)}

    def fits(chunk: Tile) -> bool:
        return _nbytes(space, split, chunk) <= SHARED_BYTES

    for name, part in [("c", 1), *((name, 0) for name in [*rows, "c"] * 2)]:
        worth_it = split[name][1] > 2 if part else threads_of(split) > WARP
        if worth_it and not are_enough(space, tile_of(split), extents):
            split = halved(split, name, extents[name], part)
    while threads_of(split) > MOST_THREADS:
        split = halved(split, name := "c" if split["c"][0] > 1 else max(pixels, key=split.__getitem__), extents[name])
    for _ in range(5):
        if not fits(chunk):
            chunk = {across: even_tile(w.axes[-1].shifts, -(-chunk[across] // 2))}
        if not fits(chunk):
            split = halved(split, "c", channels, split["c"][0] == 1)
    for name in [*rows, columns] * 7:
        split = split if fits(chunk) else halved(split, name, extents[name])
    for name in down[-1:]:
        shifts, most = w.axes[-2].shifts, space.choose("shifts_down", 3, [1, 9])
        chunk[name] = max(n for n in range(1, most + 1) if n == 1 or (shifts % n == 0 and fits(chunk | {name: n})))
    return split, chunk


def _nbytes(space: Space, split: Split, chunk: Tile) -> int:
    """Of shared memory, with room to round the rows up."""
    w, tile = space.op, tile_of(split)
    pixels = [tile.get(name, 1) for name in w.along("x")]
    halo = [n + (chunk.get(f"s{i}", 1) - 1) * abs(axis.step) for i, (n, axis) in enumerate(zip(pixels, w.axes))]
    weights = math.prod(pixels) + (boxes.elements(boxes.spreading(w), pixels) if space.algorithm == "separable" else 0)
    own = math.prod(pixels) * ((w.metric == "l1") + (not tiles.stores_directly(space, split)))
    values = math.prod(halo[:-1]) * (halo[-1] + 3)
    return (math.prod(chunk.values()) * weights + tile["c"] * (values + own)) * real_size(w)
