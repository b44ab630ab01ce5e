"""Threads follow the result's own order, and store 16 bytes each where its rows allow. If that order runs across the
image's, a block first copies its piece of the image into shared memory, so that the reads coalesce too."""

import math

from tvmpatch.core.dtypes import DTYPES

from ..graph import arrange
from ..primitives import BlockEach, GatherLanes
from ..space import Loop, Loops, Space, even_tile, sized
from .common import SHARED_BYTES, share, thread_each


def extract(space: Space) -> None:
    w = space.op
    loops, threads = space.loops("out"), space.choose("threads", 256, [64, 128, 512])
    fastest = next(
        letter for letter in reversed(w.order) if any(n != 1 for n in w.layout(letter).values()) or letter == "n"
    )
    transposes = fastest != ("c" if w.channels_last else "o")
    tile = _tile(space)
    if tile and w.reduce == "sum" and space.choose("shared", int(transposes), [0, 1]):
        _through_shared(space, loops, tile, threads)
        return

    def spread(loops: Loops) -> None:
        outer = list(loops.values())
        if w.reduce == "sum":
            _store_vectors(space, outer, len(outer) - 1, gather=fastest != "c" or not w.channels_last)
        thread_each(space, outer, threads)

    arrange(space, spread)


def _tile(space: Space) -> dict[str, int] | None:
    """The most windows and channels whose pixels fit in shared memory; None if not even one window does."""
    w = space.op
    most = space.choose("tile", 4096, [1024, 16384])  # elements of the result
    sizes = dict.fromkeys(w.layout("co"), 1)
    last = f"o{len(w.axes) - 1}"

    def fits() -> bool:
        pixels = math.prod((sizes[f"o{i}"] - 1) * axis.stride + axis.extent for i, axis in enumerate(w.axes))
        return pixels * sizes["c"] * max(DTYPES[w.dtype].size, 4) <= SHARED_BYTES

    if not fits():
        return None
    # First a warp's width along both fast axes, the image's and the result's; then whatever there is room for.
    across_channels = w.channels_last or w.order.index("c") > w.order.index("o")
    steps = [(last, 32), ("c", 32 if across_channels else 1), *((name, 512) for name in reversed(sizes))]
    for name, limit in steps:
        extent = w.layout("co")[name]
        while (
            sizes[name] < min(sized(extent, 32), limit) and math.prod([*sizes.values(), *w.along("k").values()]) < most
        ):
            sizes[name] *= 2
            if not fits():
                sizes[name] //= 2
                break
    return {name: even_tile(w.layout("co")[name], size) for name, size in sizes.items()}


def _through_shared(space: Space, loops: Loops, tile: dict[str, int], threads: int) -> None:
    sch = space.sch
    cut = [name == "n" or tile.get(name, space.extent(loop)) != space.extent(loop) for name, loop in loops.items()]
    blocks, whole = [loops.pop("n")], cut[::-1].index(True)
    for name, size in tile.items():
        outer, loops[name] = sch.split(loops[name], [None, size])
        blocks.append(outer)
    inner = list(loops.values())
    sch.reorder(*blocks, *inner)
    space.parallel(*blocks)
    space.mark(blocks[0], BlockEach(threads))
    for stage in space.stages("taper_k0", "taper_k1", "taper_k2"):
        sch.compute_inline(stage)
    share(space, "padded", blocks[-1])
    _store_vectors(space, inner, whole, gather=True)
    space.parallel(*inner)


def _store_vectors(space: Space, loops: list[Loop], whole: int, gather: bool) -> None:
    """Vectorize up to 16 bytes, if they evenly divide the last few of `loops`, of which `whole` are not tiled.
    What is left of those stays in `loops`. Without `gather`, the reads are vectors too."""
    dtype = DTYPES[space.op.dtype]
    lanes = max(space.choose("store_bytes", 16, [1, 8]) * dtype.parts // dtype.size, 1)
    best, count, run = 1, 0, 1
    for taken in range(1, whole + 1):
        if (extent := space.extent(loops[-taken])) is None:
            break
        run *= extent
        if math.gcd(run, lanes) > best:
            best, count = math.gcd(run, lanes), taken
    if best == 1 or best * dtype.size < 4:
        return
    outer, vector = space.sch.split(space.sch.fuse(*loops[-count:]), [None, best])
    loops[-count:] = [outer]
    space.sch.vectorize(vector)
    if gather or count > 1 or space.op.weights:
        space.mark(vector, GatherLanes())
