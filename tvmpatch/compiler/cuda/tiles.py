"""Giving each tile in registers or in shared memory a fixed size and a layout.

TVM sizes a tile by all its accesses, and gives up where a bounds test has a free size. The one loop nest that fills a
tile tells both its corner and its size.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import sym, tirx

from tvmpatch.schedules.primitives import GatherLanes, WideReads

from ..nests import accesses, found_in, integer, loops_in, reindex, substitute
from . import banks
from .wide import is_shared

LIMIT = 48 * 1024  # the bytes that every GPU gives a block unasked


def lay_out(body: tirx.Stmt) -> tirx.Stmt:
    tiles = [(tile, *_box(tile, scope)) for tile, scope in _tiles(body)]
    sizes = [math.prod(shape) * tile.dtype.bits // 8 + 64 for tile, _, shape in tiles if is_shared(tile)]
    room = (LIMIT - sum(sizes)) // max(len(sizes), 1)
    for tile, corner, shape in tiles:
        body = reindex(body, tile.same_as, lambda indices, corner=corner: _from(corner, indices))  # type: ignore[misc]
        if not is_shared(tile):
            layout = banks.dense(shape)
        else:
            layout = banks.for_vectors(tile, shape) if _has_vectors(body, tile) else banks.best(body, tile, shape, room)
        body = _flattened(body, tile, layout)
    return body


def _tiles(body: tirx.Stmt) -> Iterator[tuple[Any, tirx.Stmt]]:
    """Each with the statements in which it lives."""
    for scope in found_in(body, tirx.SeqStmt):
        for each in scope.seq:
            if isinstance(each, tirx.AllocBuffer) and each.buffer.scope() != "global":
                yield each.buffer, scope


def _box(tile: Any, scope: tirx.Stmt) -> tuple[list[Any], tuple[int, ...]]:
    analyzer, counters = (
        sym.Analyzer(),
        banks.thread_loops(scope) | {each.loop_var: each.extent for each in loops_in(scope)},
    )
    for counter, extent in counters.items():
        analyzer.update(counter, sym.ConstIntBound(0, max(analyzer.const_int_bound(extent).max_value, 1) - 1), True)
    indices = [*accesses(scope, tile)[0].indices]
    corner = [analyzer.simplify(substitute(index, dict.fromkeys(counters, integer(0)))) for index in indices]
    return corner, tuple(analyzer.const_int_bound(index).max_value + 1 for index in _from(corner, indices))


def _from(corner: Sequence[Any], indices: Sequence[Any]) -> list[Any]:
    return [sym.Analyzer().simplify(index - start) for index, start in zip(indices, corner)]


def _has_vectors(body: tirx.Stmt, tile: Any) -> bool:
    marks = {tirx.BufferStore: GatherLanes, tvm.ir.TensorLoad: WideReads}
    return any(marks[type(each)].marks(loop) for loop in loops_in(body) for each in accesses(loop, tile))


def _flattened(body: tirx.Stmt, tile: Any, layout: banks.Layout) -> tirx.Stmt:
    flat = tirx.decl_buffer([integer(layout.strides[0])], tile.dtype, tile.name, scope=tile.scope())

    def load(old: Any) -> Any:
        return tirx.BufferLoad(flat, [layout.place([*old.indices])]) if old.source.same_as(tile) else old

    def store(old: Any) -> Any:
        return tirx.BufferStore(flat, old.value, [layout.place([*old.indices])]) if old.buffer.same_as(tile) else old

    def allocate(old: Any) -> Any:
        return tirx.AllocBuffer(flat) if old.buffer.same_as(tile) else old

    changes = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.AllocBuffer, allocate)]
    return tvm_ffi.structural_map(body, changes)
