"""A correlation and its gradients as dense matrix products.

A run of 16 pixels of one row is multiplied by all the pixels in reach in a row of the other image. The costs are a band
of that product. For a gradient, the weights are laid out as that band. Half or more of the terms are wasted, which a
tensor core can afford.

A tile is a few rows that lie a step apart, so that they meet the same rows of the other image. The axis b runs over the
tiles, w over a tile's runs, j over a run's pixels, m over the other image's rows, and p over a run's reach.
"""

import math
from typing import Any, NamedTuple

from ...core.dtypes import DTYPES
from .numerics import narrow, widen
from .roles import Role
from .shifts import normalized, reach
from .stages import Array, Expr, Index, long, placeholder, scattered, stage, summed, when, within

RUN = 16  # A run has so many pixels, and its reach and the channels are multiples of that.
ALIGNED = 8  # A copy of a row starts at a multiple of so many pixels.


class Tile(NamedTuple):
    rows: int
    runs: int  # Each row has so many.


ONE_RUN = Tile(1, 1)


def has_bands(op: Any) -> bool:
    """Whether it multiplies single pixels of a half type, with a result for each pixel of a 2-D image of known size."""
    is_plain = op.metric == "dot" and not op.fill and not op.channels_last and DTYPES[op.dtype].kind == "float"
    if not (is_plain and DTYPES[op.dtype].size == 2 and len(op.axes) == 2):
        return False
    if not all(type(dim) is int for dim in op.dims[1:]) or op.channels // op.groups % RUN or not op.channels:
        return False
    return all(
        axis.kernel == axis.stride == 1 <= axis.step and (axis.windows, axis.before) == (axis.size, 0)
        for axis in op.axes
    )


