"""A walk: a tile of rows meets the box of all the columns that any of them sees, a chunk at a time.

The rows are queries and the columns keys, or the other way round. The axis b runs over the tiles, j over a tile's rows,
m over its box's chunks, and p over a chunk's columns. Along an axis of the image, a tile keeps to one remainder by the
dilation, and positions are counted within that remainder.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...core.geometry import Dim
from ..parts.lazy_tvm import tirx
from ..parts.roles import Role
from ..parts.stages import Array, Expr, Index, Term, long, stage, when
from .neighbourhood import Neighbours
from .operands import raveled

MOST_SIDE = 64  # No tile is longer.
WORD_BITS = 31  # A place in a box is packed into so many.
EXACT_IN_FLOAT32 = 2**21  # A smaller number can be divided through a float32 reciprocal.


class Tiling(NamedTuple):
    """How a schedule wants the walks laid out."""

    sides: tuple[int, ...]  # A tile has so many rows along each axis.
    chunk: int = 8
    channel_step: int = 1  # The channels are padded with zeros to a multiple of this.
    in_one_pass: bool = False  # If so, a walk keeps nothing of a chunk, and copies leave the arrays' type as it is.
    most_sums: int = 2  # A walk has at most so many sums with channels.
    in_turn: bool = False  # If so, the tiles of a head take turns, and so may add to the same pixels.
    bias_tables: int = 1  # The images add to at most so many tables for the bias's gradient.


def longest_box(axis: Neighbours, side: int, size: Dim, of_keys: bool) -> int:
    """A bound on a box's length. Near the border, a key is seen by up to twice as many queries as a window has taps."""
    bound = axis.kernel + side + axis.stride - 2
    if of_keys:
        bound += axis.kernel + axis.stride
    return min(bound, -(-size // axis.dilation)) if type(size) is int else bound


class Walk:
    """The stages that say where a walk's rows and columns lie, and which pairs of them see each other.

    A column's place in its box is one word, with a field for each axis and a guard bit above each field. A row has two
    such words for its bounds. So one addition and one subtraction test a pair along all the axes.
    """

    def __init__(self, op: Any, name: str, tiling: Tiling, of_keys: bool) -> None:
        self.op = op
        self.name = name
        self.tiling = tiling
        self.of_keys = of_keys
        self.rank = len(tiling.sides)
        # A key's walk meets the queries of all the heads that share it, one head to a chunk.
        self.turns = op.sharing if of_keys else 1
        self.additional = 0 if of_keys else op.additional  # So many columns come before the box.
        self.heads = {"n": op.batch} | (op.key_heads if of_keys else op.query_heads)
        self.tiles = {"b": math.prod(self.counts)}
        self.rows = {"j": math.prod(tiling.sides)}
        most_chunks = (self.most_columns + (tiling.chunk - 1)) // tiling.chunk * self.turns
        self.columns = {"m": most_chunks, "p": tiling.chunk}

        axes = range(self.rank)
        self.tile = [self._of_box(f"tile{i}", functools.partial(self._tile, i)) for i in axes]
        self.start = [self._of_box(f"start{i}", functools.partial(self._start, i)) for i in axes]
        self.length = [self._of_box(f"length{i}", functools.partial(self._length, i)) for i in axes]
        self.chunks = self._of_box("chunks", self._chunks)
        self.row_pixels = self._of_rows("row_pixels", self._row_pixel)
        self.targets = self._of_rows("targets", self._target)
        self.above = self._of_rows("above", lambda index: (self._guards - self._bound(0, index)).astype("int32"))
        self.below = self._of_rows("below", lambda index: (self._guards + self._bound(1, index)).astype("int32"))
        self.pixels = self.of_columns("pixels", {}, self._pixel, Role.PIXEL_NUMBERS)
        self.places = self.of_columns("places", {}, self._place, Role.BOX_POSITIONS)

    # Stages

    def stage(self, name: str, axes: dict[str, Dim], element: Term, role: Role | None = None) -> Array:
        """The places of a box's columns take long to work out, and are read many times."""
        is_costly = role in (Role.PIXEL_NUMBERS, Role.BOX_POSITIONS)
        return stage(f"{self.name}_{name}", axes, element, role, walk=self.name, whole=is_costly)

    def made_by(self, make: Callable[..., Array], name: str, *arguments: Any, **attributes: Any) -> Array:
        """A reduction of any kind, with this walk's name."""
        return make(f"{self.name}_{name}", *arguments, walk=self.name, whole=True, **attributes)

    def _of_box(self, name: str, element: Term) -> Array:
        return self.stage(name, self.tiles, element)

    def _of_rows(self, name: str, element: Term) -> Array:
        return self.stage(name, self.tiles | self.rows, element)

    def of_columns(
        self, name: str, heads: dict[str, Dim], element: Term, role: Role | None, inner: dict[str, Dim] | None = None
    ) -> Array:
        """A stage with elements for each column, which only the chunks that exist have."""
        axes = heads | self.tiles | self.columns | (inner or {})
        return self.stage(name, axes, lambda index: when(self.has_chunk(index), element(index)), role)

    # What the other stages ask

    def has_chunk(self, index: Index) -> list[Expr]:
        is_the_only_one = type(self.columns["m"]) is int and self.columns["m"] == 1
        return [] if is_the_only_one else [index["m"] < self.chunks[index]]

    def sees(self, index: Index) -> Expr:
        place = self.places[index]
        guards = self._guards.astype("int32")
        in_window = tirx.EQ((place + self.above[index]) & (self.below[index] - place) & guards, guards)
        return tirx.any(in_window, place < 0) if self.additional else in_window

    def may_see_chunk(self, index: Index) -> Expr:
        """A quick test that holds if a row sees any of a chunk's columns. Their places rise."""
        guards = self._guards.astype("int32")
        first, last = (self.places[index | {"p": p}] for p in (0, self.tiling.chunk - 1))
        overlaps = tirx.min(last + self.above[index], self.below[index] - first) >= guards
        return tirx.any(overlaps, first < 0) if self.additional else overlaps

    def is_additional(self, index: Index) -> Expr:
        return self._number(index) < 0

    def query_head(self, index: Index) -> Index:
        """The index with the head of the queries in it."""
        return index | {"h": index["m"] % self.turns} if self.of_keys else index

    def distance(self, index: Index, i: int) -> Expr:
        """How far along an axis a column lies after its tile's first row."""
        return self.start[i][index] + self._in_box(index)[i] - self._first_row(i, index)

    def in_tile(self, index: Index, i: int) -> Expr:
        sides = self.tiling.sides
        return index["j"] // math.prod(sides[i + 1 :]) % sides[i]

    # Along one axis

    @property
    def size(self) -> Sequence[Dim]:
        """The size of the image that the rows lie in."""
        return self.op.size

    @property
    def dilations(self) -> list[int]:
        return [axis.dilation for axis in self.op.along]

    @property
    def counts(self) -> list[Dim]:
        """The tiles along each axis."""
        along = zip(self.size, self.tiling.sides, self.dilations)
        return [(size + (side * gap - 1)) // (side * gap) * gap for size, side, gap in along]

    @property
    def longest(self) -> list[Dim]:
        along = zip(self.op.along, self.tiling.sides, self.size)
        return [longest_box(axis, side, size, self.of_keys) for axis, side, size in along]

    @property
    def most_columns(self) -> Dim:
        return self.additional + math.prod(self.longest)

    def span(self, i: int, index: Index, row: Expr) -> tuple[Expr, Expr]:
        """The first and the last column that a row sees."""
        axis = self.op.along[i]
        return (axis.queries_of if self.of_keys else axis.keys_of)(row, self._last_row(i, index))

    def _tile(self, i: int, index: Index) -> Expr:
        counts = [tirx.max(long(count), long(1)) for count in self.counts]
        return tirx.truncmod(tirx.truncdiv(index["b"], math.prod(counts[i + 1 :], start=long(1))), counts[i])

    def _remainder(self, i: int, index: Index) -> Expr:
        return self.tile[i][index] % self.dilations[i]

    def _first_row(self, i: int, index: Index) -> Expr:
        return self.tile[i][index] // self.dilations[i] * self.tiling.sides[i]

    def _last_row(self, i: int, index: Index) -> Expr:
        """The last row that the image has."""
        return (long(self.size[i]) - 1 - self._remainder(i, index)) // self.dilations[i]

    def _row(self, i: int, index: Index, in_tile: Any) -> Expr:
        """A tile at the edge is filled with repeats."""
        return tirx.min(self._first_row(i, index) + in_tile, self._last_row(i, index))

    def _start(self, i: int, index: Index) -> Expr:
        return self.span(i, index, self._row(i, index, 0))[0]

    def _length(self, i: int, index: Index) -> Expr:
        return self.span(i, index, self._row(i, index, self.tiling.sides[i] - 1))[1] + 1 - self.start[i][index]

    # Along all the axes

    def _count(self, index: Index) -> Expr:
        return math.prod((length[index] for length in self.length), start=long(1))

    def _chunks(self, index: Index) -> Expr:
        return (self.additional + self._count(index) + (self.tiling.chunk - 1)) // self.tiling.chunk * self.turns

    def _numbered(self, index: Index, positions: Sequence[Expr]) -> Expr:
        along = enumerate(zip(positions, self.dilations))
        return raveled([position * gap + self._remainder(i, index) for i, (position, gap) in along], self.size)

    def _row_pixel(self, index: Index) -> Expr:
        return self._numbered(index, [self._row(i, index, self.in_tile(index, i)) for i in range(self.rank)])

    def _target(self, index: Index) -> Expr:
        """Where a row's results go. A repeat has -1."""
        rows = [self._first_row(i, index) + self.in_tile(index, i) for i in range(self.rank)]
        is_real = tirx.all(*(row <= self._last_row(i, index) for i, row in enumerate(rows)))
        return tirx.Select(is_real, self._row_pixel(index), long(-1))

    def _number(self, index: Index) -> Expr:
        """A column's number in its box. An additional key's is negative."""
        return index["m"] // self.turns * self.tiling.chunk + index["p"] - self.additional

    def _in_box(self, index: Index) -> list[Expr]:
        """A column's position in its box. The last chunk is filled with repeats."""
        rest = tirx.min(self._number(index), self._count(index) - 1)
        positions = []
        for length in reversed(self.length[1:]):
            quotient = self._divided(rest, length[index])
            positions.append(rest - quotient * length[index])
            rest = quotient
        return [rest, *reversed(positions)]

    def _divided(self, number: Expr, divisor: Expr) -> Expr:
        """No processor divides integers quickly, and a box's reciprocals serve all its columns."""
        real = "float32" if self.most_columns < EXACT_IN_FLOAT32 else "float64"
        reciprocal = tirx.const(1, real) / divisor.astype("int32").astype(real)
        half_step = reciprocal * tirx.const(0.5, real)  # With this, no rounding can cross a whole number.
        return (number.astype("int32").astype(real) * reciprocal + half_step).astype("int32").astype("int64")

    def _pixel(self, index: Index) -> Expr:
        """An additional key counts from the end of its array, as in Python."""
        pixel = self._numbered(index, [start[index] + x for start, x in zip(self.start, self._in_box(index))])
        return tirx.Select(self.is_additional(index), self._number(index), pixel) if self.additional else pixel

    # Packed places

    @property
    def _fields(self) -> list[int]:
        """How many values each axis's field can hold. The largest lies outside every box."""
        return [1 << length.bit_length() for length in self.longest]

    def _packed(self, positions: Sequence[Any]) -> Expr:
        return raveled(list(map(long, positions)), [2 * field for field in self._fields])

    @property
    def _guards(self) -> Expr:
        return self._packed(self._fields)

    def _bound(self, end: int, index: Index) -> Expr:
        spans = (self.span(i, index, self._row(i, index, self.in_tile(index, i))) for i in range(self.rank))
        return self._packed([span[end] - start[index] for span, start in zip(spans, self.start)])

    def _place(self, index: Index) -> Expr:
        """A repeat lies outside every window, and an additional key at -1."""
        number = self._number(index)
        outside = self._packed([field - 1 for field in self._fields])
        place = tirx.Select(number < self._count(index), self._packed(self._in_box(index)), outside)
        return (tirx.Select(number < 0, long(-1), place) if self.additional else place).astype("int32")


class AdditionalWalk(Walk):
    """The additional keys meet all the queries. Their places are all 0, as there is no window to test."""

    def __init__(self, op: Any, name: str, tiling: Tiling, of_keys: bool) -> None:
        super().__init__(op, name, tiling._replace(sides=(math.prod(tiling.sides),)), of_keys)

    @property
    def size(self) -> Sequence[Dim]:
        return [self.op.additional]

    @property
    def dilations(self) -> list[int]:
        return [1]

    @property
    def longest(self) -> list[Dim]:
        return [self.op.points]

    def span(self, i: int, index: Index, row: Expr) -> tuple[Expr, Expr]:
        return long(0), long(self.op.points) - 1

    @property
    def _fields(self) -> list[int]:
        return [2]

    def _bound(self, end: int, index: Index) -> Expr:
        return long(0)

    def _place(self, index: Index) -> Expr:
        return (self._number(index) >= self._count(index)).astype("int32")


def fits_a_word(along: Sequence[Neighbours]) -> bool:
    """Whether the places in these windows' boxes can be packed, for any tile."""
    lengths = (longest_box(axis, MOST_SIDE, None, of_keys=True) for axis in along)
    return sum(length.bit_length() + 1 for length in lengths) <= WORD_BITS
