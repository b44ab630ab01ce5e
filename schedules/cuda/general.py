"""CUDA's strategies that apply to any operator."""

from collections.abc import Sequence

from ..graph import arrange
from ..primitives import Atomic, ThreadEach
from ..space import Loop, Space
from .common import thread_each


def plain(space: Space, threads: int = 256, unroll: Sequence[str] = (), most: int = 1) -> None:
    """Give each element a thread, and each term of a scatter too. `unroll` and `most` are for `Space.accumulate`."""

    def scatter(tasks: list[Loop], terms: list[Loop], may_collide: bool) -> None:
        space.mark(tasks[0], ThreadEach(threads))
        if may_collide and space.op.ordered:
            return
        space.force_parallel(terms, outermost=False)
        if may_collide:
            space.mark(tasks[0], Atomic())

    arrange(space, lambda loops: thread_each(space, list(loops.values()), threads), scatter, unroll, most)


def general(space: Space) -> None:
    """This is the plain strategy, with the size of its blocks left to the tuner."""
    plain(space, space.choose("threads", 256, [64, 128, 512]))
