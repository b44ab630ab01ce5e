"""A dense matrix product on a CPU: see `tvmpatch.ops.matrix_product`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from tvmpatch.ops.matrix_product import Blocking

from ..primitives import DynamicTiles, Prefetch
from ..space import Loops, Space, ceil_div, even_tile, sized
from .common import real_lanes, skip_missing_terms, tile, transpose, vectorize
from .hardware import L1_BYTES


def parameters(space: Space) -> dict[str, Any]:
    """A strip fills three quarters of the registers, and a panel the L1 cache."""
    op = space.op
    rows, columns = (sized(op.lengths[axis], 1024) for axis in op.roles[:2])
    lanes = real_lanes(space)
    vectors = even_tile(ceil_div(columns, lanes), space.target.registers // 8)
    strip = even_tile(rows, min(space.target.registers * 3 // 4 // vectors, 8))
    strips = even_tile(ceil_div(rows, strip), space.choose("strips", 32, [8, 16]))
    terms = min(L1_BYTES // (vectors * space.target.vector_bytes), 256)
    terms = min(terms, ceil_div(sized(op.lengths[op.roles[2]], terms), lanes) * lanes)
    return {"blocking": Blocking(vectors * lanes, strip, strips, terms // lanes * lanes)}


def panels(space: Space) -> None:
    """A task is a block of rows by a panel of columns. It copies the panel a chunk at a time, and each strip of rows
    multiplies that copy in registers."""
    sch = space.sch
    blocking = parameters(space)["blocking"]
    rows, columns, _ = space.op.roles
    lanes = real_lanes(space)
    loops = space.loops("out")
    blocks, own_rows = sch.split(loops.pop(rows), [None, blocking.strips * blocking.rows])
    panel, own_columns = sch.split(loops.pop(columns), [None, blocking.columns])
    tasks = [*loops.values(), blocks, panel]
    sch.reorder(*tasks, own_rows, own_columns)
    space.parallel(*tasks)
    space.mark(tasks[0], DynamicTiles())
    vectorize(space, [own_columns], lanes)

    axes = [axis for axis in space.loops("sums") if axis not in space.summed("sums")]
    space.reads("out", "sums", functools.partial(_own_tile, axes, rows, columns, blocking))
    sums = space.place("sums", panel)
    chunks = [sums[axis] for axis in space.summed("sums")]
    sch.reorder(*chunks, sums["r"], sums["v"], sums["u"])
    vectorize(space, [sums["v"]], math.gcd(blocking.columns, 4 * lanes))
    space.unroll(sums["u"])
    skip_missing_terms(space, [space.accumulate("parts", sums["v"])["t"]])
    sch.decompose_reduction("sums", chunks[0])
    skip_missing_terms(space, [sums["r"]])

    copy = space.place("panel", chunks[-1])
    (source,) = (each for each in space.op.inputs if columns in each.axes)
    if list(source.axes)[-1] == columns:
        vectorize(space, [copy["v"]], lanes)
        space.mark(copy["v"], Prefetch(loads=blocking.columns))  # The next task takes the next panel.
        return
    (along, read), (across, stored) = (tile(space, copy[axis], lanes, exact=True) for axis in "tv")
    sch.reorder(across, along, read, stored)
    transpose(space, [read], [stored], lanes)


def _own_tile(
    axes: list[str], rows: str, columns: str, blocking: Blocking, index: Loops, shape: Sequence[Any]
) -> list[tuple[Any, Any]]:
    """A task works out its whole tile, even at an edge, and so tests no bounds in its loops."""
    own = index | {"b": index[rows] // (blocking.strips * blocking.rows), "w": index[columns] // blocking.columns}
    return [(own[axis], own[axis] + 1) if axis in "ngbw" else (n * 0, n) for axis, n in zip(axes, shape)]
