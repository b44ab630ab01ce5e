"""What the CPU schedules share: vectors, tasks and padded tiles."""

import math
from collections.abc import Sequence

from tvmpatch.core.dtypes import DTYPES, real_type

from ..primitives import Distance, Portion, Portions, Prefetch, Stream, Transposed, Vectors
from ..space import Loop, Loops, Space, divisor, even_tile, sized

TILE_BYTES = 768 * 1024  # a thread's padded tiles should stay in its L2 cache
LEAST_TASKS = 8  # for one image
LEAST_ELEMENTS = 2**14  # that a task should move, to be worth a thread's while


def task_size(space: Space, room: int) -> int:
    """Elements of the result: `room`, or fewer where one image would leave threads idle."""
    if None in (dims := [dim for name, dim in space.op.output.axes.items() if name != "n"]):
        return room
    moved = math.prod(dims) + math.prod(sized(dim) for name, dim in space.op.inputs[0].axes.items() if name != "n")
    return min(room, -(-math.prod(dims) // max(min(LEAST_TASKS, moved // LEAST_ELEMENTS), 1)))


def lanes_of(space: Space, dtype: str) -> int:
    """How many elements (or parts of complex ones) fit in a vector of the target."""
    return space.target.vector_bytes * DTYPES[dtype].parts // DTYPES[dtype].size


def real_lanes(space: Space) -> int:
    return lanes_of(space, real_type(space.op.dtype))


def vectorize(space: Space, loops: Sequence[Loop], lanes: int) -> None:
    """Make a nest of loops the lanes of vectors. All but the first must be short and of known length."""
    for loop in loops:
        space.sch.vectorize(loop)
    space.mark(loops[0], Vectors(lanes))


def transpose(
    space: Space, along: Sequence[Loop], stored: Sequence[Loop], lanes: int, unroll: bool = True, apart: bool = True
) -> None:
    """Vectors run `along` the loops where the reads are dense, and are stored along the short loops inside those."""
    vectorize(space, along, lanes)
    space.mark(stored[0], Transposed(apart))
    if unroll:
        space.unroll(*stored)


def stream(space: Space, loops: Sequence[Loop]) -> None:
    """Let a large result bypass the cache. The vectorized `loops` write runs of it, each after the one before."""
    w, dtype = space.op, DTYPES[space.op.dtype]
    run = math.prod(space.extent(loop) or 1 for loop in loops) * dtype.size // dtype.parts
    peel = len(loops) == 1 and (space.extent(loops[0]) is None or (run >= Stream.LONG_ROW and run % 64 != 0))
    if space.target.machine != "x86_64" or not (peel or run % 16 == 0):
        return
    mib = math.prod(sized(extent) for name, extent in w.output.axes.items() if name != "n") * dtype.size / 2**20
    least = 32 if math.prod(axis.kernel / axis.stride for axis in w.axes) > 2 else 20  # the image needs the cache too
    default = least if mib >= 1 / 8 else 0  # it doubles the code, so not where only a huge batch would use it
    # A record serves every batch size, so the tuner may change only what it can measure at its own.
    others = [n for n in (0, 20, 32) if w.batch is None or (0 < n < mib * w.batch) != (0 < default < mib * w.batch)]
    if least := space.choose("stream_mib", default, others):
        space.mark(loops[0], Stream(least, peel))


def lane_loops(space: Space, loops: Loops, enough: int, most: int) -> list[str]:
    """The innermost loops that together run `enough` times, so that short rows still fill their vectors."""
    names: list[str] = []
    inner = 1
    for name in reversed(loops):
        names.insert(0, name)
        extent = space.extent(loops[name])
        if extent is None or inner * extent >= enough or inner * extent > most:
            break
        inner *= extent
    return names


def tile(space: Space, loop: Loop, size: int, exact: bool = False) -> tuple[Loop, Loop]:
    """Split `loop` into tiles of at most `size`, as equal as possible unless `exact`. Portions are then of tiles."""
    extent, portioned = space.extent(loop), Portion.marks(space.sch.get(loop))
    if portioned:
        space.sch.unannotate(loop, Portion.__name__)
    outer, inner = space.sch.split(loop, [None, min(size, extent or size) if exact else even_tile(extent, size)])
    if portioned:
        space.mark(outer, Portion())
    return outer, inner


def evenly(space: Space, loop: Loop, most: int) -> tuple[Loop, Loop]:
    """Split a tile's loop with nothing left over. Otherwise TVM could not bound what is computed inside it."""
    return space.sch.split(loop, [None, divisor(space.extent(loop) or 1, most)])


def portions(space: Space, loop: Loop, others: Sequence[Loop], inner: Sequence[Loop], room: int) -> tuple[Loop, Loop]:
    """Split a loop of free length as each call suits, given the `others` loops over tasks and those within a task.
    Tiles of a fixed size would mostly be empty on a small image. A stage between the two parts is whole."""
    asked = Portions(_iterations(space, others), _iterations(space, [loop, *inner]), room)
    outer, loop = space.sch.split(loop, [1, None])
    space.mark(outer, asked)
    space.mark(loop, Portion())
    return outer, loop


def _iterations(space: Space, loops: Sequence[Loop]) -> Distance:
    extents = (space.sch.get(loop).extent for loop in loops)
    return [getattr(extent, "name", getattr(extent, "value", 128)) for extent in extents]


def volume(space: Space, loops: Sequence[Loop]) -> int:
    return math.prod(sized(space.extent(loop)) for loop in loops)


def pack(
    space: Space, stage: str, loop: Loop, lanes: int, ahead: int | Distance = 0, transposed: bool = False
) -> Loops:
    """Keep a copy of what one iteration of `loop` reads of a padded stage, so that its readers test no bounds.
    The copy prefetches `ahead` elements past its reads. A `transposed` one reads an image whose channels come last."""
    loops = space.place(stage, loop)
    if transposed:
        *rows, columns = (each for name, each in loops.items() if name[0] == "x")
        blocks, columns = tile(space, columns, lanes, exact=True)
        space.sch.reorder(*rows, blocks, loops["c"], columns)
        transpose(space, [loops["c"]], [columns], lanes)
        return loops
    inner = lane_loops(space, loops, lanes // 2, lanes)
    vectorize(space, [loops[name] for name in inner], lanes)
    space.mark(loops[inner[0]], Prefetch(loads=ahead))
    return loops
