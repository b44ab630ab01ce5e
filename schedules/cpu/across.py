"""`extract` into an order that runs across the image's. A vector reads along the image, and squares of those vectors
are transposed in registers, rather than gathered one by one."""

import math
from typing import NamedTuple

from ..primitives import Prefetch
from ..space import Loop, Loops, Space, sized
from .common import tile, transpose, volume

MOST_LANES = 16  # a larger square would not fit the registers


class Square(NamedTuple):
    read: str  # the axis along which the image is dense, or nearly
    stored: list[str]  # the result's last axes
    size: int  # of the first of those, in a square
    lanes: int


def square_of(space: Space, lanes: int) -> Square | None:
    """None if vectors can follow the result."""
    w, lanes = space.op, min(lanes, MOST_LANES)
    axis, fastest, taps = w.axes[-1], w.fastest, [*w.along("k")]
    windows, tap = f"o{len(w.axes) - 1}", taps[-1]
    if lanes < 4 or "z" in space.loops("out") or w.weights == "array":
        return None
    if w.channels_last and w.channels > 1:
        if w.channels < lanes // 2 or fastest == "c" or sized(w.layout("nko")[fastest], lanes) < 2:
            return None
        few = fastest[0] == "k" and w.volume("k") <= 2 * lanes
        return Square("c", taps, w.axes[0].kernel, lanes) if few else Square("c", [fastest], lanes, lanes)
    along_taps = axis.dilation == 1 and axis.kernel >= max(lanes * 3 // 8, 4)
    along_windows = axis.stride <= 4 and sized(axis.windows) >= lanes // 2
    if fastest == "c" and w.channels >= lanes // 2 and (along_taps or along_windows):
        full = along_taps and (axis.kernel >= lanes or not along_windows)
        return Square(tap if full else windows, ["c"], lanes, lanes)
    if fastest == windows and along_taps and axis.stride > 5:
        return Square(tap, [windows], lanes, lanes)
    if w.order.endswith("ck") and axis.kernel == axis.stride == 1 and w.volume("ck") >= lanes // 2:
        return Square(windows, ["c", *taps], lanes, lanes)
    return None


def squares(space: Space, square: Square, tasks: list[Loop], loops: Loops) -> Loop:
    """The squares go in the result's order. Returns the loop over their elements."""
    w, (first, *others) = space.op, square.stored
    loops[square.read], read = tile(space, loops[square.read], square.lanes, exact=True)
    if first == "c" and others:  # a square takes the next taps, of whichever channels, and so fits the registers
        loops[first], others = space.sch.fuse(loops[first], *map(loops.pop, others)), []
    loops[first], stored = tile(space, loops[first], square.size, exact=True)
    inner = [stored, *map(loops.pop, others)]
    space.sch.reorder(*tasks, *loops.values(), read, *inner)
    joined = others and square.read == "c" and w.order.endswith("ck")
    transpose(space, [read], inner, square.lanes, apart=not joined)
    # Each lane writes a piece of its own plane. The next square's are beside those, or after all the planes.
    names = [*w.output.axes]
    planes = square.lanes * math.prod(sized(w.output.axes[name], 14) for name in names[names.index(square.read) + 1 :])
    near = planes <= 2**14 and square.read[0] == "k"
    blocks = space.choose("blocks_ahead", 1 if near else 4 * (square.read == "c"), [0, 1, 2, 4])
    by_rows = square.read[0] == "k" and len(w.axes) > 1
    loads = space.step(0, f"x{len(w.axes) - 2}", space.choose("rows_ahead", 1, [0])) if by_rows else 0
    space.mark(read, Prefetch(blocks * (planes if near else volume(space, inner)), loads))
    return inner[-1]
