"""The CPU's strategies that apply to any operator."""

from tvmpatch.core.dtypes import DTYPES

from ..graph import arrange
from ..space import Loops, Space
from .common import vectorize


def plain(space: Space) -> None:
    """Compute one element at a time, with no vectors. It is slow, and shares little with the fast strategies."""
    arrange(space, lambda loops: space.parallel(*list(loops.values())[: max(len(loops) - 1, 1)]))


def general(space: Space) -> None:
    """Run vectors along each pass's last axis. A read at a place that data gives becomes a gather."""
    widest = max(DTYPES[buffer.dtype].size for buffer in (*space.op.inputs, *space.op.results))
    lanes = max(space.target.vector_bytes // max(widest, 4) // space.choose("narrower", 1, [2, 4]), 2)
    vectors = space.choose("vectors", 4, [1, 16])

    def spread(loops: Loops) -> None:
        *tasks, last = loops.values()
        blocks, columns = space.sch.split(last, [None, min(space.extent(last) or 2**20, vectors * lanes)])
        space.parallel(*tasks, blocks)
        vectorize(space, [columns], lanes)

    arrange(space, spread)
