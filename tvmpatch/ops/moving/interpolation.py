"""Reading between pixels: a position's corner, and the shares of the pixels around it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import ClassVar, Self

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer
from ..parts.lazy_tvm import tirx
from ..parts.numerics import widen
from ..parts.padding import source
from ..parts.roles import Role
from ..parts.stages import Array, Expr, Index, long, within
from .multilinear import Multilinear
from .operands import Operands, Window

FAR = 2**51  # Twice this is beyond every image, and whole in both types.


class Interpolating(Multilinear):
    """An operator that reads between pixels. Its first place is an array of coordinates, whose axis i runs over the
    image's axes. The sum is differentiated along so many `directions`, which are slots shaped like the coordinates. See
    `multilinear` for places and slots."""

    options: ClassVar = {"pad_mode": ("zeros", "replicate", "reflect"), "precision": ("float32", "float64")}

    precision: str = "float32"  # The coordinates have this type.
    pad_mode: str = "zeros"
    directions: int = 0
    skips_nan: bool = dataclasses.field(default=False, kw_only=True)  # The derivatives of `splat` set this.

    images: ClassVar[tuple[str, ...]]  # These results are images.

    # How coordinates name pixels. A layer has its own convention.

    def component(self, i: int) -> int:
        """Which of a point's coordinates runs along the image's axis `i`."""
        return i

    def gain(self, operands: Operands, index: Index, i: int) -> Expr:
        """How many pixels a point moves along that axis when its coordinate grows by 1."""
        return tirx.const(1, self.position_type)

    def position(self, operands: Operands, index: Index, i: int, coordinate: Expr) -> Expr:
        """The position in pixels that a coordinate stands for."""
        return coordinate

    def extent(self, operands: Operands, index: Index, i: int) -> Dim:
        """The size of the image that a point reads."""
        return self.size[i]

    def pixel_index(self, operands: Operands, index: Index, positions: list[Expr]) -> Index:
        return operands.place(positions, self.size)

    @property
    def span(self) -> int:
        """How far from its corner a window's taps may lie."""
        return 1

    @property
    def point_axes(self) -> dict[str, Dim]:
        """The axes along which a query has several points."""
        return {name: extent for name, extent in self.places[0].axes.items() if name not in "iq"}

    # What follows.

    @property
    def position_type(self) -> str:
        return max(real_type(self.precision), real_type(self.dtype))

    @property
    def margin(self) -> Dim:
        """A point that is further than this from pixel 0 reads what it would read there. A reflection has no such
        distance."""
        return FAR if self.pad_mode == "reflect" else sum(self.size) + self.span + 2

    @property
    def reach(self) -> Dim | None:
        return None if self.pad_mode == "reflect" else 3 * self.margin

    @property
    def leaves_out_nan(self) -> bool:
        """A point at NaN reads NaN, but adds nothing to an image. So that sum's own derivatives leave it out too."""
        return self.skips_nan or self.result in self.images

    def for_slot(self, slot: str) -> Self:
        return self.replace(result=slot, skips_nan=self.leaves_out_nan and slot not in self.images)

    @property
    def direction_slots(self) -> list[Buffer]:
        return [self.places[0]._replace(name=f"direction{j}") for j in range(self.directions)]

    def moved(self, place: str) -> tuple[Self, str] | None:
        if place != self.places[0].name:
            return None
        return self.replace(directions=self.directions + 1), f"direction{self.directions}"

    @property
    def corners(self) -> Iterator[Index]:
        """The pixels around a position, as 0 or 1 along each axis."""
        for steps in itertools.product((0, 1), repeat=self.rank):
            yield {f"u{i}": long(step) for i, step in enumerate(steps)}


