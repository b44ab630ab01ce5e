"""Reading between pixels: a position's corner, and the shares of the pixels around it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import ClassVar, Self

from ...core.geometry import Dim
from ...core.op import Buffer
from ..parts.late import tirx
from ..parts.stages import Array, Expr, Index, long, stage, within
from .form import Multilinear
from .rows import Rows, Window

FAR = 2.0**52  # beyond every image, and whole in both types
LOST = -2 * FAR  # where a point lies that is left out


class Interpolating(Multilinear):
    """Its one place is an array of positions, whose axis i runs over the image's axes. The sum is differentiated along
    that many `directions`, which are slots shaped like the positions."""

    options: ClassVar = {"pad_mode": ("zeros", "replicate", "reflect"), "precision": ("float32", "float64")}

    precision: str = "float32"  # the positions' type
    pad_mode: str = "zeros"
    directions: int = 0
    skips_nan: bool = dataclasses.field(default=False, kw_only=True)  # set in the derivatives of `splat`

    images: ClassVar[tuple[str, ...]]  # the slots that are images

    @property
    def leaves_out_nan(self) -> bool:
        """A point at NaN reads NaN, but adds nothing to an image. So that sum's own derivatives leave it out too."""
        return self.skips_nan or self.result in self.images

    def for_slot(self, slot: str) -> Self:
        return self.replace(result=slot, skips_nan=self.leaves_out_nan and slot not in self.images)

    def window(self, taps: dict[str, Dim], corners: list[Array], offset: Callable[[Index, int], Expr]) -> Window:
        """`offset` is a tap's, from its query's corner along an axis."""

        def position(index: Index, i: int) -> Expr:
            return corners[i][index] + offset(index, i)

        def counts(index: Index, i: int) -> list[Expr]:
            if self.pad_mode == "zeros":
                return [within(position(index, i), self.size[i])]
            is_last = i == len(self.size) - 1
            return [corners[i][index] > long(int(LOST))] if self.leaves_out_nan and is_last else []

        return Window(taps, position, counts, self.size, "reflect" if self.pad_mode == "reflect" else "replicate")

    @property
    def direction_slots(self) -> list[Buffer]:
        return [self.places[0]._replace(name=f"direction{j}") for j in range(self.directions)]

    def moved(self, place: str) -> tuple[Self, str]:
        return self.replace(directions=self.directions + 1), f"direction{self.directions}"

    @property
    def corners(self) -> Iterator[Index]:
        """The pixels around a position, as 0 or 1 along each axis."""
        for steps in itertools.product((0, 1), repeat=len(self.size)):
            yield {f"u{i}": long(step) for i, step in enumerate(steps)}

    def between(self, rows: Rows) -> tuple[list[Array], Array]:
        """The stages `cornerI`, of whole positions, and `shares`. If the result is a direction, the second has an axis
        i, and holds the slopes along it. A NaN is `LOST` if it is left out. Otherwise it lies at pixel 0, and has
        NaN for its shares."""
        (buffer,), rank = self.places, len(self.size)
        axes = {name: extent for name, extent in buffer.axes.items() if name not in "iq"}
        far, lost, one = tirx.const(FAR, self.precision), tirx.const(LOST, self.precision), tirx.const(1, rows.real)

        def bounded(index: Index, i: int) -> Expr:
            given = rows.inputs[buffer.name][index | {"i": i}]
            return tirx.Select(given > far, far, tirx.Select(given < -far, -far, given))

        def position(index: Index, i: int) -> Expr:
            near = bounded(index, i)
            return tirx.Select(near <= far, near, lost) if self.leaves_out_nan else near

        def corner(i: int, index: Index) -> Expr:
            known = tirx.all(*(bounded(index, axis) <= far for axis in range(rank)))
            unknown = lost if self.leaves_out_nan else tirx.const(0, self.precision)
            return tirx.Select(known, tirx.floor(bounded(index, i)), unknown).astype("int64")

        def along(index: Index, i: int, direction: str | None) -> Expr:
            exact = position(index, i).astype(max(self.precision, rows.real))
            fraction = (exact - tirx.floor(exact)).astype(rows.real)
            if direction is None:
                return tirx.Select(index[f"u{i}"] > 0, fraction, one - fraction)
            slope = tirx.Select(fraction <= one, tirx.Select(index[f"u{i}"] > 0, one, -one), fraction)
            if direction == self.result:
                return slope * tirx.Select(tirx.all(index["i"] >= i, index["i"] <= i), one, one - one)
            return slope * rows.read(direction)(index | {"i": i})

        def share(index: Index) -> Expr:
            """A share is linear along each axis, so no two directions act on the same one."""
            names = [slot.name for slot in self.direction_slots]
            ways = (dict(zip(chosen, names)) for chosen in itertools.permutations(range(rank), len(names)))
            terms = [
                math.prod([along(index, i, way.get(i)) for i in range(1, rank)], start=along(index, 0, way.get(0)))
                for way in ways
            ]
            return functools.reduce(tirx.Add, terms) if terms else tirx.abs(one - one)

        slopes = {"i": rank} if self.result.startswith("direction") else {}
        corners = [stage(f"corner{i}", axes | {"q": self.points}, functools.partial(corner, i)) for i in range(rank)]
        return corners, stage("shares", axes | slopes | {f"u{i}": 2 for i in range(rank)} | {"q": self.points}, share)
