"""Giving each tile of a stage its size.

TVM sizes a tile by all its accesses, and gives up where a bounds test has a dynamic size. The one loop nest that fills
a tile tells both its corner and its size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import sym, tirx

from .nests import accesses, found_in, integer, loops_in, substitute


def sized(body: tirx.Stmt) -> tirx.Stmt:
    """The buffers outside every loop are whole stages, and stay as they are."""
    for scope in (each for loop in tirx.stmt_list(body) for each in found_in(loop, tirx.SeqStmt)):
        for tile in (each.buffer for each in scope.seq if isinstance(each, tirx.AllocBuffer)):
            corner, shape = _box(tile, scope)
            first = {each.loop_var: integer(0) for each in loops_in(body)}  # The others are as large.
            shape = [side if isinstance(side, int) else substitute(side, first) for side in shape]
            body = reshaped(body, tile, shape, functools.partial(_from, corner))
    return body


def _box(tile: Any, scope: tirx.Stmt) -> tuple[list[Any], list[Any]]:
    """A tile's corner in its stage, and its shape."""
    counters = {each.loop_var: each.extent for each in loops_in(scope)}
    counters |= {each.node.var: each.value for each in found_in(scope, tirx.AttrStmt)}  # These are a GPU's threads.
    analyzer = sym.Analyzer()
    indices = list(accesses(scope, tile)[0].indices)
    for counter, extent in counters.items():
        analyzer.update(counter, sym.ConstIntBound(0, max(analyzer.const_int_bound(extent).max_value, 1) - 1), True)
    corner = [analyzer.simplify(substitute(index, dict.fromkeys(counters, integer(0)))) for index in indices]

    def side(offset: Any) -> Any:
        most = analyzer.const_int_bound(offset).max_value
        if most < 2**31:
            return most + 1
        # This side has a dynamic length.
        return next(extent for counter, extent in counters.items() if counter.same_as(offset))

    return corner, list(map(side, _from(corner, indices)))


def _from(corner: Sequence[Any], indices: Sequence[Any]) -> list[Any]:
    return [sym.Analyzer().simplify(index - start) for index, start in zip(indices, corner)]


def reshaped(body: tirx.Stmt, tile: Any, shape: Sequence[Any], place: Callable[[list[Any]], list[Any]]) -> tirx.Stmt:
    """Give a tile a buffer of that shape, in which each element has a new `place`."""
    new = tirx.decl_buffer([integer(0) + side for side in shape], tile.dtype, tile.name, scope=tile.scope())
    return replaced(body, tile, new, place, tirx.AllocBuffer(new))


def replaced(
    body: tirx.Stmt, tile: Any, new: Any, place: Callable[[list[Any]], list[Any]], allocation: tirx.Stmt
) -> tirx.Stmt:
    """Move each of a tile's elements to its `place` in the buffer `new`, and put another statement for its
    allocation."""

    def load(old: Any) -> Any:
        return tirx.BufferLoad(new, place(list(old.indices))) if old.source.same_as(tile) else old

    def store(old: Any) -> Any:
        return tirx.BufferStore(new, old.value, place(list(old.indices))) if old.buffer.same_as(tile) else old

    def allocate(old: Any) -> Any:
        return allocation if old.buffer.same_as(tile) else old

    changes = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.AllocBuffer, allocate)]
    return tvm_ffi.structural_map(body, changes)


def retyped(body: tirx.Stmt, tiles: Sequence[Any], dtype: str) -> tirx.Stmt:
    """Hold the elements of those tiles in another type."""
    new = {tile.__chandle__(): tirx.decl_buffer(tile.shape, dtype, tile.name, scope=tile.scope()) for tile in tiles}

    def load(old: Any) -> Any:
        tile = new.get(old.source.__chandle__())
        return old if tile is None else tirx.BufferLoad(tile, old.indices).astype(str(old.source.dtype))

    def store(old: Any) -> Any:
        tile = new.get(old.buffer.__chandle__())
        if tile is None:
            return old
        is_copy = isinstance(old.value, tirx.Cast) and str(old.value.value.ty.dtype) == dtype
        return tirx.BufferStore(tile, old.value.value if is_copy else old.value.astype(dtype), old.indices)

    def allocate(old: Any) -> Any:
        return tirx.AllocBuffer(new.get(old.buffer.__chandle__(), old.buffer))

    changes = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.AllocBuffer, allocate)]
    return tvm_ffi.structural_map(body, changes)
