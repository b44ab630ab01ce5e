"""Tiles that overfill the shared memory that a block gets unasked, as those of wide heads or vast windows do.

The launch first asks for more, which is dynamic shared memory. If that is too little as well, the largest tiles
move to scratch memory, where a block's barriers order its accesses just the same. The grid is then only
as large as a GPU can run at once. Each block takes several tasks in turn, and uses its own piece of scratch for all.
"""

import itertools
from typing import Any

from tvm import tirx

from tvmpatch.lowering.nests import barrier, found_in, integer, sequence, serial, substitute
from tvmpatch.lowering.tiles import replaced
from tvmpatch.schedules.cuda.hardware import MULTIPROCESSORS, VECTOR_BYTES

from .banks import LIMIT
from .grid import Launch, grid_axis
from .wide import is_shared

BLOCKS = 4 * MULTIPROCESSORS


def pooled(launch: Launch) -> Launch:
    """Put all the tiles in dynamic shared memory, if they need it."""
    body = launch.function.body
    tiles = _tiles(body)
    starts = [0, *itertools.accumulate(map(_nbytes, tiles))]
    if starts[-1] <= LIMIT:
        return launch
    for tile, start in zip(tiles, starts):
        view = tirx.decl_buffer(tile.shape, tile.dtype, tile.name)
        address = tirx.call_extern("handle", "in_dynamic_shared", start)
        declaration = tirx.DeclBuffer(view, data=tirx.reinterpret(tirx.buffer_data_pointer_type(view), address))
        body = replaced(body, tile, view, list, declaration)
    return launch._replace(function=launch.function.with_body(body), shared_bytes=starts[-1])


def spilled(launch: Launch, room: int) -> tuple[Launch, list[Any]]:
    """The launch, whose barriers must be in place; and the scratch buffers that it now takes as its last parameters."""
    tiles = _overflowing(launch.function.body, room)
    if not tiles:
        return launch, []
    *declarations, grid = launch.function.body.seq
    threads = grid.body
    block = tirx.Var("block", "int64")
    step = tirx.Var("turn", "int64")
    blocks = tirx.min(launch.blocks, integer(BLOCKS))
    body = threads.body
    scratch = [tirx.decl_buffer([blocks * tile.shape[0]], tile.dtype, f"{tile.name}_spilled") for tile in tiles]
    pointers = [tirx.Var(buffer.name, tirx.buffer_data_pointer_type(buffer)) for buffer in scratch]
    for tile, buffer, pointer in zip(tiles, scratch, pointers):
        body = _moved(body, tile, buffer, block * tile.shape[0])
        declarations.append(tirx.DeclBuffer(buffer, data=pointer))

    task = step * BLOCKS + block
    body = sequence(substitute(body, {grid.node.var: task}), barrier())
    body = serial(step, (launch.blocks - block + (BLOCKS - 1)) // BLOCKS, body)
    for axis in (threads.node, grid_axis(block, "blockIdx.x", blocks)):
        body = tirx.AttrStmt(axis, "thread_extent", axis.dom.extent, body)
    # Other threads write there between barriers, which a `__restrict__` pointer would deny.
    attributes = dict(launch.function.attrs.items()) | {"tirx.noalias": False}
    function = tirx.PrimFunc([*launch.function.params, *pointers], tirx.stmt_seq(*declarations, body))
    return launch._replace(function=function.with_attrs(attributes), blocks=blocks), scratch


def _tiles(body: tirx.Stmt) -> list[Any]:
    return [each.buffer for each in found_in(body, tirx.AllocBuffer) if is_shared(each.buffer)]


def _overflowing(body: tirx.Stmt, room: int) -> list[Any]:
    """The largest tiles, without which the others fit."""
    moved = []
    for tile in sorted(_tiles(body), key=_nbytes):
        room -= _nbytes(tile)
        if room < 0:
            moved.append(tile)
    return moved


def _nbytes(tile: Any) -> int:
    """With the gap that aligns the next tile."""
    return -(-int(tile.shape[0]) * tile.dtype.bits // (8 * VECTOR_BYTES)) * VECTOR_BYTES


def _moved(body: tirx.Stmt, tile: Any, buffer: Any, start: Any) -> tirx.Stmt:
    return replaced(body, tile, buffer, lambda indices: [start + indices[0]], tirx.Evaluate(0))
