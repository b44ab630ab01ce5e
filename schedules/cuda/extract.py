"""Threads follow the result's own order. If that runs across the image's, or strides over it, a block first copies its
piece of the image into shared memory, so that the reads coalesce too."""

import math

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.ops.parts.windowed import Patches

from ..graph import arrange
from ..primitives import GatherLanes
from ..space import Loop, Loops, Space
from .common import SHARED_BYTES, WARP, Tile, are_enough, block_each, grown, share, spread, thread_each, threads_for


def extract(space: Space) -> None:
    w, threads = space.op, space.choose("threads", 256, [64, 128, 512])
    most = space.choose("each", 8, [1, 4, 16])
    tile = _tile(space) if w.reduce == "sum" else None
    # Without 4 bytes a thread, there are too many instructions to keep up with memory.
    dense = is_dense(w) and (DTYPES[w.dtype].size >= 4 or _copies_vectors(w))
    if tile and space.choose("shared", int(not dense and _is_worth_it(w)), [0, 1]):
        _through_shared(space, tile, threads_for(_pixels(w, tile), threads), 2 * most)
        return

    def direct(loops: Loops) -> None:
        outer = list(loops.values())
        lanes = _store_vectors(space, outer, len(outer) - 1, 16, False) if _copies_vectors(w) else []
        if lanes or w.reduce == "mean":
            thread_each(space, outer, threads, most // 2 if lanes else 1, lanes)
        else:
            thread_each(space, outer, threads, most, copies=True)

    arrange(space, direct)


def is_dense(w: Patches, along: str = "kernel") -> bool:
    """Whether neighbours in the patches are neighbours in the image, for a sector or more."""
    last, size = w.axes[-1], DTYPES[w.dtype].size
    taps = min(last.kernel, getattr(last, along)) if last.dilation == 1 else 1
    if w.channels_last and w.channels > 1:
        return w.fastest == "c" and w.channels * (taps if w.order.endswith("kc") else 1) * size >= 32
    letter, number = w.fastest[0], w.fastest[1:]
    return number == str(len(w.axes) - 1) and (last.stride == 1 if letter == "o" else taps * size >= 32)


def runs_across_channels(w: Patches) -> bool:
    """Whether the image or the patches need several channels in a tile to lie densely."""
    return w.channels_last or w.order.index("c") > w.order.index("o")


def _copies_vectors(w: Patches) -> bool:
    moves_bits = w.reduce == "sum" and w.weights is None and DTYPES[w.dtype].parts == 1
    return moves_bits and w.channels_last and w.fastest == "c" and w.channels * DTYPES[w.dtype].size % 16 == 0


def _pixels(w: Patches, tile: Tile) -> int:
    return tile["c"] * math.prod((tile[f"o{i}"] - 1) * axis.stride + axis.extent for i, axis in enumerate(w.axes))


def _is_worth_it(w: Patches) -> bool:
    """Whether the windows read most of the pixels that they span."""
    return math.prod(max(axis.stride / axis.kernel, 1) for axis in w.axes) <= 2


def _tile(space: Space) -> Tile | None:
    """The most windows and channels whose pixels fit in shared memory; None if not even one window does."""
    w, extents = space.op, space.op.layout("co")
    most, room = space.choose("tile", 16384, [1024, 4096]), space.choose("tile_kib", 16, [8, 32]) * 1024
    tile, last, size = (
        dict.fromkeys(extents, 1),
        f"o{len(w.axes) - 1}",
        max(DTYPES[w.dtype].size, 4 if w.weights else 1),
    )
    if _pixels(w, tile) * size > SHARED_BYTES:
        return None

    def fits(tile: Tile) -> bool:
        within = _pixels(w, tile) * size <= room and math.prod(tile.values()) * w.volume("k") <= most
        return within and are_enough(space, tile, extents)

    # First whole sectors along both fast axes, the image's and the result's; then a warp's width; then what fits.
    across = runs_across_channels(w)
    tile = grown(tile, extents, [(last, 16), ("c", 16 * across)], lambda tile: _pixels(w, tile) * size <= SHARED_BYTES)
    return grown(
        tile, extents, [(last, WARP * 2), ("c", WARP * across), *((name, 512) for name in reversed(tile))], fits
    )


def _through_shared(space: Space, tile: Tile, threads: int, most: int) -> None:
    loops, whole = space.loops("out"), 0
    tile = tile | space.op.along("k") | ({"z": 2} if "z" in loops else {})
    for name, loop in reversed(loops.items()):  # a vector may span whole axes, and one that is cut evenly
        extent = space.extent(loop)
        whole += name in tile and extent is not None and extent % tile[name] == 0
        if extent is None or extent != tile.get(name):
            break
    block, inner = block_each(space, loops, tile, threads)
    for stage in space.stages("taper_k0", "taper_k1", "taper_k2"):
        space.sch.compute_inline(stage)
    share(space, "padded", block, threads)
    outer = list(inner.values())
    lanes = _store_vectors(space, outer, whole, space.choose("store_bytes", 4, [8, 16]), True)
    spread(space, outer, threads, most, lanes)


def _store_vectors(space: Space, loops: list[Loop], whole: int, nbytes: int, gather: bool) -> list[Loop]:
    """Vectorize up to `nbytes`, if they evenly divide the last few of `loops`, of which `whole` lie densely.
    What is left of those stays in `loops`. Without `gather`, the reads are vectors too."""
    dtype = DTYPES[space.op.dtype]
    lanes = max(nbytes * dtype.parts // dtype.size, 1)
    best, count, run = 1, 0, 1
    for taken in range(1, whole + 1):
        if (extent := space.extent(loops[-taken])) is None:
            break
        run *= extent
        if math.gcd(run, lanes) > best:
            best, count = math.gcd(run, lanes), taken
    if best == 1 or best * dtype.size < 4:
        return []
    outer, vector = space.sch.split(space.sch.fuse(*loops[-count:]), [None, best])
    loops[-count:] = [outer]
    space.sch.vectorize(vector)
    if gather:
        space.mark(vector, GatherLanes())
    return [vector]
