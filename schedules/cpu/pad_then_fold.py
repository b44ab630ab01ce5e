"""`combine` on a CPU, where the padding repeats the image.

The stage `whole` is the padded image. Along each axis I, `borderI` sums an element's copies, and `unpaddedI` adds those
to the element.
"""

import math

from ..space import Loop, Loops, Space, sized
from .combine import gather
from .common import lane_loops, real_lanes, vectorize

SMALL = 2**16  # A plane of fewer pixels is not worth sharing among threads.


def pad_then_fold(space: Space) -> None:
    """Sum into the padded image as if its padding were zeros, and then fold the border in along each axis. The large
    sum then never looks for copies."""
    op = space.op
    last = len(space.op.axes) - 1
    space.sch.compute_inline(f"unpadded{last}")
    pixels = math.prod(sized(axis.size, op.size_hint or SMALL + 1) for axis in op.axes)
    has_planes = not op.channels_last and op.fastest != "c"
    if has_planes and space.choose("planes", int(op.channels >= 4 or pixels <= SMALL), [0, 1]):
        _plane_by_plane(space)
    else:
        _pass_by_pass(space)


def _plane_by_plane(space: Space) -> None:
    """A task does all the passes on one channel, whose padded plane stays in the cache."""
    op = space.op
    result = space.loops("out")
    for i, stage in _folds(space):
        source = f"unpadded{i - 1}" if i else "whole"
        for reader in (stage, f"border{i}"):
            space.read_whole(reader, source, list(op.along("x")))
        loops = space.loops(stage) if stage == "out" else space.place(stage, result["c"])
        vector = _take_vector_loops(space, loops)
        if stage == "out":
            space.parallel(result["n"], result["c"])
        _fold(space, i, vector)
    gather(space, space.place("whole", result["c"]), parallel=False)


def _pass_by_pass(space: Space) -> None:
    """Each pass is over the whole batch, so that a few large channels still keep all threads busy."""
    for i, stage in _folds(space):
        loops = space.loops(stage)
        vector = _take_vector_loops(space, loops)
        space.parallel(*loops.values())
        _fold(space, i, vector)
    gather(space, space.loops("whole"), parallel=True)


def _folds(space: Space) -> list[tuple[int, str]]:
    """Each axis with the stage that folds it, from the last one back."""
    last = len(space.op.axes) - 1
    return [(i, "out" if i == last else f"unpadded{i}") for i in range(last, -1, -1)]


def _take_vector_loops(space: Space, loops: Loops) -> list[Loop]:
    """The two outermost loops are always left, for the tasks."""
    lanes = real_lanes(space)
    names = lane_loops(space, loops, lanes // 2, lanes)
    if len(names) >= len(loops) - 1:
        names = list(loops)[2:]
    return [loops.pop(name) for name in names]


def _fold(space: Space, i: int, vector: list[Loop]) -> None:
    vectorize(space, vector, real_lanes(space))
    space.accumulate(f"border{i}", vector[-1])
