"""`extract` and `cut` on a CPU. Each task reads one block of the image's rows, which stays in the cache."""

from tvmpatch.core.dtypes import DTYPES

from ..primitives import Prefetch
from ..space import Loop, Loops, Space
from .common import lane_loops, lanes_of, real_lanes, stream, tile, vectorize
from .extract_padding import place_padding
from .extract_tasks import split_into_tasks


def in_result_order(space: Space) -> None:
    """Write the result in its own order, in full vectors. The result is several times as large as the image, so its
    stores decide the time."""
    lanes = vector_lanes(space)
    loops = space.loops("out")
    vector_axes = lane_loops(space, loops, space.choose("merge", 4, [1, 2, 8]) * lanes, 12 * lanes)
    if vector_axes[0] == "n" and space.op.order.endswith("no"):
        vector_axes = vector_axes[1:]
    tasks, share = split_into_tasks(space, loops, vector_axes, lanes, in_squares=False)
    element = _vectorize(space, tasks, loops, vector_axes, lanes)
    space.parallel(*tasks)
    place_padding(space, share, tasks, element, lanes, reads_along_taps=False)


def vector_lanes(space: Space) -> int:
    """A plain copy moves the elements as they are. Weights and means need floats."""
    op = space.op
    return real_lanes(space) if op.weights or op.reduce == "mean" else lanes_of(space, op.dtype)


def _vectorize(space: Space, tasks: list[Loop], loops: Loops, vector_axes: list[str], lanes: int) -> Loop:
    """Order a task's loops around its vectors. This gives the loop over single elements."""
    op = space.op
    blocks = _block_planes(space, loops, vector_axes)
    vector = [loops.pop(name) for name in vector_axes]
    rows = _rows_inside(space, loops, vector_axes)
    space.sch.reorder(*tasks, *blocks, *loops.values(), *vector, *rows)
    vectorize(space, vector, lanes)
    stores_ahead = space.choose("prefetch", 2048, [0, 4096, 8192]) // DTYPES[op.dtype].size
    loads_ahead = lanes * space.choose("loads_ahead", 16 if len(op.axes) == 1 else 0, [0, 16, 64])
    space.mark(vector[0], Prefetch(stores_ahead, loads_ahead))
    if not (blocks or rows):  # Those write short pieces that lie far apart.
        stream(space, vector)
    return [*vector, *rows][-1]


def _block_planes(space: Space, loops: Loops, vector_axes: list[str]) -> list[Loop]:
    """A vector along the channels gathers from several planes. Take few enough that their rows stay in L1."""
    op = space.op
    if op.channels_last or "c" not in vector_axes or op.channels <= 1:
        return []
    planes = space.choose("planes", 8, [0, 4, 16, 32])
    if not planes:
        return []
    blocks, loops[vector_axes[0]] = tile(space, loops[vector_axes[0]], planes, exact=True)
    return [blocks]


def _rows_inside(space: Space, loops: Loops, vector_axes: list[str]) -> list[Loop]:
    """On small images of dynamic size, the loop over rows goes inside the vectors, so that one mask serves all."""
    last = len(space.op.axes) - 1
    has_short_rows = space.op.size_hint and vector_axes == [f"o{last}"] and list(loops)[-1:] == [f"o{last - 1}"]
    return [loops.popitem()[1]] if has_short_rows and space.choose("rows_inside", 1, [0]) else []
