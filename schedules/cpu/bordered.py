"""`combine` where the padding repeats the image: first onto the padded image, and then a pass along each axis, which
adds the border in."""

import math

from ..space import Space, sized
from .combine import gather
from .common import lane_loops, real_lanes, vectorize

SMALL = 2**16  # pixels; a smaller plane is not worth sharing among threads


def bordered(space: Space) -> None:
    """A task does all the passes on one channel. With a few large ones, each pass is over the whole batch."""
    w, sch, lanes, last = space.op, space.sch, real_lanes(space), len(space.op.axes) - 1
    sch.compute_inline(f"unpadded{last}")
    pays = w.channels >= 4 or math.prod(sized(axis.size, w.usual or SMALL + 1) for axis in w.axes) <= SMALL
    apart = not w.channels_last and w.fastest != "c" and space.choose("planes", int(pays), [0, 1])
    plane = space.loops("out")["c"]
    for i in reversed(range(last + 1)):
        stage = "out" if i == last else f"unpadded{i}"
        for reader in (stage, f"border{i}") if apart else ():
            space.read_whole(reader, f"unpadded{i - 1}" if i else "whole", [*w.along("x")])
        loops = space.place(stage, plane) if apart and i < last else space.loops(stage)
        merged = lane_loops(space, loops, lanes // 2, lanes)
        merged = merged if len(merged) < len(loops) - 1 else [*loops][2:]
        vector = [loops.pop(name) for name in merged]
        if not apart:
            space.parallel(*loops.values())
        elif i == last:
            space.parallel(loops["n"], plane)
        vectorize(space, vector, lanes)
        space.accumulate(f"border{i}", vector[-1])
    gather(space, space.place("whole", plane) if apart else space.loops("whole"), parallel=not apart)
