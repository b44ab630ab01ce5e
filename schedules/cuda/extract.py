"""`extract` and `cut` on a GPU. The threads follow the result's own order, so that their stores coalesce."""

import math

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.ops.parts.roles import Role
from tvmpatch.ops.parts.windowed import Patches

from ..graph import arrange
from ..primitives import GatherLanes
from ..space import Loop, Loops, Space
from .common import Tile, are_enough, block_each, grown, spread, stage_in_shared, thread_each, threads_for
from .hardware import SECTOR, SHARED_BYTES, VECTOR_BYTES, WARP


def in_result_order(space: Space) -> None:
    """Each thread copies a few elements straight from the image, and starts all its loads before it waits for any."""
    op = space.op
    threads = _threads(space)
    most = _elements_per_thread(space)

    def copy(loops: Loops) -> None:
        outer = list(loops.values())
        lanes = _store_vectors(space, outer, len(outer) - 1, VECTOR_BYTES, gather=False) if _copies_vectors(op) else []
        if lanes:
            thread_each(space, outer, threads, most // 2, lanes)
        elif op.reduce == "mean":
            thread_each(space, outer, threads)
        else:
            thread_each(space, outer, threads, most, only_copies=True)

    arrange(space, copy)


def through_shared(space: Space) -> None:
    """A block first copies its piece of the image into shared memory. The reads then coalesce too, even if the result
    runs across the image's order or strides over it."""
    op = space.op
    loops = space.loops("out")
    tile = _tile(space)
    assert tile is not None
    threads = threads_for(_pixels(op, tile), _threads(space))
    tile = tile | op.along("k") | ({"z": 2} if "z" in loops else {})
    dense_loops = _dense_loops(space, loops, tile)
    block, inner = block_each(space, loops, tile, threads)
    for stage in space.with_role(Role.TAPER):
        space.sch.compute_inline(stage)
    stage_in_shared(space, "padded", block, threads)
    outer = list(inner.values())
    lanes = _store_vectors(space, outer, dense_loops, space.choose("store_bytes", 4, [8, 16]), gather=True)
    spread(space, outer, threads, 2 * _elements_per_thread(space), lanes)


def has_a_tile(space: Space) -> bool:
    return space.op.reduce == "sum" and _tile(space) is not None


def staging_pays(space: Space) -> bool:
    """It pays where direct reads would not coalesce, if the windows read most of the pixels that they span."""
    op = space.op
    # With under 4 bytes a thread, there are too many instructions to keep up with memory.
    reads_well = is_dense(op) and (DTYPES[op.dtype].size >= 4 or _copies_vectors(op))
    spanned_per_read = math.prod(max(axis.stride / axis.kernel, 1) for axis in op.axes)
    return not reads_well and spanned_per_read <= 2


def _threads(space: Space) -> int:
    return space.choose("threads", 256, [64, 128, 512])


def _elements_per_thread(space: Space) -> int:
    return space.choose("each", 8, [1, 4, 16])


def is_dense(op: Patches, most_taps: int | None = None) -> bool:
    """Whether neighbours in the patches are neighbours in the image, for a sector or more. A run of taps counts up to
    `most_taps`."""
    last, size = op.axes[-1], DTYPES[op.dtype].size
    taps = min(last.kernel, most_taps or last.kernel) if last.dilation == 1 else 1
    if op.channels_last and op.channels > 1:
        run = op.channels * taps if op.order.endswith("kc") else op.channels
        return op.fastest == "c" and run * size >= SECTOR
    if op.fastest == f"o{len(op.axes) - 1}":
        return last.stride == 1
    return op.fastest == f"k{len(op.axes) - 1}" and taps * size >= SECTOR


def runs_across_channels(op: Patches) -> bool:
    """Whether the image or the patches need several channels in a tile to lie densely."""
    return op.channels_last or op.is_outer("o", "c")


def _copies_vectors(op: Patches) -> bool:
    """Whether a pixel's channels are whole vectors in both the image and the result."""
    moves_bits = op.reduce == "sum" and op.weights is None and DTYPES[op.dtype].parts == 1
    return (
        moves_bits
        and op.channels_last
        and op.fastest == "c"
        and op.channels * DTYPES[op.dtype].size % VECTOR_BYTES == 0
    )


def _pixels(op: Patches, tile: Tile) -> int:
    """The elements of the image that a tile of windows and channels spans."""
    return tile["c"] * math.prod((tile[f"o{i}"] - 1) * axis.stride + axis.extent for i, axis in enumerate(op.axes))


def _staged_bytes(op: Patches, tile: Tile) -> int:
    """With weights, shared memory holds floats."""
    return _pixels(op, tile) * max(DTYPES[op.dtype].size, 4 if op.weights else 1)


def _tile(space: Space) -> Tile | None:
    """The most windows and channels whose pixels fit in shared memory, or None if not even one window's do."""
    op = space.op
    extents = space.op.layout("co")
    most = space.choose("tile", 16384, [1024, 4096])
    room = space.choose("tile_kib", 16, [8, 32]) * 1024

    def fits(tile: Tile) -> bool:
        is_small = _staged_bytes(op, tile) <= room and math.prod(tile.values()) * op.volume("k") <= most
        return is_small and are_enough(space, tile, extents)

    # It first gets whole sectors along the fast axes of the image and the result, then a warp's width, then what fits.
    tile = dict.fromkeys(extents, 1)
    columns = f"o{len(op.axes) - 1}"
    if _staged_bytes(op, tile) > SHARED_BYTES:
        return None
    sectors, warps = [(columns, 16)], [(columns, 2 * WARP)]
    if runs_across_channels(op):
        sectors.append(("c", 16))
        warps.append(("c", WARP))
    tile = grown(tile, extents, sectors, lambda tile: _staged_bytes(op, tile) <= SHARED_BYTES)
    return grown(tile, extents, [*warps, *((name, 512) for name in reversed(tile))], fits)


def _dense_loops(space: Space, loops: Loops, tile: Tile) -> int:
    """How many of a tile's last loops a vector may span: the whole axes, and one that is cut evenly."""
    count = 0
    for name, loop in reversed(loops.items()):
        extent = space.extent(loop)
        if extent is None or name not in tile or extent % tile[name]:
            break
        count += 1
        if extent != tile[name]:
            break
    return count


def _store_vectors(space: Space, loops: list[Loop], dense_loops: int, nbytes: int, gather: bool) -> list[Loop]:
    """Store up to `nbytes` at once, if they evenly divide the last few of `loops`, and give the vector's loop.

    What is left of those loops stays in `loops`. Without `gather`, the reads are vectors too.
    """
    dtype = DTYPES[space.op.dtype]
    lanes = max(nbytes * dtype.parts // dtype.size, 1)
    best, count, run = 1, 0, 1
    for taken in range(1, dense_loops + 1):
        extent = space.extent(loops[-taken])
        if extent is None:
            break
        run *= extent
        if math.gcd(run, lanes) > best:
            best = math.gcd(run, lanes)
            count = taken
    if best == 1 or best * dtype.size < 4:
        return []
    outer, vector = space.sch.split(space.sch.fuse(*loops[-count:]), [None, best])
    loops[-count:] = [outer]
    space.sch.vectorize(vector)
    if gather:
        space.mark(vector, GatherLanes())
    return [vector]
