"""`blend` on a GPU: adding a row of tiles to the canvas of `map_tiles`."""

from ..space import Space
from .general import plain


def thread_per_pixel(space: Space) -> None:
    """Each element of the box that the tiles span has one thread, so there are no atomics, and a warp runs along a
    row."""
    threads = space.choose("threads", 256, [64, 128, 512])
    tiles_in_row = f"j{len(space.op.axes) - 1}"
    plain(space, threads, [tiles_in_row], space.choose("unroll", 8, [1, 4]))
