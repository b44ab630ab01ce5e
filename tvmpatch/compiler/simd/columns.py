"""Transposing a square of vectors in registers."""

from tvm import tirx

from ..nests import integer
from .lanes import Expr, Lanes, shuffle


class Columns:
    """Reads columns of a private buffer by halving its rows. Neighbouring columns share most of those shuffles, so each
    is computed once, by a statement in `bindings`; left to LLVM, they would be specialised before they were merged."""

    def __init__(self) -> None:
        self.bindings: list[tirx.Stmt] = []
        self._known: dict[tuple[int, ...], Expr] = {}

    def read(self, buffer: Expr, addresses: Lanes) -> Expr | None:
        """None unless the addresses are a column of a square."""
        width, (_, first) = len(addresses), addresses[0]
        if width < 4 or addresses != tuple((0, first + width * i) for i in range(width)):
            return None

        def part(start: int, rows: int, column: int) -> Expr:
            """Every `rows`-th element, from `column`, of that many rows."""
            if rows == 1:
                return tirx.BufferLoad(buffer, [tirx.Ramp(integer(start), integer(1), width)])
            if (key := (buffer.__chandle__(), width, start, rows, column)) not in self._known:
                half = rows // 2
                halves = [part(at, half, column % half) for at in (start, start + half * width)]
                value = shuffle(halves, range(column // half, 2 * width, 2))
                self._known[key] = tirx.Var("rows", value.ty)
                self.bindings.append(tirx.Bind(self._known[key], value))
            return self._known[key]

        return part(first - first % width, width, first % width)
