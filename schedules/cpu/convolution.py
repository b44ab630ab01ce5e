"""Deformable convolution on a CPU, in one kernel."""

from collections.abc import Sequence
from typing import Any

from tvmpatch.core.dtypes import DTYPES, real_type

from ..primitives import DynamicTiles
from ..queries import image_passes
from ..space import Loops, Space, ceil_div, even_tile
from .common import real_lanes, tile, vectorize
from .hardware import TILE_BYTES
from .query_stages import copy_images, fill_tiles


def gather_then_multiply(space: Space) -> None:
    """A task gathers the columns of a few queries into the L2 cache, and multiplies them by every filter. Some filters
    by some vectors of queries stay in registers, so the filters are read just as the caller has them."""
    op = space.op
    sch = space.sch
    lanes = real_lanes(space)
    vectors = _vectors_of_queries(space)
    filters = even_tile(op.filters, min(space.target.registers * 3 // 4 // vectors, 12))
    gathering = [stage for stage in space.stages() if stage not in (*image_passes(space), "products", "out")]
    copy_images(space)

    loops = space.loops("out")
    tiles, queries = tile(space, loops["q"], vectors * lanes, exact=True)
    blocks, own_filters = sch.split(loops["f"], [None, filters])
    sch.reorder(loops["n"], tiles, loops["h"], blocks, queries, own_filters)
    space.parallel(loops["n"], tiles)
    space.mark(loops["n"], DynamicTiles())
    vectorize(space, [queries], vectors * lanes)
    space.unroll(own_filters)
    space.accumulate("products", queries)
    space.reads("products_update", "columns", _own_queries)
    fill_tiles(space, gathering, tiles)


def _vectors_of_queries(space: Space) -> int:
    """A task's columns should fit the cache."""
    op = space.op
    lanes = real_lanes(space)
    vector_bytes = op.groups * op.channels * op.taps * lanes * DTYPES[real_type(op.dtype)].size
    wanted = space.choose("vectors_of_queries", space.target.registers // 8, [2, 3])
    return min(wanted, max(TILE_BYTES // vector_bytes, 2), ceil_div(op.points or 2**20, lanes))


def _own_queries(index: Loops, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [(index["n"], index["n"] + 1), *((n * 0, n) for n in shape[1:-1]), (index["q"], index["q"] + 1)]
