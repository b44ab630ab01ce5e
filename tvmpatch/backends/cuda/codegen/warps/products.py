"""Lowering a `WarpProduct`: a fragment times a shared tile, added to another fragment. See warps.h."""

from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from tvmpatch.lowering.nests import (
    changed,
    conditions_of,
    find_loop,
    found_in,
    integer,
    last_store,
    rewrite_loops,
    sequence,
    serial,
    substitute,
    unrolled,
    uses,
)
from tvmpatch.schedules.primitives import Columns, Rows, WarpProduct

from ..wide import is_shared
from .fragments import QUAD

SIDE = 16  # One call multiplies two squares of this side.


class _Product(NamedTuple):
    """The three loops of a product, its store, and the two factors of a term."""

    terms: tirx.For
    columns: tirx.For
    rows: tirx.For
    store: tirx.BufferStore
    own: Any  # This factor reads a fragment.
    shared: Any

    @classmethod
    def of(cls, terms: tirx.For) -> "_Product":
        store = last_store(terms)
        term = store.value.b.args[1] if conditions_of(store) else store.value.b
        own, shared = sorted((term.a, term.b), key=lambda factor: is_shared(_load_in(factor).source))
        return cls(terms, find_loop(terms, Columns), find_loop(terms, Rows), store, own, shared)


def lowered(statement: tirx.Stmt, lane: Any) -> tirx.Stmt:
    def product(terms: tirx.For) -> tirx.Stmt:
        found = _Product.of(terms)
        if conditions_of(found.store):
            return _term_by_term(found, lane)
        return _on_tensor_cores(found, lane) if WarpProduct.of(terms).tensor_cores else _by_shuffles(found, lane)

    return rewrite_loops(statement, WarpProduct, product)


def _on_tensor_cores(product: _Product, lane: Any) -> tirx.Stmt:
    terms, columns, rows, store, own, shared = product
    step, square = tirx.Var("term_square", "int64"), tirx.Var("column_square", "int64")

    def fragment(load: Any, across: tirx.For, first: Any) -> list[Any]:
        """A lane's 8 elements of a square, in the order of the instruction's registers."""
        places = ((half, first * 4 + eight * 2 + i) for eight in (0, 1) for half in (0, 1) for i in (0, 1))
        return [substitute(load, {rows.loop_var: integer(row), across.loop_var: column}) for row, column in places]

    # Each lane names one line of 8 elements in the shared square. They are loaded as four blocks of 8 by 8.
    tile = _load_in(shared)
    is_transposed = uses(tile.indices[-1], [columns.loop_var])
    term, column = lane // 8 % 2 * 8, lane // 16 * 8
    term, column = (term + lane % 8, column) if is_transposed else (term, column + lane % 8)
    line = substitute(tile, {terms.loop_var: step * SIDE + term, columns.loop_var: square * SIDE + column})

    sums = map(tirx.address_of, fragment(tirx.BufferLoad(store.buffer, store.indices), columns, square))
    factors = fragment(_load_in(own), terms, step)
    function = "multiply_transposed" if is_transposed else "multiply"
    call = tirx.Evaluate(tirx.call_extern("int32", function, *sums, *factors, tirx.address_of(line)))
    return unrolled(step, terms.extent.value // SIDE, unrolled(square, columns.extent.value // SIDE, call))


def _by_shuffles(product: _Product, lane: Any) -> tirx.Stmt:
    """Each lane of a quad in turn hands its factors to the other three."""
    turn, own = tirx.Var("turn", "int64"), tirx.Var("own_term", "int64")
    offered = substitute(product.own, {product.terms.loop_var: own})
    return serial(
        turn, QUAD, unrolled(own, product.terms.extent.value // QUAD, _term(product, lane, turn, own, offered))
    )


def _term_by_term(product: _Product, lane: Any) -> tirx.Stmt:
    """A product with conditions seldom runs, so its code is kept short. Registers cannot be indexed by a counter, so
    a lane picks its factor by comparisons."""
    number = tirx.Var("term", "int64")
    own = number // QUAD
    count = product.terms.extent.value
    offered, *others = (substitute(product.own, {product.terms.loop_var: integer(i)}) for i in range(count // QUAD))
    for i, factor in enumerate(others, 1):
        offered = tirx.Select(own >= i, factor, offered)
    loop = serial(number, count, _term(product, lane, number % QUAD, own, offered))
    return changed(loop, annotations={"disable_unroll": True})


def _term(product: _Product, lane: Any, turn: Any, own: Any, offered: Any) -> tirx.Stmt:
    """Add the term that is the `own` element of the quad's lane whose `turn` it is."""
    dtype = str(offered.ty.dtype)
    handed = tirx.decl_buffer([integer(2)], dtype, "handed", scope="local")
    held = tirx.BufferLoad(handed, [product.rows.loop_var])
    received = tirx.call_extern(dtype, "from_lane", offered, lane // QUAD * QUAD + turn)
    hand_over = changed(product.rows, body=tirx.BufferStore(handed, received, held.indices))

    def with_held(term: tirx.Mul) -> Any:
        return held * product.shared if any(map(product.own.same_as, (term.a, term.b))) else term

    add = tvm_ffi.structural_map(product.terms.body, (tirx.Mul, with_held))
    add = substitute(add, {product.terms.loop_var: own // 2 * 8 + turn * 2 + own % 2})
    return sequence(tirx.AllocBuffer(handed), hand_over, add)


def _load_in(factor: Any) -> Any:
    """A factor is one load, which may be widened."""
    return found_in(factor, tvm.ir.TensorLoad)[-1]
