"""The relative position bias of a walk's pairs, and its gradient.

A pair's step in the flat bias is a number of its column, less one of its row. So the bias is spread into a table with a
line for each column's number, along the axis r, and the rows side by side. A column then reads one line.
"""

import math

from ...core.op import Buffer
from ..parts.lazy_tvm import tirx
from ..parts.roles import Role
from ..parts.stages import Array, Expr, Index, Term, long, scattered, stage, summed, when, within
from .operands import raveled
from .walks import Walk

LOG2_E = 1 / math.log(2)


class WalkBias:
    def __init__(self, walk: Walk, bias: Array) -> None:
        self.walk = walk
        self.bias = bias
        self.steps = [2 * axis.kernel - 1 for axis in walk.op.along]
        self.farthest_row = int(raveled([long(side - 1) for side in walk.tiling.sides], self.steps))
        self.length = math.prod(self.steps) + self.farthest_row + 1  # A head has so many lines. Its last holds zeros.
        self.table_axes = {"g": walk.heads["g"], "r": walk.op.sharing * self.length} | walk.rows
        self.table = stage(f"{walk.name}_table", self.table_axes, self._spread, Role.BIAS_TABLE)
        self.heads = {"h": walk.heads["h"]} if "h" in walk.heads else {}
        self.lines = walk.of_columns("lines", self.heads, self._line, Role.BOX_POSITIONS)

    def _shift(self, index: Index) -> Expr:
        """A line's number, less the step that this row has in it."""
        walk = self.walk
        row = raveled([walk.in_tile(index, i) for i in range(walk.rank)], self.steps)
        return self.farthest_row - row if walk.of_keys else row

    def _spread(self, index: Index) -> Expr:
        has_heads = self.walk.op.sharing > 1
        head, line = (index["r"] // self.length, index["r"] % self.length) if has_heads else (0, index["r"])
        step = line - self._shift(index)
        bias = when([within(step, math.prod(self.steps))], self.bias[index | {"h": head, "r": step}])
        return bias * tirx.const(LOG2_E, str(bias.ty.dtype))

    def _line(self, index: Index) -> Expr:
        """A column that no row sees may have any line."""
        walk = self.walk
        sign = -1 if walk.of_keys else 1
        steps = [sign * walk.distance(index, i) + (axis.kernel - 1) for i, axis in enumerate(walk.op.along)]
        line = raveled(steps, self.steps) + (self.farthest_row if walk.of_keys else 0)
        zeros = long(self.length - 1)
        line = tirx.max(tirx.min(line, zeros), long(0))
        if walk.additional:
            line = tirx.Select(walk.is_additional(index), zeros, line)
        return line + walk.query_head(index).get("h", 0) * self.length

    def read(self, index: Index) -> Expr:
        return self.table[index | {"r": self.lines[index]}]

    def gradient(self, result: Buffer, changes: Term) -> Array:
        """The scores' gradients are added into a few such tables, which lie end to end. The images take those in
        rotation. Each step then collects its entries from the tables' sum."""
        walk = self.walk
        lines = self.table_axes["r"]
        count = tirx.min(long(walk.heads["n"]), long(walk.tiling.bias_tables))

        def needs(index: Index) -> list[Expr]:
            return [*walk.has_chunk(index), walk.sees(index), walk.targets[index] >= 0]

        def line(index: Index) -> Expr:
            return index["n"] % walk.tiling.bias_tables * lines + self.lines[index]

        def of_table(index: Index) -> Expr:
            return tables[index | {"r": index["s"] * lines + index["r"]}]

        over = {"n": walk.heads["n"]} | self.heads | walk.tiles | walk.columns
        axes = self.table_axes | {"r": count * lines}
        tables = walk.made_by(scattered, "tables", axes, over, {"r": line}, changes, needs, role=Role.BIAS_GRADIENTS)
        table = summed("bias_table_sums", self.table_axes, {"s": count}, of_table, role=Role.BIAS_SUMS, whole=True)

        def entry(index: Index) -> Expr:
            return table[index | {"r": index.get("h", 0) * self.length + index["r"] + self._shift(index)}]

        return summed(result.name, result.axes, walk.rows, entry, role=Role.BIAS_SUMS)
