"""The schedule that applies to any operator: one thread per element, and per term of a scatter."""

from collections.abc import Sequence

from ..graph import apart, arrange
from ..primitives import Atomic, ThreadEach
from ..space import Loop, Space
from .common import thread_each


def plain(space: Space, threads: int = 256, unroll: Sequence[str] = (), most: int = 1) -> None:
    def scatter(tasks: list[Loop], terms: list[Loop]) -> None:
        space.mark(tasks[0], ThreadEach(threads))
        if not space.op.ordered:
            apart(space, terms, outermost=False)
            space.mark(tasks[0], Atomic())

    arrange(space, lambda loops: thread_each(space, [*loops.values()], threads), scatter, unroll, most)


def general(space: Space) -> None:
    plain(space, space.choose("threads", 256, [64, 128, 512]))
