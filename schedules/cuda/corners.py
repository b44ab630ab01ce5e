"""A point's `pixels`, and their `weighted` shares. Each is one vector in shared memory, for the threads that share the
point's channels."""

from ..graph import apart
from ..primitives import GatherLanes
from ..space import Loop, Loops, Space
from .common import real_size
from .passes import sources


def place_points(space: Space, block: Loop) -> None:
    """One thread works out all that a point needs, from one read of its position."""
    sch, last, stages = space.sch, [], space.stages("pixels", "weighted")
    for stage in stages:
        loops = space.place(stage, block, "shared")
        corners = loops.pop("u")
        tasks = in_order(loops, along_queries=[*space.op.places[0].axes][-1] == "q")
        sch.reorder(*tasks, corners)
        last.append(tasks[-1])
    sch.merge(*last)
    for stage in stages:
        *outer, corners = sch.get_loops(stage)
        store_corners(space, corners)
    apart(space, outer[-len(tasks) :])
    for stage in space.stages("position0", "position1", "position2"):
        space.place(stage, outer[-1], "local")


def read_corners(space: Space, stage: str, point: Loop) -> None:
    """A point's pixels, and their shares, each come from shared memory as one vector."""
    sch = space.sch
    for name in space.stages("pixels", "weighted"):
        read = sources(space, stage)
        if name in read:
            copy = sch.cache_read(stage, read.index(name), "local", [stage])
            sch.compute_at(copy, point, preserve_unit_loops=True)
            sch.vectorize(_vector(space, sch.get_loops(copy)[-1]))


def store_corners(space: Space, corners: Loop) -> None:
    vector = _vector(space, corners)
    space.sch.vectorize(vector)
    space.mark(vector, GatherLanes())


def _vector(space: Space, corners: Loop) -> Loop:
    rest, vector = space.sch.split(corners, [None, min(space.extent(corners) or 1, 16 // real_size(space.op))])
    space.unroll(rest)
    return vector


def in_order(loops: Loops, along_queries: bool) -> list[Loop]:
    return [loops[name] for name in sorted(loops, key=lambda name: along_queries and name == "q")]
