"""Index arithmetic on all the lanes of a vector at once, keeping the distances between lanes as constants."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tvmpatch.lowering.nests import integer

Expr = Any
# A lane's index is a symbolic base, by its number in an `Algebra` (0 for none), plus a constant.
Lane = tuple[int, int]
# One per lane, or a single one that all lanes share.
Lanes = tuple[Lane, ...]

OPERATIONS: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: min,
    tirx.Max: max,
}


def constant(*values: int) -> Lanes:
    return tuple((0, value) for value in values)


def stretch(lanes: Lanes, width: int) -> Lanes:
    return lanes * width if len(lanes) == 1 else lanes


def is_dense(lanes: Lanes, width: int) -> bool:
    return len(lanes) == width and all(lane == (lanes[0][0], lanes[0][1] + i) for i, lane in enumerate(lanes))


def shuffle(vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
    copies = -(-len(picks) // sum(vector.ty.dtype.lanes for vector in vectors))  # TVM will not let a shuffle lengthen.
    return tirx.Shuffle(list(vectors) * copies, [integer(pick, "int32") for pick in picks])


def constants(values: Sequence[int], dtype: str) -> Expr:
    return shuffle([integer(value, dtype) for value in values], range(len(values)))


def by_base(lanes: Lanes) -> dict[int, list[int]]:
    """The distinct offsets from each base, rising."""
    groups: dict[int, list[int]] = {}
    for base, offset in sorted(set(lanes)):
        groups.setdefault(base, []).append(offset)
    return groups


class Algebra:
    """Numbers each distinct symbolic base, so that lanes with the same base can be told to be near each other."""

    def __init__(self) -> None:
        self._bases: list[Expr] = [integer(0)]
        self._numbers: dict[Any, int] = {}
        self.divisors: dict[int, int] = {0: 0}  # Some bases are known to be multiples of these numbers.
        self.late: set[int] = set()  # These bases may have no value until a step of the vectors is under way.

    def symbol(self, expr: Expr) -> Lanes:
        return ((self._number(expr.__chandle__(), lambda: expr), 0),)

    def counter(self, variable: Expr) -> Lanes:
        """The lanes of the counter of a loop that lies inside the vectors."""
        self.late.add(self.symbol(variable)[0][0])
        return self.symbol(variable)

    def entry(self, table: Expr, address: Lane) -> Lanes:
        """An entry of a table that all the lanes read. They may all be off, so the address is kept inside the table."""
        inside = tirx.max(tirx.min(self.scalar(address), table.ty.shape[0].astype("int64") - 1), integer(0))
        index = inside if table.scope() == "global" else self.scalar(address)  # A tile is whole.
        base = self._number((table.__chandle__(), address), lambda: tirx.BufferLoad(table, [index]))
        self.late.add(base)
        return ((base, 0),)

    def scalar(self, lane: Lane) -> Expr:
        base, offset = lane
        return self._bases[base] + integer(offset)

    def vector(self, lanes: Lanes, width: int) -> Expr:
        lanes = stretch(lanes, width)
        bases = list(by_base(lanes))
        spread = shuffle([self._bases[base] for base in bases], [bases.index(base) for base, _ in lanes])
        return spread + constants([offset for _, offset in lanes], "int64")

    def extreme(self, pick: Callable[[Expr, Expr], Expr], lanes: Lanes) -> Expr:
        """The least or the greatest of the lanes."""
        ends = {
            (base, offset): None for base, offsets in by_base(lanes).items() for offset in (offsets[0], offsets[-1])
        }
        return functools.reduce(pick, map(self.scalar, ends))

    def apply(self, node: type, left: Lanes, right: Lanes) -> Lanes:
        width = max(len(left), len(right))
        lanes = tuple(self._apply(node, a, b) for a, b in zip(stretch(left, width), stretch(right, width)))
        return lanes[:1] if len(set(lanes)) == 1 else lanes

    def _apply(self, node: type, a: Lane, b: Lane) -> Lane:
        if not a[0] and not b[0]:
            return 0, OPERATIONS[node](a[1], b[1])
        if node in (tirx.Add, tirx.Sub):
            base = self._opaque(node, (a[0], 0), (b[0], 0)) if b[0] else a[0]
            return base, OPERATIONS[node](a[1], b[1])
        if node is tirx.Mul and not (a[0] and b[0]):
            (base, offset), factor = (a, b[1]) if a[0] else (b, a[1])
            return (self._opaque(node, (base, 0), (0, factor)), offset * factor) if factor else (0, 0)
        if node in (tirx.FloorDiv, tirx.FloorMod) and not b[0]:
            whole, rest = divmod(a[1], b[1])
            return self._opaque(node, (a[0], rest), b), whole if node is tirx.FloorDiv else 0
        return self._opaque(node, a, b), 0

    def _opaque(self, node: type, a: Lane, b: Lane) -> int:
        number = self._number((node, a, b), lambda: node(self.scalar(a), self.scalar(b)))
        if a[0] in self.late or b[0] in self.late or (b[0] and node in (tirx.FloorDiv, tirx.FloorMod)):
            self.late.add(number)
        left, right = (math.gcd(self.divisors.get(base, 1), offset) for base, offset in (a, b))
        if node in (tirx.Add, tirx.Sub, tirx.Mul):
            self.divisors[number] = left * right if node is tirx.Mul else math.gcd(left, right)
        return number

    def _number(self, key: Any, build: Callable[[], Expr]) -> int:
        if key not in self._numbers:
            self._bases.append(build())
            self._numbers[key] = len(self._bases) - 1
        return self._numbers[key]
