"""`extract` of windows one column wide into rows of channels by taps, which is a transposition. A vector of windows
reads each tap densely, and squares of those vectors are transposed in registers, rather than gathered one by one."""

import math

from ..primitives import Prefetch
from ..space import Space
from .common import vectorize


def block_of_channels(space: Space, lanes: int) -> int:
    """The fewest channels whose taps fill whole vectors; 0 if this schedule does not apply."""
    w = space.op
    block = lanes // math.gcd(lanes, w.volume("k"))
    plain = w.pad_mode == "zeros" and w.reduce == "sum" and not w.weights and "z" not in space.loops("out")
    scattered = w.axes[-1].kernel == w.axes[-1].stride == 1 and all(axis.dilation == 1 for axis in w.axes)
    fits = lanes <= 16 and w.channels % block == 0 and block * w.volume("k") <= 8 * lanes
    return block if w.order.endswith("ck") and not w.channels_last and plain and scattered and fits else 0


def transposing(space: Space, block: int, lanes: int) -> None:
    w, sch, loops = space.op, space.sch, space.loops("out")
    *rows, columns = (loops[name] for name in w.along("o"))
    blocks, channels = sch.split(loops["c"], [None, block])
    sch.reorder(loops["n"], *rows, blocks, columns, channels)
    space.parallel(loops["n"], *rows, blocks)
    vectorize(space, [columns, channels, *(loops[name] for name in w.along("k"))], lanes)
    space.mark(columns, Prefetch(block * w.volume("k") * space.choose("blocks_ahead", 1, [0, 2])))
    space.unroll(*space.place("padded", columns, "local").values())
