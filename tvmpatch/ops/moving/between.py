"""Reading between pixels: a position's corner, and the shares of the pixels around it."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import ClassVar, Self

from ...core.op import Buffer
from ..parts.late import tirx
from ..parts.stages import Array, Expr, Index, long, stage
from .form import Multilinear
from .rows import Rows

FAR = 2.0**52  # beyond every image, and whole in both types


class Interpolating(Multilinear):
    """Its one place is an array of positions, whose axis i runs over the image's axes. The sum is differentiated along
    that many `directions`, which are slots shaped like the positions."""

    options: ClassVar = {"pad_mode": ("zeros", "replicate"), "precision": ("float32", "float64")}

    precision: str = "float32"  # the positions' type
    pad_mode: str = "zeros"
    directions: int = 0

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
        i, and holds the slopes along it. A NaN lies at pixel 0, and has NaN for its shares."""
        (buffer,), rank = self.places, len(self.size)
        axes = {name: extent for name, extent in buffer.axes.items() if name not in "iq"}
        far, one = tirx.const(FAR, self.precision), tirx.const(1, rows.real)

        def position(index: Index, i: int) -> Expr:
            given = rows.inputs[buffer.name][index | {"i": i}]
            return tirx.Select(given > far, far, tirx.Select(given < -far, -far, given))

        def corner(i: int, index: Index) -> Expr:
            known = tirx.all(*(position(index, axis) <= far for axis in range(rank)))
            return tirx.Select(known, tirx.floor(position(index, i)), tirx.const(0, self.precision)).astype("int64")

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
