"""A block stages a few channels of the values in shared memory, with their halo. Each thread keeps those channels'
sums in registers, and reads each of its weights once, straight from the result's coalesced neighbours."""

from ..space import Space, even_tile
from .common import bind, channels_that_fit, pixel_tiles, share


def aggregate(space: Space) -> None:
    w, sch = space.op, space.sch
    loops, rank = space.loops("out"), len(w.axes)
    pixels = pixel_tiles(space, loops, "x", space.choose("rows", 2, [1, 4]) if rank > 1 else 1)
    room = channels_that_fit(space, [size + (a.shifts - 1) * abs(a.step) for size, a in zip(pixels.sizes, w.axes)])
    channels = even_tile(w.channels // w.groups, min(space.choose("channels", 16, [4, 8]), room or 8))
    outer, inner = sch.split(loops["c"], [None, channels])
    sch.reorder(*pixels.blocks, outer, *pixels.threads, inner, *pixels.registers)
    space.parallel(*pixels.blocks, outer)
    bind(space, pixels.threads)
    space.unroll(inner, *pixels.registers)

    sums = space.accumulate("sums", pixels.threads[-1])
    space.unroll(space.place("spread", sums[f"s{rank - 1}"], "local")[f"x{max(rank - 2, 0)}"])
    for stage in space.stages("first"):
        space.unroll(*space.place(stage, pixels.threads[-1], "local").values())
    if room:
        share(space, "second", pixels.threads[-1])
    else:
        sch.compute_inline("second")
