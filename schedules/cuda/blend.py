"""One thread per element of the box that the tiles span, so there are no atomics, and a warp runs along a row."""

from ..space import Space
from .general import plain


def blend(space: Space) -> None:
    plain(
        space,
        space.choose("threads", 256, [64, 128, 512]),
        [f"j{len(space.op.axes) - 1}"],
        space.choose("unroll", 8, [1, 4]),
    )
