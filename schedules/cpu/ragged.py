"""`ragged_extract` on a CPU: the windows of images that each have their own size, as the rows of a sequence."""

from ..primitives import Prefetch
from ..space import Space
from .common import lane_loops, lanes_of, tile, vectorize, volume


def whole_rows(space: Space) -> None:
    """A task writes a few rows in full vectors. The vectors of one row share their look at the tables."""
    loops = space.loops("out")
    lanes = lanes_of(space, space.op.dtype)
    rows = loops.pop("r")
    elements = space.choose("task_kib", 16, [4, 64]) * 256
    tasks, _ = tile(space, rows, elements // volume(space, list(loops.values())))
    space.parallel(tasks)
    vector_axes = lane_loops(space, loops, space.choose("merge", 4, [1, 2, 8]) * lanes, 12 * lanes)
    vector = [loops[name] for name in vector_axes]
    vectorize(space, vector, lanes)
    space.mark(vector[0], Prefetch(32 * lanes))
