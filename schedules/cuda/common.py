"""What the CUDA schedules share: grids, and tiles in shared memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvmpatch.core.dtypes import DTYPES, real_type

from ..primitives import ThreadEach
from ..space import Loop, Loops, Space, sized

SHARED_BYTES = 40 * 1024  # under the 48 KiB that every GPU gives a block unasked


def thread_each(space: Space, loops: Sequence[Loop], threads: int) -> None:
    """One thread per iteration of `loops`, with neighbours in the last loop side by side."""
    space.parallel(*loops)
    space.mark(loops[0], ThreadEach(threads))


def share(space: Space, stage: str, loop: Loop) -> None:
    """A block's threads fill a tile of `stage` together, reading neighbouring addresses. The padding stage itself is
    the tile, so its readers test no bounds."""
    space.parallel(*space.place(stage, loop, "shared").values())


def bind(space: Space, loops: Sequence[Loop]) -> None:
    for loop, axis in zip(reversed(loops), "xy"):
        space.sch.bind(loop, f"threadIdx.{axis}")


class Pixels(NamedTuple):
    """A block's tile of the image."""

    blocks: list[Loop]
    threads: list[Loop]
    registers: list[Loop]  # over a thread's rows; empty in 1-D
    sizes: list[int]  # of the tile, in pixels along each axis


def pixel_tiles(space: Space, loops: Loops, letter: str, rows: int) -> Pixels:
    """A warp runs along a row, so that its accesses coalesce and meet no bank conflicts."""
    sch, extents = space.sch, list(space.op.along(letter).values())
    last = len(extents) - 1
    width = space.choose("threads_across", 128 if not last else 16 if sized(extents[-1]) <= 16 else 32, [16, 32, 64])
    across, column = sch.split(loops[f"{letter}{last}"], [None, width])
    blocks = [loops["n"], loops["g"], *(loops[f"{letter}{i}"] for i in range(last - 1))]
    if not last:
        return Pixels([*blocks, across], [column], [], [width])
    height = space.choose("threads_down", 4, [2, 8])
    down, row, inner = sch.split(loops[f"{letter}{last - 1}"], [None, height, rows])
    sizes = [1] * (last - 1) + [height * rows, width]
    return Pixels([*blocks, down, across], [row, column], [inner], sizes)


def channels_that_fit(space: Space, *tiles: Sequence[int]) -> int:
    """How many channels of these tiles shared memory holds."""
    return SHARED_BYTES // (sum(map(math.prod, tiles)) * DTYPES[real_type(space.op.dtype)].size)
