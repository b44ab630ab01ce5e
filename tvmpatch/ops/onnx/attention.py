"""Neighbourhood attention by tiles. A tile of queries attends to the box of all their keys, under a mask.

Along an axis, a tile has neighbouring queries of one remainder by the dilation. The axis bi runs over the tiles, ji
over a tile's queries, and li over its box.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.dtypes import real_type
from ...core.geometry import Dim
from .patches import source
from .values import Value, are_known, join

SIDES = {1: 32, 2: 8, 3: 4}  # By the number of axes, a tile has about so many queries along each.


class _Line(NamedTuple):
    """The tiles along one axis."""

    queries: Value  # These are their positions. A last tile is filled with repeats.
    keys: Value
    is_seen: Value  # It tells whether a tile's query sees a key of its box.
    taps: Value  # If it does, this tells which of its taps that is.
    distances: Value  # And this tells where along the bias's axis that pair lies.
    # The rest have an element for each position. They tell where its query lies, and its first key in that tile's box.
    tiles: Value
    places: Value
    starts: Value
    steps: Value  # This is the first key's distance from the query, in steps of the dilation.


class _Tiles:
    """The tiles along all the axes. In its values, b0, j0 and l0 each stand for all the axes of that letter."""

    def __init__(self, op: Any, like: Value) -> None:
        self.op = op
        axes = enumerate(zip(op.along, op.size))
        self.lines = [_line(like, i, axis, size, SIDES[op.rank]) for i, (axis, size) in axes]
        self.tiles, self.sides, self.boxes = ([f"{letter}{i}" for i in range(op.rank)] for letter in "bjl")

    def each(self, field: str) -> list[Value]:
        """That field of every axis's `_Line`."""
        return [getattr(line, field) for line in self.lines]

    def extents(self, names: list[str]) -> list[Dim]:
        return [line.is_seen.axes[name] for line, name in zip(self.lines, names)]

    def under(self, x: Value) -> Value:
        """The pixels of each tile's box."""
        return self._rows(x).take("p", _numbered(self.each("keys"), self.op.size, [self.tiles, self.boxes]))

    def products(self, query: Value, key: Value, additional: Value | None = None) -> Value:
        """The additional keys' products follow those of the box."""
        own = self._rows(query).take("p", _numbered(self.each("queries"), self.op.size, [self.tiles, self.sides]))
        return own.times(_transposed(self._with(self.under(key), additional)))

    def _with(self, columns: Value, additional: Value | None) -> Value:
        if additional is None:
            return columns
        more = self._rows(additional).renamed("p", "l0")
        return join([columns, more.expand(columns.axes | {"l0": more.axes["l0"]})], "l0")

    def biases(self, bias: Value) -> Value:
        """The bias of each pair. One that is not seen gets any."""
        steps = [2 * axis.kernel - 1 for axis in self.op.along]
        return bias.take("r", _numbered(self.each("distances"), steps, [self.tiles, self.sides, self.boxes]))

    @property
    def is_seen(self) -> Value:
        return _grouped(functools.reduce(Value.__and__, self.each("is_seen")), [self.tiles, self.sides, self.boxes])

    def mixed(self, weights: Value, value: Value, additional: Value | None = None) -> Value:
        """The weighted sums of each box's values."""
        return self.in_order(weights.times(self._with(self.under(value), additional)))

    def in_order(self, x: Value) -> Value:
        """The tiles' queries in their own order again."""
        extents = [*self.extents(self.tiles), *self.extents(self.sides)]
        homes = _numbered([*self.each("tiles"), *self.each("places")], extents, [list(self.op.pixels)])
        return x.merged("b0", "j0").take("b0", homes).renamed("x0", "q")

    def _rows(self, x: Value) -> Value:
        """If heads share their keys, those have an axis h of one element."""
        heads = "ngh" if getattr(self.op, "sharing", 1) > 1 else "ng"
        first, *others = (name for name in x.axes if name not in "nghc")
        return x.cast(real_type(self.op.dtype)).merged(first, *others).renamed(first, "p").arrange([*heads, "p", "c"])


def _transposed(x: Value) -> Value:
    *leading, rows, columns = x.axes
    return x.arrange([*leading, columns, rows])


def attention(op: Any, *inputs: Value) -> list[Value]:
    given = {buffer.name: x for buffer, x in zip(op.inputs, inputs)}
    tiles = _Tiles(op, given["query"])
    query = given["query"].cast(real_type(op.dtype)) * float(op.scale)
    scores = tiles.products(query, given["key"], given.get("additional_key"))
    is_seen = tiles.is_seen
    after_box = {"l0": (0, op.additional)}
    if op.biased:
        scores = scores + tiles.biases(given["bias"]).pad(after_box)
    if op.additional:  # Runtimes cannot pad booleans.
        is_seen = is_seen.cast("int32").pad(after_box, 1).cast("bool")
    scores = scores.where(is_seen, -math.inf)
    mixed = tiles.mixed(scores.softmax("l0"), given["value"], given.get("additional_value"))
    return [mixed, tiles.in_order(scores.log_sum_exp("l0"))] if op.with_lse else [mixed]


