"""`extract` into an order that runs across the image's.

A vector along the result would gather its elements one by one. So these strategies read vectors along the image, and
transpose squares of them in registers. Each is named for the axes that it reads along and stores along.
"""

import math
from typing import NamedTuple

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.core.geometry import kind_of

from ..primitives import Prefetch
from ..space import Loop, Loops, Space, sized
from .common import tile, transpose, volume
from .extract import vector_lanes
from .extract_padding import place_padding
from .extract_tasks import split_into_tasks
from .hardware import MOST_SQUARE_LANES


class Square(NamedTuple):
    read: str  # The image is dense along this axis, or nearly.
    stored: list[str]  # These are the result's last axes.
    size: int  # A square has so many steps along the first of them.


# From an image whose channels come last


def channels_to_taps(space: Space) -> None:
    """A small window is stored whole, so that each channel gets one run of taps."""
    _in_squares(space, Square("c", list(space.op.along("k")), space.op.axes[0].kernel))


def has_channels_last_and_few_taps(space: Space) -> bool:
    op = space.op
    return has_channels_last(space) and op.fastest_kind == "k" and op.volume("k") <= 2 * _side(space)


def channels_to_fastest(space: Space) -> None:
    """A pixel's channels are one vector, and a square turns some pixels into a run in each channel's plane."""
    _in_squares(space, Square("c", [space.op.fastest], _side(space)))


def has_channels_last(space: Space) -> bool:
    op = space.op
    side = _side(space)
    if not (_can_transpose(space) and op.channels_last and op.channels > 1):
        return False
    return op.channels >= side // 2 and op.fastest != "c" and sized(op.layout("nko")[op.fastest], side) >= 2


# From an image whose channels are planes


def taps_to_channels(space: Space) -> None:
    """A window's row of taps is one dense load, whatever the stride."""
    _in_squares(space, Square(_last(space, "k"), ["c"], _side(space)))


def has_long_taps_for_channels(space: Space) -> bool:
    fills_vectors = space.op.axes[-1].kernel >= _side(space) or not _has_near_windows(space)
    return _stores_along_channels(space) and _has_long_taps(space) and fills_vectors


def windows_to_channels(space: Space) -> None:
    """With a small stride, one tap of neighbouring windows is a few dense loads and a shuffle."""
    _in_squares(space, Square(_last(space, "o"), ["c"], _side(space)))


def has_near_windows_for_channels(space: Space) -> bool:
    return _stores_along_channels(space) and _has_near_windows(space)


def taps_to_windows(space: Space) -> None:
    """With a large stride, as in a vision transformer, each window's row of taps is the only dense thing to read."""
    _in_squares(space, Square(_last(space, "k"), [_last(space, "o")], _side(space)))


def has_far_windows(space: Space) -> bool:
    op = space.op
    return _has_planes(space) and op.fastest == _last(space, "o") and _has_long_taps(space) and op.axes[-1].stride > 5


def windows_to_patches(space: Space) -> None:
    """Windows of one column, as in text recognition, make the result a plain transpose of the image."""
    _in_squares(space, Square(_last(space, "o"), ["c", *space.op.along("k")], _side(space)))


def has_one_column_windows(space: Space) -> bool:
    op, axis = space.op, space.op.axes[-1]
    is_one_column = axis.kernel == axis.stride == 1
    return _has_planes(space) and op.order.endswith("ck") and is_one_column and op.volume("ck") >= _side(space) // 2


# What those share


def _side(space: Space) -> int:
    return min(vector_lanes(space), MOST_SQUARE_LANES)


def _last(space: Space, kind: str) -> str:
    return list(space.op.along(kind))[-1]


def _can_transpose(space: Space) -> bool:
    op = space.op
    return _side(space) >= 4 and DTYPES[op.dtype].parts == 1 and op.weights != "array"


def _has_planes(space: Space) -> bool:
    return _can_transpose(space) and not (space.op.channels_last and space.op.channels > 1)


def _stores_along_channels(space: Space) -> bool:
    return _has_planes(space) and space.op.fastest == "c" and space.op.channels >= _side(space) // 2


def _has_long_taps(space: Space) -> bool:
    axis = space.op.axes[-1]
    return axis.dilation == 1 and axis.kernel >= max(_side(space) * 3 // 8, 4)


def _has_near_windows(space: Space) -> bool:
    axis = space.op.axes[-1]
    return axis.stride <= 4 and sized(axis.windows) >= _side(space) // 2


def _in_squares(space: Space, square: Square) -> None:
    lanes = vector_lanes(space)
    loops = space.loops("out")
    tasks, share = split_into_tasks(space, loops, [square.read, *square.stored], lanes, in_squares=True)
    element = _transpose(space, square, tasks, loops)
    space.parallel(*tasks)
    place_padding(space, share, tasks, element, lanes, reads_along_taps=kind_of(square.read) == "k")


def _transpose(space: Space, square: Square, tasks: list[Loop], loops: Loops) -> Loop:
    """The squares go in the result's order. This gives the loop over single elements."""
    first, *others = square.stored
    loops[square.read], read = tile(space, loops[square.read], _side(space), exact=True)
    if first == "c" and others:  # A square takes the next taps, of whichever channels, and so fits the registers.
        loops[first] = space.sch.fuse(loops[first], *map(loops.pop, others))
        others = []
    loops[first], part = tile(space, loops[first], square.size, exact=True)
    stored = [part, *map(loops.pop, others)]
    space.sch.reorder(*tasks, *loops.values(), read, *stored)
    runs_adjoin = others and square.read == "c" and space.op.order.endswith("ck")
    transpose(space, [read], stored, _side(space), has_gaps=not runs_adjoin)
    space.mark(read, _prefetch(space, square, stored))
    return stored[-1]


def _prefetch(space: Space, square: Square, stored: list[Loop]) -> Prefetch:
    """Each lane writes a piece of its own plane. The next square's pieces are beside those, or after all the planes."""
    op = space.op
    names, extents = list(op.output.axes), op.output.shape
    planes = _side(space) * math.prod(sized(extent, 14) for extent in extents[names.index(square.read) + 1 :])
    reads_along_taps = kind_of(square.read) == "k"
    if reads_along_taps and planes <= 2**14:
        stores = planes * space.choose("blocks_ahead", 1, [0, 1, 2, 4])
    else:
        stores = volume(space, stored) * space.choose("blocks_ahead", 4 if square.read == "c" else 0, [0, 1, 2, 4])
    if reads_along_taps and len(op.axes) > 1:
        return Prefetch(stores, space.step(0, f"x{len(op.axes) - 2}", space.choose("rows_ahead", 1, [0])))
    return Prefetch(stores)