class Points:
    """The stages of an operator's points: `positionI`, in pixels, and `cornerI`, the whole part of that.

    A position is cut off at twice the operator's `margin`, so that a corner fits a small integer. A point at NaN that
    is left out is `lost`, twice as far away again. Otherwise it lies at pixel 0, and has NaN for its shares.
    """

    def __init__(self, op: Interpolating, operands: Operands) -> None:
        self.op = op
        self.operands = operands
        self.far = (2 * long(op.margin)).astype(op.position_type)
        self.lost = -2 * self.far
        axes = self._axes({})
        self.positions = [
            operands.stage(f"position{i}", axes, functools.partial(self._position, i), Role.POSITION, whole=True)
            for i in range(op.rank)
        ]
        self.corners = [
            operands.stage(f"corner{i}", axes, functools.partial(self._corner, i), Role.CORNER) for i in range(op.rank)
        ]

    def _axes(self, inner: dict[str, Dim]) -> dict[str, Dim]:
        leading = {name: extent for name, extent in self.op.point_axes.items() if name != "k"}
        taps = {name: extent for name, extent in self.op.point_axes.items() if name == "k"}
        return self.operands.with_queries(leading, taps | inner)

    def _position(self, i: int, index: Index) -> Expr:
        op, far = self.op, self.far
        stored = self.operands.inputs[op.places[0].name][self.operands.in_arrays(index) | {"i": op.component(i)}]
        position = op.position(self.operands, index, i, widen(stored, op.precision, op.position_type))
        return tirx.Select(position > far, far, tirx.Select(position < -far, -far, position))

    def _corner(self, i: int, index: Index) -> Expr:
        known = tirx.all(*(position[index] <= self.far for position in self.positions))
        unknown = self.lost if self.op.leaves_out_nan else tirx.const(0, self.op.position_type)
        return tirx.Select(known, tirx.floor(self.positions[i][index]), unknown).astype("int64")

    def window(self, taps: dict[str, Dim], offset: Callable[[Index, int], Expr]) -> Window:
        """`offset` is a tap's, from its point's corner along an axis."""
        op, operands = self.op, self.operands

        def position(index: Index, i: int) -> Expr:
            return self.corners[i][index] + offset(index, i)

        def inside(index: Index, i: int) -> Expr:
            if op.pad_mode == "zeros" and operands.flat:  # Only the taps that count are read.
                return position(index, i)
            mode = "reflect" if op.pad_mode == "reflect" else "replicate"
            return source(position(index, i), op.extent(operands, index, i), mode)

        def place(index: Index) -> Index:
            return op.pixel_index(operands, index, [inside(index, i) for i in range(op.rank)])

        def counts(index: Index, i: int) -> list[Expr]:
            if op.pad_mode == "zeros":
                return [within(position(index, i), op.extent(operands, index, i))]
            is_last = i == op.rank - 1
            return [self.corners[i][index] > -3 * long(op.margin)] if op.leaves_out_nan and is_last else []

        return Window(taps, op.rank, place, counts)

    def shares(self, name: str, directions: list[str], wanted: str, hides_nan: bool) -> Array:
        """Each pixel's share of a point, differentiated along the `directions`. If one of those is the result that is
        `wanted`, the stage has an axis i, and holds the slopes along it."""
        op = self.op
        operands = self.operands
        one = tirx.const(1, self.operands.real)

        def along(index: Index, i: int, direction: str | None) -> Expr:
            position = self.positions[i][index]
            if hides_nan:
                position = tirx.Select(position <= self.far, position, self.lost)
            fraction = (position - tirx.floor(position)).astype(operands.real)
            if direction is None:
                return tirx.Select(index[f"u{i}"] > 0, fraction, one - fraction)
            gain = op.gain(operands, index, i).astype(operands.real)
            component = op.component(i)
            slope = tirx.Select(fraction <= one, tirx.Select(index[f"u{i}"] > 0, gain, -gain), fraction)
            if direction == wanted:
                return slope * tirx.Select(tirx.all(index["i"] >= component, index["i"] <= component), one, one - one)
            return slope * operands.read(direction)(index | {"i": component})

        def share(index: Index) -> Expr:
            """A share is linear along each axis, so no two directions act on the same one."""
            terms = []
            for axes in itertools.permutations(range(op.rank), len(directions)):
                direction_on = dict(zip(axes, directions))
                first, *others = (along(index, i, direction_on.get(i)) for i in range(op.rank))
                terms.append(math.prod(others, start=first))
            return functools.reduce(tirx.Add, terms) if terms else tirx.abs(one - one)

        slopes = {"i": op.places[0].axes["i"]} if wanted in directions else {}
        return operands.stage(name, self._axes(slopes | {f"u{i}": 2 for i in range(op.rank)}), share, Role.SHARES)

    def own_shares(self) -> Array:
        """The stage `shares`, for the operator's one result."""
        op = self.op
        return self.shares("shares", [slot.name for slot in op.direction_slots], op.result, op.leaves_out_nan)
