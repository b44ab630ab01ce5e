"""What the vectors of `combine` run along.

Each holds positions of one phase of the stride, so it has a fixed set of taps and reads them densely. The phases are
summed in registers and interleaved as they are stored. Where the patches are dense along their taps or their channels,
the vectors are too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvmpatch.core.geometry import Axis
from tvmpatch.ops.parts.windows import block_of

from ..space import Loop, Loops, Space
from .common import tile, volume


class Nest(NamedTuple):
    """The loops of a task."""

    outer: list[Loop]
    vector: list[Loop]
    phases: Sequence[Loop] = ()  # inside the vectors, with sums of their own
    stored: Sequence[Loop] = ()  # along which the vectors are transposed


def period_of(axis: Axis) -> int:
    """The stride; or 1 if it dwarfs the image, as a loop over its phases would then be nearly all in vain."""
    return axis.stride if axis.stride <= max(axis.size or 2**16, 32) else 1


def nest_of(space: Space, columns: Loop, tail: Loops, lanes: int, w: Any) -> Nest:
    """`w` is the operator, with its patches in the order in which the sums find them."""
    sch = space.sch
    stride, channels = period_of(w.axes[-1]), tail.get("c")
    wide = channels is not None and w.channels >= lanes // 2
    if wide and w.channels_last and (w.fastest == "c" or "z" in tail or not space.choose("transpose", 1, [0])):
        return Nest([columns], [*tail.values()])
    if wide and w.fastest == "c" and "z" not in tail and space.choose("transpose", 1, [0]):
        blocks, columns = tile(space, columns, lanes, exact=True)
        return Nest([blocks], [channels], stored=[columns])

    outer, stored, vector = [], [], [*tail.values()]
    if channels is not None and not w.channels_last:
        outer.append(vector.pop(0))
    elif channels is not None and w.channels == 1 and "z" not in tail:
        outer, vector = vector, []
    elif channels is not None and w.fastest != "c" and "z" not in tail and (w.channels >= 4 or w.fastest[0] == "k"):
        *outer, inner = tile(space, vector.pop(), lanes, exact=True)
        stored.append(inner)
    if w.goes_by_window and space.algorithm != "direct":
        blocks, columns = sch.split(columns, [None, block_of(w.axes[-1])])
        return Nest([blocks, *outer], [columns, *vector], stored=stored)
    phased = int(_phases_pay(w, stride, lanes) and not tries_copies(space))
    if stored and stride > 1 and w.fastest[0] == "o":
        windows, phases = sch.split(columns, [None, stride])
        return Nest([*outer, phases], [windows], stored=stored)
    parts = volume(space, vector)  # of a pixel
    simple = not stored and (parts == 1 or (w.fastest[0] == "o" and parts <= 6))
    if simple and stride * parts > 1 and (stride <= 32 or phased) and space.choose("phases", phased, [0, 1]):
        windows, phases = sch.split(columns, [None, stride])
        *blocks, phases = sch.split(phases, [None, max(lanes // parts, 1)]) if stride * parts > 16 else [phases]
        return Nest([*outer, *blocks], [windows], [phases, *vector])
    # Whole periods, so that each lane keeps its phase.
    whole = 1 < stride * parts <= (2 if stored else 16) * lanes and not tries_copies(space)
    if not whole and stride >= lanes and w.fastest[0] in "kc":
        windows, columns = sch.split(columns, [None, stride])
        return Nest([windows, *outer], [columns, *vector], stored=stored)
    return Nest(outer, [*(sch.split(columns, [None, stride]) if whole else [columns]), *vector], stored=stored)


def _phases_pay(w: Any, stride: int, lanes: int) -> bool:
    """Not with too few windows to fill a vector, nor where the taps of windows that abut already lie side by side."""
    axis = w.axes[-1]
    if w.fastest[0] == "o":
        return axis.windows is None or axis.windows > 4 or stride < axis.windows * lanes
    return stride < 4 and not (w.fastest[0] == "k" and axis.kernel == axis.extent == stride > 1)


def tries_copies(space: Space) -> bool:
    """Whether each element looks for its copies in the padding, as it must where that is vast."""
    return space.op.pad_mode != "zeros" and space.op.reduce == "sum" and space.algorithm == "direct"


def loads_per_tap(space: Space, nest: Nest, lanes: int, w: Any) -> int:
    """About how many one tap takes, in one step of the vectors."""
    _, *others = nest.vector
    if nest.phases:
        return volume(space, nest.phases) * (1 if w.fastest[0] == "o" and w.axes[-1].stride <= lanes else 4)
    dense = w.fastest == "c" and w.channels >= lanes // 2 and "z" not in space.loops("out")
    dense |= not others and (w.axes[-1].stride == 1 or bool(nest.stored)) and w.fastest[0] == "o"
    if dense:
        return 1
    return 4 if w.fastest[0] == "k" and w.axes[-1].stride >= lanes else lanes * min(volume(space, others), 3)