def pixels_in_reach(op: Any) -> int:
    across = op.axes[1]
    lowest, width = _shifts(op, across)
    return -(-(lowest % ALIGNED + width + RUN) // RUN) * RUN


def vector_of(op: Any) -> int:
    """So many pixels of a row can move at once."""
    return math.gcd(ALIGNED, op.axes[1].size)


def _shifts(op: Any, axis: Any) -> tuple[int, int]:
    """The lowest shift, and how far above it the highest is. A transposed `aggregate` shifts the other way."""
    sign = -1 if getattr(op, "transposed", False) else 1
    return reach(sign * axis.first, sign * axis.step, axis.shifts)


class _Bands:
    """Where the tiles lie, and the stages that both operators have: `meets`, and `under`, a row of the other image."""

    def __init__(self, op: Any, tile: Tile, other: Array) -> None:
        self.op = op
        self.tile = tile
        self.down, self.across = op.axes
        self.is_transposed = getattr(op, "transposed", False)
        self.tiles_across = -(-self.across.size // (tile.runs * RUN))
        tiles_down = -(-self.down.size // (tile.rows * self.down.step)) * self.down.step
        self.tiles = {"n": op.batch, "g": op.groups, "b": tiles_down * self.tiles_across}
        self.runs = {"w": tile.rows * tile.runs}
        self.steps = {"m": tile.rows + self.down.shifts - 1}
        self.channels = {"c": op.channels // op.groups}
        self.reach = {"p": pixels_in_reach(op)}
        self.pixels = {"j": RUN}

        def under(index: Index) -> Expr:
            return self.read(other, index, self.other_row(index), self.reach_start(index | {"w": 0}) + index["u"])

        def meets(index: Index) -> Expr:
            return within(self.shift_down(index), self.down.shifts).astype("int32")

        length = {"u": (tile.runs - 1) * RUN + self.reach["p"]}
        self.under = stage("under", self.tiles | self.steps | self.channels | length, under, Role.COLUMN_COPY)
        self.meets = stage("meets", self.runs | self.steps | self.pixels, meets, Role.CHUNK_TEST)

    def row(self, index: Index) -> Expr:
        step = self.down.step
        tile = index["b"] // self.tiles_across
        return (tile // step * self.tile.rows + index["w"] // self.tile.runs) * step + tile % step

    def run_start(self, index: Index) -> Expr:
        return (index["b"] % self.tiles_across * self.tile.runs + index["w"] % self.tile.runs) * RUN

    def other_row(self, index: Index) -> Expr:
        return self.row(index | {"w": 0}) + _shifts(self.op, self.down)[0] + index["m"] * self.down.step

    def reach_start(self, index: Index) -> Expr:
        return self.run_start(index) + _shifts(self.op, self.across)[0] // ALIGNED * ALIGNED

    def _numbered(self, steps: Expr, count: int) -> Expr:
        """The number of the shift that lies so many steps above the lowest."""
        return count - 1 - steps if self.is_transposed else steps

    def shift_down(self, index: Index) -> Expr:
        return self._numbered(index["m"] - index["w"] // self.tile.runs, self.down.shifts)

    def _above_lowest(self, index: Index) -> Expr:
        return index["p"] - index["j"] - _shifts(self.op, self.across)[0] % ALIGNED

    def shift_across(self, index: Index) -> Expr:
        return self._numbered(self._above_lowest(index) // self.across.step, self.across.shifts)

    def in_band(self, index: Index) -> list[Expr]:
        on_a_step = [self._above_lowest(index) % self.across.step <= 0] if self.across.step > 1 else []
        return [self.meets[index] > 0, within(self.shift_across(index), self.across.shifts), *on_a_step]

    def inside(self, y: Expr, x: Expr) -> list[Expr]:
        return [within(y, self.down.size), within(x, self.across.size)]

    def read(self, image: Array, index: Index, y: Expr, x: Expr) -> Expr:
        channel = index["g"] * self.channels["c"] + index["c"]
        return when(self.inside(y, x), image[index | {"c": channel, "x0": y, "x1": x}])

    def times_under(self, index: Index, factor: Array) -> Expr:
        other = self.under[index | {"u": index["w"] % self.tile.runs * RUN + index["p"]}]
        return widen(factor[index], self.op.dtype, "float32") * widen(other, self.op.dtype, "float32")

    def finished(self, total: Expr) -> Expr:
        return narrow(normalized(self.op, total), self.op.dtype)


def costs(op: Any, tile: Tile = ONE_RUN) -> list[Array]:
    """The stages are a run's `own` pixels, their `products`, and the `band` of those. The result has its rows in
    vectors, along the axis e."""
    a, b = map(placeholder, op.inputs)
    bands = _Bands(op, tile, b)
    per_run = bands.tiles | bands.runs

    def pixel(index: Index) -> Expr:
        return bands.read(a, index, bands.row(index), bands.run_start(index) + index["j"])

    own = stage("own", per_run | bands.channels | bands.pixels, pixel, Role.ROW_COPY)
    pairs = per_run | bands.steps | bands.reach | bands.pixels
    products = summed("products", pairs, bands.channels, lambda index: bands.times_under(index, own), role=Role.DOTS)
    band = scattered(
        "band",
        per_run | bands.steps | {"s1": bands.across.shifts} | bands.pixels,
        bands.reach,
        {"s1": bands.shift_across},
        lambda index: bands.finished(products[index]),
        bands.in_band,
        once=True,
    )

    vector = vector_of(op)
    out = scattered(
        "out",
        op.output.axes | {"o1": bands.across.size // vector, "e": vector},
        {"b": bands.tiles["b"]} | bands.runs | bands.steps | {"v": RUN // vector},
        {"s0": bands.shift_down, "o0": bands.row, "o1": lambda index: bands.run_start(index) // vector + index["v"]},
        lambda index: band[index | {"j": index["v"] * vector + index["e"]}],
        once=True,
    )
    return [a, b, out]


def aggregated(op: Any, tile: Tile = ONE_RUN) -> list[Array]:
    """The stages are the weights that are `given` for a run, those as a `dense` band, and the `sums`. Transposed, a
    weight lies where its value does."""
    weights, values = map(placeholder, op.inputs)
    bands = _Bands(op, tile, values)
    per_step = bands.tiles | bands.runs | bands.steps

    def weight(index: Index) -> Expr:
        y = bands.other_row(index) if op.transposed else bands.row(index)
        x = (bands.reach_start(index) if op.transposed else bands.run_start(index)) + index["u"]
        shift = bands.shift_down(index)
        exists = [within(shift, bands.down.shifts), *bands.inside(y, x)]
        return when(exists, weights[index | {"s0": shift, "o0": y, "o1": x}])

    def in_band(index: Index) -> Expr:
        place = {"s1": bands.shift_across(index), "u": index["p" if op.transposed else "j"]}
        return when(bands.in_band(index), given[index | place])

    def term(index: Index) -> Expr:
        return when(bands.in_band(index), bands.times_under(index, dense))

    length = {"u": bands.reach["p"] if op.transposed else RUN}
    given = stage("given", per_step | {"s1": bands.across.shifts} | length, weight, Role.SPREAD_WEIGHTS)
    dense = stage("dense", per_step | bands.reach | bands.pixels, in_band)
    per_pixel = bands.tiles | bands.runs | bands.pixels | bands.channels
    sums = summed("sums", per_pixel, bands.steps | bands.reach, term, role=Role.SUMS)
    out = scattered(
        "out",
        op.layout("ng") | bands.channels | op.along("x"),
        {"b": bands.tiles["b"]} | bands.runs | bands.pixels,
        {"x0": bands.row, "x1": lambda index: bands.run_start(index) + long(index["j"])},
        lambda index: bands.finished(sums[index]),
        once=True,
    )
    return [weights, values, out]
