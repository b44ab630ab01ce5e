"""`blend` on a CPU: adding a row of tiles to the canvas of `map_tiles`."""

from ..space import Space
from .common import lanes_of, real_lanes, tile, vectorize


def piece_by_piece(space: Space) -> None:
    """Cut a row of the canvas at the tiles' starts. Each piece then has a fixed set of tiles, which it reads densely,
    and the canvas is read and written once.

    No loop of dynamic length is vectorized, as its last step would add some elements twice.
    """
    op = space.op
    loops = space.loops("out")
    last = len(space.op.axes) - 1
    lanes = min(lanes_of(space, op.dtype), 16) if op.reduce == "pick" else real_lanes(space)
    within_pixel = ("c", "z") if op.channels_last else ("z",)
    pixel = [loops.pop(name) for name in within_pixel if name in loops]
    pieces, columns = space.sch.split(loops.pop(f"x{last}"), [None, op.axes[-1].stride])
    *tasks, innermost = loops.values()
    if last:  # A task's rows are neighbours, for the processor's prefetcher.
        bands, _ = tile(space, innermost, space.choose("task_rows", 16, [4, 64]))
        space.parallel(*tasks, bands)
    else:
        space.parallel(*tasks, innermost, pieces)
    vector = pixel if op.channels_last and op.channels >= lanes // 2 else [columns, *pixel]
    vectorize(space, vector, lanes)
    space.accumulate("sums", vector[-1], [f"j{last}"], space.choose("unroll", 8, [1, 4]))
