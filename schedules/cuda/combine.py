"""One thread per element of the image gathers its own terms: no atomics, and one modulo per axis rather than per tap.
With the taps unrolled, a thread has all its loads in flight at once."""

from ..graph import inner_taps
from ..space import Space
from .general import plain


def combine(space: Space) -> None:
    plain(
        space, space.choose("threads", 256, [64, 128, 512]), inner_taps(space), space.choose("unroll", 16, [1, 4, 64])
    )
