"""A block stages a few channels of both images in shared memory, the second with its halo. Each thread keeps a tile of
rows by shifts in registers, where neighbouring rows share their loads."""

from ..space import Space, even_tile
from .common import bind, channels_that_fit, pixel_tiles, share


def cost_volume(space: Space) -> None:
    w, sch = space.op, space.sch
    loops, rank = space.loops("out"), len(w.axes)
    shared = rank > 1 and w.axes[-2].shifts > 2 and abs(w.axes[-2].step) == w.axes[-2].stride
    rows = space.choose("rows", 2 if shared else 1, [1, 2, 4]) if rank > 1 else 1
    down = even_tile(w.axes[-2].shifts, space.choose("shifts_down", 3 if shared else 1, [1, 2, 3])) if rank > 1 else 1
    across = even_tile(w.axes[-1].shifts, min(space.choose("sums", 56, [32, 80]) // (rows * down), 32))
    counts = [1, down, across][-rank:]

    pixels = pixel_tiles(space, loops, "o", rows)
    outer, inner = zip(*(sch.split(loops[f"s{i}"], [None, count]) for i, count in enumerate(counts)))
    sch.reorder(*pixels.blocks, *outer, *pixels.threads, *inner, *pixels.registers)
    space.parallel(*pixels.blocks, *outer)
    bind(space, pixels.threads)
    space.unroll(*inner, *pixels.registers)

    first = [(size - 1) * axis.stride + axis.extent for size, axis in zip(pixels.sizes, w.axes)]
    second = [size + (count - 1) * abs(axis.step) for size, count, axis in zip(first, counts, w.axes)]
    room = min(channels_that_fit(space, first, second), space.choose("channels", 8, [4, 16]))
    sums = space.accumulate("sums", pixels.threads[-1])
    if not room:
        sch.compute_inline("first")
        sch.compute_inline("second")
        return
    chunk = max(size for size in range(1, room + 1) if w.channels // w.groups % size == 0)
    chunks, _ = sch.split(sums["c"], [None, chunk])
    share(space, "first", chunks)
    share(space, "second", chunks)