def scores(op: Any, query: Value, key: Value, *bias: Value) -> Value:
    """Each query's scores are picked out of its tile's products."""
    tiles = _Tiles(op, query)
    taps = [query.count(name, 0, count) for name, count in op.taps.items()]
    groups = [list(op.pixels), list(op.taps)]
    places = [*tiles.each("tiles"), *tiles.each("places"), *map(Value.__add__, tiles.each("starts"), taps)]
    extents = [extent for names in (tiles.tiles, tiles.sides, tiles.boxes) for extent in tiles.extents(names)]
    found = tiles.products(query, key).merged("b0", "j0", "l0").take("b0", _numbered(places, extents, groups))
    for table in bias:
        _, *names = table.axes
        steps = [first + tap + (count - 1) for first, tap, count in zip(tiles.each("steps"), taps, op.taps.values())]
        found = found + table.merged(*names).take("r0", _numbered(steps, [table.axes[n] for n in names], groups))
    return found.reshape(op.output.axes)


def mixed(op: Any, weights: Value, value: Value) -> Value:
    """Each query's weights are spread over its tile's box."""
    tiles = _Tiles(op, value)
    extents = [*op.size, *op.taps.values()]
    places = _numbered([*tiles.each("queries"), *tiles.each("taps")], extents, [tiles.tiles, tiles.sides, tiles.boxes])
    spread = weights.cast(real_type(op.dtype)).merged("q", *op.taps).take("q", places)
    return tiles.mixed(spread.where(tiles.is_seen, 0), value)


def _line(like: Value, i: int, axis: Any, size: Dim, side: int) -> _Line:
    longest = (size + (axis.dilation - 1)) // axis.dilation  # No remainder has more positions.
    if are_known(size):
        side = min(side, longest)
    side = -(-side // axis.stride) * axis.stride  # Queries that share a window share a tile.
    extent = _Whole(like.size(size))

    def first_key(x: _Whole) -> Value:
        return axis.first(x, extent, _Whole.least, _Whole.most).value

    tile = _Whole(like.count(f"b{i}", 0, (longest + (side - 1)) // side * axis.dilation))
    phase = tile % axis.dilation
    start = tile // axis.dilation * side
    last = (extent - 1 - phase) // axis.dilation
    queries = (start + like.count(f"j{i}", 0, side)).least(last) * axis.dilation + phase
    box = like.count(f"l{i}", 0, side - axis.stride + axis.kernel) * axis.dilation
    box_start = first_key(start.least(last) * axis.dilation + phase)
    keys = box_start + box

    first = first_key(queries)
    is_seen = (keys > first - 1) & (keys < first + axis.kernel * axis.dilation)
    if axis.causal:
        is_seen = is_seen & (keys > -1) & (keys < queries.value + 1)
    taps = source((keys - first) / axis.dilation, axis.kernel, "replicate")
    distances = source((keys - queries.value) / axis.dilation + (axis.kernel - 1), 2 * axis.kernel - 1, "replicate")

    x = _Whole(like.count(f"x{i}", 0, size))
    tiles = (x // axis.dilation // side * axis.dilation + x % axis.dilation).value
    places = x // axis.dilation % side
    starts = (first_key(x) - box_start.take(f"b{i}", tiles)) / axis.dilation
    steps = (first_key(x) - x.value) / axis.dilation
    pixels = source(keys, size, "replicate")
    return _Line(queries.value, pixels, is_seen, taps, distances, tiles, places.value, starts, steps)


def _numbered(positions: Sequence[Value], size: Sequence[Dim], groups: list[list[str]]) -> Value:
    """The numbers of those positions in an array of that size, row by row."""
    number = positions[0]
    for position, extent in zip(positions[1:], size[1:]):
        number = number * number.size(extent) + position
    return _grouped(number, groups)


def _grouped(x: Value, groups: list[list[str]]) -> Value:
    """Each group of axes becomes one, under the name of its first."""
    x = x.arrange(name for names in groups for name in names)
    for names in groups:
        x = x.merged(*names)
    return x


class _Whole:
    """Integers that are not negative where they are divided, with Python's operators."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def _with(kind: Any) -> Any:
        return lambda self, other: _Whole(self.value.apply(kind, getattr(other, "value", other)))

    __add__, __sub__, __mul__, __floordiv__, __mod__, least, most = map(
        _with, ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
    )
