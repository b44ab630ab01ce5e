"""The corners of a point on a GPU: the pixels around it, and their weighted shares.

Each of the two is one vector in shared memory, for the threads that share the point's channels.
"""

from tvmpatch.ops.parts.roles import Role

from ..primitives import GatherLanes
from ..space import Loop, Loops, Space
from .common import real_lanes


def place_points(space: Space, block: Loop) -> None:
    """One thread works out all that a point needs, from one read of its position."""
    sch = space.sch
    last = []
    stages = space.with_role(Role.PIXEL_NUMBERS, Role.WEIGHTED_SHARES)
    for stage in stages:
        loops = space.place(stage, block, "shared")
        corners = loops.pop("u")
        tasks = in_order(loops, along_queries=list(space.op.places[0].axes)[-1] == "q")
        sch.reorder(*tasks, corners)
        last.append(tasks[-1])
    sch.merge(*last)
    for stage in stages:
        *outer, corners = sch.get_loops(stage)
        store_corners(space, corners)
    space.force_parallel(outer[-len(tasks) :])
    for stage in space.with_role(Role.POSITION):
        space.place(stage, outer[-1], "local")


def read_corners(space: Space, stage: str, point: Loop) -> None:
    """A point's pixels, and their shares, each come from shared memory as one vector."""
    sch = space.sch
    for name in space.with_role(Role.PIXEL_NUMBERS, Role.WEIGHTED_SHARES):
        read = space.sources(stage)
        if name in read:
            copy = sch.cache_read(stage, read.index(name), "local", [stage])
            sch.compute_at(copy, point, preserve_unit_loops=True)
            sch.vectorize(_vector(space, sch.get_loops(copy)[-1]))


def store_corners(space: Space, corners: Loop) -> None:
    """Store a point's corners as vectors."""
    vector = _vector(space, corners)
    space.sch.vectorize(vector)
    space.mark(vector, GatherLanes())


def _vector(space: Space, corners: Loop) -> Loop:
    rest, vector = space.sch.split(corners, [None, min(space.extent(corners) or 1, real_lanes(space.op))])
    space.unroll(rest)
    return vector


def in_order(loops: Loops, along_queries: bool) -> list[Loop]:
    """A stage's loops in their own order, or with the queries last, so that neighbouring threads run along those."""
    return [loops[name] for name in sorted(loops, key=lambda name: along_queries and name == "q")]
