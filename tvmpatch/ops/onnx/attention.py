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
from .values import Value, are_known

SIDES = {1: 32, 2: 8, 3: 4}  # By the number of axes, a tile has about so many queries along each.


class _Line(NamedTuple):
    """The tiles along one axis."""

    queries: Value  # These are their positions. A last tile is filled with repeats.
    keys: Value
    is_seen: Value  # It tells whether a tile's query sees a key of its box.
    tiles: Value  # This and `places` tell where each position's own query lies.
    places: Value


def attention(op: Any, value: Value, query: Value, key: Value) -> Value:
    lines = [_line(query, i, axis, size, SIDES[op.rank]) for i, (axis, size) in enumerate(zip(op.along, op.size))]
    tiles, sides, boxes = ([f"{letter}{i}" for i in range(op.rank)] for letter in "bjl")
    queries = _numbered([line.queries for line in lines], op.size, [tiles, sides])
    keys = _numbered([line.keys for line in lines], op.size, [tiles, boxes])
    is_seen = _grouped(functools.reduce(Value.__and__, (line.is_seen for line in lines)), [tiles, sides, boxes])

    def rows(x: Value) -> Value:
        pixels = {"n": op.batch, "p": op.points, "g": op.groups, "c": op.channels}
        return x.cast(real_type(op.dtype)).reshape(pixels).arrange("ngpc")

    own = (rows(query) * float(op.scale)).take("p", queries)
    scores = own.times(rows(key).take("p", keys).arrange(["n", "g", "b0", "c", "l0"]))
    mixed = scores.where(is_seen, -math.inf).softmax("l0").times(rows(value).take("p", keys))

    extents = [line.queries.axes[name] for names in (tiles, sides) for line, name in zip(lines, names)]
    places = [*(line.tiles for line in lines), *(line.places for line in lines)]
    homes = _numbered(places, extents, [list(op.pixels)])
    return mixed.merged("b0", "j0").take("b0", homes).renamed("x0", "q")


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
    keys = first_key(start.least(last) * axis.dilation + phase) + box

    first = first_key(queries)
    is_seen = (keys > first - 1) & (keys < first + axis.kernel * axis.dilation)
    if axis.causal:
        is_seen = is_seen & (keys > -1) & (keys < queries.value + 1)
    x = _Whole(like.count(f"x{i}", 0, size))
    tiles = x // axis.dilation // side * axis.dilation + x % axis.dilation
    places = x // axis.dilation % side
    return _Line(queries.value, source(keys, size, "replicate"), is_seen, tiles.value, places.value)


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
