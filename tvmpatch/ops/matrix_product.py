"""`matrix_product`: the dense products of the layers. On some processors, array libraries reach a third of the peak."""

from typing import Any, ClassVar, NamedTuple

from ..core.geometry import Dim
from ..core.op import Buffer, Gradient, Op
from .parts.lazy_tvm import tirx
from .parts.roles import Role
from .parts.stages import Array, Expr, Index, long, placeholder, stage, summed, when


class Blocking(NamedTuple):
    """How a schedule wants the product cut up."""

    columns: int = 8  # A panel has so many of the result's columns.
    rows: int = 4  # A strip has so many of its rows.
    strips: int = 1  # A block has so many.
    terms: int = 128  # A chunk of the sum has so many.


class MatrixProduct(Op, name="matrix_product"):
    """The sum of `c[n, g, i, j] * a[i, k] * b[n, g, k, j]`, and its derivative for the array that is the `result`. So
    each gradient is this operator again. The axes of `a` lie in that `order`, and it may lack the batch."""

    sizes: ClassVar = "batch", "groups", "rows", "columns"
    options: ClassVar = {"dtype": ("float32", "float64"), "order": ("gik", "nkgi"), "result": ("a", "b", "c")}
    meanings: ClassVar = {"i": "row", "j": "column", "k": "term"}

    groups: Dim
    rows: Dim
    columns: Dim
    terms: int
    order: str
    result: str = "c"

    @property
    def lengths(self) -> dict[str, Dim]:
        return dict(zip("ngijk", (*self.dims, self.terms)))

    @property
    def _arrays(self) -> list[Buffer]:
        orders = {"a": self.order, "b": "ngkj", "c": "ngij"}
        return [Buffer(name, self.dtype, {axis: self.lengths[axis] for axis in orders[name]}) for name in orders]

    @property
    def inputs(self) -> list[Buffer]:
        return [each for each in self._arrays if each.name != self.result]

    @property
    def results(self) -> list[Buffer]:
        return [each._replace(name="out") for each in self._arrays if each.name == self.result]

    @property
    def gradients(self) -> dict[str, Gradient]:
        ops = {each.name: self.replace(result=each.name) for each in self.inputs}
        return {
            name: Gradient(op, tuple("d_out" if each.name == self.result else each.name for each in op.inputs))
            for name, op in ops.items()
        }

    @property
    def products(self) -> Dim:
        return self.batch * self.groups * self.rows * self.columns * self.terms

    def check_fields(self) -> None:
        super().check_fields()
        if type(self.terms) is not int or min(self.groups, self.rows, self.columns, self.terms) < 1:
            raise ValueError(f"a matrix product needs positive sizes, got {self.lengths}")

    @property
    def roles(self) -> tuple[str, str, str]:
        """The axes that serve as the result's rows, as its columns, and as the terms."""
        rows, columns = (axis for axis in self.output.axes if axis in "ijk")
        (terms,) = set("ijk") - {rows, columns}
        return rows, columns, terms

    def define(self, *words: Any, blocking: Blocking | None = None) -> list[Array]:
        """A `panel` is a copy of some columns of one factor, for one chunk. The other stages are each strip's `parts`
        for a chunk, and their `sums`.

        The axis w runs over the panels and v over their columns, b over the blocks, r over their strips and u over a
        strip's rows, s over the chunks and t over their terms.
        """
        blocking = blocking or Blocking()
        rows, columns, terms = self.roles
        arrays = list(map(placeholder, self.inputs))
        with_rows, with_columns = sorted(arrays, key=lambda array: columns in array.axes)
        extent = {axis: long(size) for axis, size in self.lengths.items()}
        block_rows = blocking.strips * blocking.rows

        def count(axis: str, each: int) -> Dim:
            return (self.lengths[axis] + (each - 1)) // each

        def term_of(index: Index) -> Expr:
            return index["s"] * blocking.terms + index["t"]

        def copy(index: Index) -> Expr:
            at = {terms: term_of(index), columns: index["w"] * blocking.columns + index["v"]}
            return when([position < extent[axis] for axis, position in at.items()], with_columns[index | at])

        def first_row(index: Index) -> Expr:
            return index["b"] * block_rows + index["r"] * blocking.rows

        def part(index: Index) -> Expr:
            return when([first_row(index) < extent[rows]], parts[index])

        def product(index: Index) -> Expr:
            row = tirx.min(first_row(index) + index["u"], extent[rows] - 1)
            factor = with_rows[index | {rows: row, terms: term_of(index)}]
            return when([term_of(index) < extent[terms]], factor * panel[index])

        def element(index: Index) -> Expr:
            row, column = index[rows], index[columns]
            strip = {"b": row // block_rows, "r": row % block_rows // blocking.rows, "u": row % blocking.rows}
            return sums[index | strip | {"w": column // blocking.columns, "v": column % blocking.columns}]

        panels = {"n": self.batch, "g": self.groups, "w": count(columns, blocking.columns)}
        chunks = {"s": count(terms, blocking.terms)}
        tile = {"b": count(rows, block_rows), "r": blocking.strips, "u": blocking.rows, "v": blocking.columns}
        panel = stage("panel", panels | chunks | {"t": blocking.terms, "v": blocking.columns}, copy, Role.PADDED)
        parts = summed("parts", panels | chunks | tile, {"t": blocking.terms}, product)
        if "n" not in self.output.axes:
            chunks = {"n": panels.pop("n")} | chunks
        sums = summed("sums", panels | tile, chunks, part, role=Role.SUMS)
        return [*arrays, stage("out", self.output.axes, element)]
