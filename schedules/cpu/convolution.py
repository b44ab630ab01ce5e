"""A task gathers the columns of a few queries into the second-level cache, and multiplies them by every filter. Some
filters by some vectors of queries stay in registers, so the filters are read just as the caller has them."""

from collections.abc import Sequence
from typing import Any

from tvmpatch.core.dtypes import DTYPES, real_type

from ..primitives import Boxed
from ..space import Loops, Space, even_tile
from .common import TILE_BYTES, real_lanes, tile, vectorize
from .moving import copy_images, fill_tiles


def convolution(space: Space) -> None:
    op, sch, lanes = space.op, space.sch, real_lanes(space)
    vector_bytes = op.groups * op.channels * op.taps * lanes * DTYPES[real_type(op.dtype)].size  # of the columns
    vectors = space.choose("vectors_of_queries", space.target.registers // 8, [2, 3])
    vectors = min(vectors, max(TILE_BYTES // vector_bytes, 2), -(-(op.points or 2**20) // lanes))
    filters = even_tile(op.filters, min(space.target.registers * 3 // 4 // vectors, 12))

    placed = *copy_images(space), "products", "out"
    stages = [stage for stage in space.stages() if stage not in placed]
    loops = space.loops("out")
    tiles, queries = tile(space, loops["q"], vectors * lanes, exact=True)
    blocks, own = sch.split(loops["f"], [None, filters])
    sch.reorder(loops["n"], tiles, loops["h"], blocks, queries, own)
    space.parallel(loops["n"], tiles)
    space.mark(loops["n"], Boxed())
    vectorize(space, [queries], vectors * lanes)
    space.unroll(own)
    space.accumulate("products", queries)
    space.reads("products_update", "columns", _own_queries)
    fill_tiles(space, stages, tiles)


def _own_queries(index: Loops, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [(index["n"], index["n"] + 1), *((n * 0, n) for n in shape[1:-1]), (index["q"], index["q"] + 1)]
