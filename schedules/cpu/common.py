"""What the CPU schedules share: vectors, tasks and padded tiles."""

import math
from collections.abc import Sequence

from tvmpatch.core.dtypes import DTYPES, real_type
from tvmpatch.core.geometry import Dim, kind_of
from tvmpatch.core.op import Buffer

from ..primitives import Distance, Portion, Portions, Prefetch, Sparse, Stream, Transposed, Vectors
from ..space import Loop, Loops, Space, ceil_div, divisor, even_tile, sized
from .hardware import LEAST_ELEMENTS, LEAST_TASKS


def task_size(space: Space, room: int) -> int:
    """How many elements of the result a task should have: `room`, or fewer if one image would leave threads idle."""
    written = _of_one_image(space.op.output)
    read = _of_one_image(space.op.inputs[0])
    if None in written:
        return room
    moved = math.prod(written) + math.prod(map(sized, read))
    tasks = max(min(LEAST_TASKS, moved // LEAST_ELEMENTS), 1)
    return min(room, ceil_div(math.prod(written), tasks))


def _of_one_image(buffer: Buffer) -> list[Dim]:
    return [extent for name, extent in buffer.axes.items() if name != "n"]


def lanes_of(space: Space, dtype: str) -> int:
    """How many elements (or parts of complex ones) fit in a vector of the target."""
    return space.target.vector_bytes * DTYPES[dtype].parts // DTYPES[dtype].size


def real_lanes(space: Space) -> int:
    """How many numbers of the type that sums are computed in fit in a vector."""
    return lanes_of(space, real_type(space.op.dtype))


def vectorize(space: Space, loops: Sequence[Loop], lanes: int) -> None:
    """Make a nest of loops the lanes of vectors. All but the first must be short and of known length."""
    for loop in loops:
        space.sch.vectorize(loop)
    space.mark(loops[0], Vectors(lanes))


def transpose(
    space: Space, along: Sequence[Loop], stored: Sequence[Loop], lanes: int, unroll: bool = True, has_gaps: bool = True
) -> None:
    """Vectors run `along` the loops where the reads are dense, and are stored along the short loops inside those."""
    vectorize(space, along, lanes)
    space.mark(stored[0], Transposed(has_gaps))
    if unroll:
        space.unroll(*stored)


def stream(space: Space, loops: Sequence[Loop]) -> None:
    """Let a large result bypass the cache. The vectorized `loops` write runs of it, each after the one before."""
    dtype = DTYPES[space.op.dtype]
    run_bytes = math.prod(space.extent(loop) or 1 for loop in loops) * dtype.size // dtype.parts
    is_ragged_row = space.extent(loops[0]) is None or (run_bytes >= Stream.LONG_ROW and run_bytes % 64 != 0)
    peel = len(loops) == 1 and is_ragged_row
    if space.target.machine == "x86_64" and (peel or run_bytes % 16 == 0):
        least_mib = _streaming_threshold(space)
        if least_mib:
            space.mark(loops[0], Stream(least_mib, peel))


def _streaming_threshold(space: Space) -> int:
    """The MiB from which a result is streamed, or 0 for never."""
    op = space.op
    image_mib = math.prod(map(sized, _of_one_image(op.output))) * DTYPES[op.dtype].size / 2**20
    overlap = math.prod(axis.kernel / axis.stride for axis in op.axes)
    default = 32 if overlap > 2 else 20  # With little overlap, the image needs as much of the cache as the result.
    if image_mib < 1 / 8:  # Streaming doubles the code, and only a huge batch would use it.
        default = 0

    def streams(threshold: int) -> bool:
        return 0 < threshold < image_mib * op.batch

    # A record serves every batch size, so the tuner may change only what it can measure at its own.
    others = [threshold for threshold in (0, 20, 32) if op.batch is None or streams(threshold) != streams(default)]
    return space.choose("stream_mib", default, others)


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
    extent = space.extent(loop)
    portioned = Portion.marks(space.sch.get(loop))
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
    """Split a loop of dynamic length into as many tasks as suit each call, each of at most `room` elements.

    Tiles of a fixed size would mostly be empty on a small image. `others` are the other loops over tasks, and `inner`
    those within a task. A stage that is placed between the two parts is computed whole.
    """
    asked = Portions(_iterations(space, others), _iterations(space, [loop, *inner]), room)
    outer, loop = space.sch.split(loop, [1, None])
    space.mark(outer, asked)
    space.mark(loop, Portion())
    return outer, loop


def _iterations(space: Space, loops: Sequence[Loop]) -> Distance:
    extents = (space.sch.get(loop).extent for loop in loops)
    return [getattr(extent, "name", getattr(extent, "value", 128)) for extent in extents]


def volume(space: Space, loops: Sequence[Loop]) -> int:
    """The iterations of a nest of loops, with a typical length for each dynamic one."""
    return math.prod(sized(space.extent(loop)) for loop in loops)


def pack(
    space: Space, stage: str, loop: Loop, lanes: int, ahead: int | Distance = 0, transposed: bool = False
) -> Loops:
    """Keep a copy of what one iteration of `loop` reads of a padded stage, so that its readers test no bounds.
    The copy prefetches `ahead` elements past its reads. A `transposed` one reads an image whose channels come last."""
    loops = space.place(stage, loop)
    if transposed:
        *rows, columns = (each for name, each in loops.items() if kind_of(name) == "x")
        blocks, columns = tile(space, columns, lanes, exact=True)
        space.sch.reorder(*rows, blocks, loops["c"], columns)
        transpose(space, [loops["c"]], [columns], lanes)
        return loops
    inner = lane_loops(space, loops, lanes // 2, lanes)
    vectorize(space, [loops[name] for name in inner], lanes)
    space.mark(loops[inner[0]], Prefetch(loads=ahead))
    return loops


def skip_missing_terms(space: Space, loops: list[Loop]) -> None:
    """Leave out the terms of a sum whose conditions fail, such as taps outside the image, rather than add zeros."""
    for loop in loops:
        space.mark(loop, Sparse(outermost=loop is loops[0], tests_once=True))
