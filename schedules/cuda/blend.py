"""One thread per element of the box that the tiles span, so there are no atomics, and a warp runs along a row."""

from ..elementwise import elementwise
from ..space import Space
from .common import thread_each


def blend(space: Space) -> None:
    loops = list(space.loops("out").values())
    thread_each(space, loops, space.choose("threads", 256, [64, 128, 512]))
    elementwise(space, loops[-1], (f"j{len(space.workload.axes) - 1}",), space.choose("unroll", 8, [1, 4]))
