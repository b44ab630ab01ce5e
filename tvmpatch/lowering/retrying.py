"""Sums that first run without their conditions.

A dense product multiplies each column that a row does not see by 0. That leaves it out, unless it is NaN or infinite,
and then the sum shows it. Only in that case does the work run again, with a test for each term.
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import tirx

from tvmpatch.schedules.primitives import Optimistic

from .nests import conditions_of, integer, last_store, rewrite_loops, sequence


def retry(body: tirx.Stmt) -> tirx.Stmt:
    """Lower each `Optimistic` loop. It fills a tile's last two axes, and may run twice."""

    def retried(loop: tirx.For) -> tirx.Stmt:
        store = last_store(loop)
        check, has_failed = checked([(store.buffer, list(store.indices)[:-2])])
        return sequence(unconditional(loop), check, tirx.IfThenElse(has_failed, loop, None))

    return rewrite_loops(body, Optimistic, retried)


def unconditional(body: tirx.Stmt) -> tirx.Stmt:
    def store(total: tirx.BufferStore) -> tirx.Stmt:
        if not (isinstance(total.value, tirx.Add) and conditions_of(total)):
            return total
        return tirx.BufferStore(total.buffer, total.value.a + total.value.b.args[1], total.indices)

    return tvm_ffi.structural_map(body, (tirx.BufferStore, store))


def checked(tiles: Sequence[tuple[Any, Sequence[Any]]], kind: Any = tirx.ForKind.SERIAL) -> tuple[tirx.Stmt, Any]:
    """Statements that look through those tiles in loops of that kind, and then whether an element is not finite. Each
    tile comes with the first few indices of the part to look through."""
    failed = tirx.decl_buffer([integer(1)], "int32", "failed", scope="local")
    place = [integer(0)]
    has_failed = tirx.BufferLoad(failed, place)
    statements = [tirx.AllocBuffer(failed), tirx.BufferStore(failed, tirx.const(0, "int32"), place)]
    for tile, first in tiles:
        counter = tirx.Var("element", "int64")
        shape = list(map(int, list(tile.shape)[len(first) :]))
        others = [counter // math.prod(shape[i + 1 :]) % side for i, side in enumerate(shape)]
        element = tirx.BufferLoad(tile, [*first, *others])
        is_finite = tirx.abs(element) < tirx.const(math.inf, tile.dtype)
        note = tirx.BufferStore(failed, has_failed | (1 - is_finite.astype("int32")), place)
        statements.append(tirx.For(counter, integer(0), integer(math.prod(shape)), kind, note))
    return sequence(*statements), has_failed > 0
