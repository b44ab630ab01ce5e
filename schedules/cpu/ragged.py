"""A task writes a few rows, in full vectors. Those of one row share their look at the tables."""

from ..primitives import Prefetch
from ..space import Space
from .common import lane_loops, lanes_of, tile, vectorize, volume


def ragged_extract(space: Space) -> None:
    loops, lanes = space.loops("out"), lanes_of(space, space.op.dtype)
    rows = loops.pop("r")
    space.parallel(
        tile(space, rows, space.choose("task_kib", 16, [4, 64]) * 256 // volume(space, [*loops.values()]))[0]
    )
    vector = [loops[name] for name in lane_loops(space, loops, space.choose("merge", 4, [1, 2, 8]) * lanes, 12 * lanes)]
    vectorize(space, vector, lanes)
    space.mark(vector[0], Prefetch(32 * lanes))
