"""The schedule that applies to any operator: one thread per element, and per term of a scatter."""

from collections.abc import Sequence

from ..graph import arrange
from ..primitives import Atomic
from ..space import Space
from .common import thread_each


def plain(space: Space, threads: int = 256, unroll: Sequence[str] = (), most: int = 1) -> None:
    arrange(
        space,
        lambda loops: thread_each(space, [*loops.values()], threads),
        lambda loop: space.mark(loop, Atomic(threads)),
        unroll,
        most,
    )


def general(space: Space) -> None:
    plain(space, space.choose("threads", 256, [64, 128, 512]))
