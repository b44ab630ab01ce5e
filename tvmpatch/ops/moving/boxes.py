"""A lookup as dense matrix products.

Neighbouring queries of a smooth flow have windows that nearly coincide. So a square tile of queries is multiplied by
the box of pixels that holds all their windows, and the products that fall in a window are kept. That wastes over half
of them, but reads each pixel once for the whole tile. A wild flow makes the box the whole image, as with all pairs.

The axis b runs over the tiles, m over a box's chunks of pixels, and p over a chunk.
"""

import functools
import math
from typing import Any

from ...core.geometry import Dim
from ..parts.lazy_tvm import tirx
from ..parts.numerics import narrow
from ..parts.roles import Role
from ..parts.stages import Array, Expr, Index, Term, greatest, long, scattered, stage, summed, when, within
from .interpolation import Points
from .operands import Operands

SIDE = 8  # A tile is a square of so many queries by so many.
TILE = SIDE * SIDE
TOP, LEFT, WIDTH, PIXELS, CHUNKS = range(5)  # The stage `box` holds these numbers.


class TiledOperands(Operands):
    """The operands with their queries numbered tile by tile. A tile at an edge is filled with repeats."""

    def __init__(self, op: Any) -> None:
        super().__init__(op, channels_inner=True, flat=True)
        self.grid = op.query_grid
        down, self.across = ((extent + (SIDE - 1)) // SIDE for extent in self.grid)
        self.tiles = down * self.across
        self.queries = self.tiles * TILE

    def _place(self, q: Expr) -> tuple[Expr, Expr]:
        tile = q // TILE
        across = tirx.max(long(self.across), long(1))
        return tile // across * SIDE + q % TILE // SIDE, tile % across * SIDE + q % SIDE

    def is_real(self, index: Index) -> list[Expr]:
        return [x < long(extent) for x, extent in zip(self._place(index["q"]), self.grid)]

    def in_arrays(self, index: Index) -> Index:
        y, x = (tirx.min(x, long(extent) - 1) for x, extent in zip(self._place(index["q"]), self.grid))
        return index | {"q": y * self.grid[1] + x}

    def out(self, element: Term, number: int = 0) -> Array:
        """The result, with the axes q0 and q1 for its queries."""
        axes = {name: extent for name, extent in self.output.axes.items() if name != "q"}

        def of_query(index: Index) -> Expr:
            y, x = index["q0"], index["q1"]
            q = (y // SIDE * self.across + x // SIDE) * TILE + y % SIDE * SIDE + x % SIDE
            return narrow(element(index | {"q": q}), self.output.dtype)

        return stage("out", axes | {"q0": self.grid[0], "q1": self.grid[1]}, of_query)


class Boxes:
    """The box of each tile of queries.

    Its stages are the windows' `bounds` and the `box`. For each pixel of that, `cell0`, `cell1` and `cells` hold its
    row, its column, and its place in the image or -1. Then come a query's `own` channels, and those of the pixels
    `under` a box.
    """

    def __init__(self, op: Any, operands: TiledOperands, points: Points, chunk: int) -> None:
        self.op = op
        self.operands = operands
        self.points = points
        self.tiles: dict[str, Dim] = {"n": op.batch, **op.levels_axis, "b": operands.tiles}
        self.pixels: dict[str, Dim] = {"m": (math.prod(op.size) + (chunk - 1)) // chunk, "p": chunk}
        self.channels = {"c": op.channels}
        bounds = greatest("bounds", self.tiles | {"e": 4}, {"j": TILE}, self._bound)
        self.box = stage("box", self.tiles | {"e": 5}, functools.partial(self._box, bounds, chunk))
        axes = self.tiles | self.pixels
        self.cell = [stage(f"cell{i}", axes, functools.partial(self._cell, i), Role.BOX_POSITIONS) for i in range(2)]
        self.cells = stage("cells", axes, self._place, Role.PIXEL_NUMBERS)

    def _start(self, index: Index, i: int) -> Expr:
        """Where a query's window starts."""
        return self.points.corners[i][index] + self.op.shifts[i][0]

    def _bound(self, index: Index) -> Expr:
        """The window's ends, and its starts negated. One that misses the image is left out. No GPU holds an image
        of 32 channels whose side needs more than 32 bits."""
        index = index | {"q": index["b"] * TILE + index["j"]}
        op = self.op
        starts = [self._start(index, i) for i in range(2)]
        ends = [start + taps for start, taps in zip(starts, op.taps.values())]
        meets = [tirx.all(ends[i] > 0, starts[i] < op.extent(self.operands, index, i)) for i in range(2)]
        bound = _chosen(index["e"], [-starts[0], -starts[1], *ends])
        return tirx.Select(tirx.all(*meets), bound, -long(op.margin)).astype("int32")

    def _box(self, bounds: Array, chunk: int, index: Index) -> Expr:
        def bound(e: int) -> Expr:
            return bounds[index | {"e": e}].astype("int64")

        top, left = (tirx.max(-bound(i), long(0)) for i in range(2))
        bottom, right = (tirx.min(bound(2 + i), long(self.op.extent(self.operands, index, i))) for i in range(2))
        height = tirx.max(bottom - top, long(0))
        width = tirx.max(right - left, long(1))
        return _chosen(index["e"], [top, left, width, height * width, (height * width + (chunk - 1)) // chunk])

    def _cell(self, i: int, index: Index) -> Expr:
        number = index["m"] * self.pixels["p"] + index["p"]
        width = self.box[index | {"e": WIDTH}]
        within_box = tirx.truncmod(number, width) if i else tirx.truncdiv(number, width)
        return self.box[index | {"e": (TOP, LEFT)[i]}] + within_box

    def _place(self, index: Index) -> Expr:
        place = self.op.pixel_index(self.operands, index, [self._cell(i, index) for i in range(2)])["x0"]
        exists = index["m"] * self.pixels["p"] + index["p"] < self.box[index | {"e": PIXELS}]
        return tirx.Select(exists, place, long(-1))

    def _tap(self, index: Index, i: int) -> Expr:
        """Which of a query's taps a pixel of its box is, along one axis."""
        return self.cell[i][_in_tile(index)] - self._start(index, i)

    def _has_chunk(self, index: Index) -> Expr:
        return index["m"] < self.box[index | {"e": CHUNKS}]

    def _own(self) -> Array:
        axes = {"n": self.op.batch, "g": self.op.groups, "q": self.operands.queries} | self.channels
        return stage("own", axes, lambda index: self.operands.read("a")(self.operands.in_arrays(index)))

    def _under(self) -> Array:
        def pixel(index: Index) -> Expr:
            return when([self.cells[index] >= 0], self.operands.read("b")(index | {"x0": self.cells[index]}))

        return stage("under", {"g": self.op.groups} | self.tiles | self.pixels | self.channels, pixel)

    def dots(self) -> Term:
        """The dot product at each tap. The stage `products` has them all, and `dots` keeps those that lie in a
        window."""
        own = self._own()
        under = self._under()
        op = self.op
        axes = self.operands.per_query(op.levels_axis) | self.pixels
        products = summed("products", axes, self.channels, lambda index: own[index] * under[_in_tile(index)])

        def needs(index: Index) -> list[Expr]:
            return [self._has_chunk(_in_tile(index)), self.cells[_in_tile(index)] >= 0]

        taps = {name: functools.partial(self._tap, i=i) for i, name in enumerate(op.taps)}
        axes = self.operands.per_query(op.levels_axis | op.taps)
        return scattered("dots", axes, self.pixels, taps, products.__getitem__, needs).__getitem__

    def spread(self, weight: Term) -> Array:
        """An image's gradient. The stages are `dense`, the taps' weights at the pixels of the box; and its `products`
        with the other image. As in any dense product, a NaN in that image spreads through a weight of 0."""
        op, operands = self.op, self.operands

        def at_pixel(index: Index) -> Expr:
            taps = {name: self._tap(index, i) for i, name in enumerate(op.taps)}
            return when(list(map(within, taps.values(), op.taps.values())), weight(index | taps))

        dense = stage("dense", operands.per_query(op.levels_axis) | self.pixels, at_pixel)
        return self._to_queries(dense) if op.result == "a" else self._to_pixels(dense)

    def _to_queries(self, dense: Array) -> Array:
        """Multiply `dense` by the pixels under each box, and add the products to their queries."""
        under = self._under()
        operands = self.operands

        def term(index: Index) -> Expr:
            return when([self._has_chunk(_in_tile(index))], dense[index] * under[_in_tile(index)])

        per_channel = operands.per_query(self.op.levels_axis) | self.channels
        products = summed("products", per_channel, self.pixels, term, sparse=True)
        axes = {"x0" if name == "q" else name: extent for name, extent in operands.output.axes.items()}
        over = self.op.levels_axis | {"q": operands.queries}
        places = {"x0": lambda index: operands.in_arrays(index)["q"]}
        return scattered("out", axes, over, places, products.__getitem__, operands.is_real)

    def _to_pixels(self, dense: Array) -> Array:
        own = self._own()

        def term(index: Index) -> Expr:
            query = index | {"q": index["b"] * TILE + index["j"]}
            return dense[query] * own[query]

        products = summed(
            "products", {"g": self.op.groups} | self.tiles | self.pixels | self.channels, {"j": TILE}, term
        )
        over = self.op.levels_axis | {"b": self.operands.tiles} | self.pixels
        places = {"x0": self.cells.__getitem__}
        return scattered(
            "out", self.operands.output.axes, over, places, products.__getitem__, lambda at: [self._has_chunk(at)]
        )


def _in_tile(index: Index) -> Index:
    return index | {"b": index["q"] // TILE}


def _chosen(number: Expr, values: list[Expr]) -> Expr:
    chosen = values[-1]
    for i, value in reversed(list(enumerate(values[:-1]))):
        chosen = tirx.Select(number <= i, value, chosen)
    return chosen
