"""One thread per element of the image gathers its own terms: no atomics, and one modulo per axis rather than per tap.
With the taps unrolled, a thread has all its loads in flight at once."""

from ..elementwise import elementwise, inner_taps
from ..space import Space
from .common import thread_each


def combine(space: Space) -> None:
    loops = list(space.loops("out").values())
    thread_each(space, loops, space.choose("threads", 256, [64, 128, 512]))
    elementwise(space, loops[-1], inner_taps(space), space.choose("unroll", 16, [1, 4, 64]))
