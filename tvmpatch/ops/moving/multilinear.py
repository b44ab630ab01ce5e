"""An operator, its gradients and its tangents, as one sum.

The sum is linear in each of some arrays, its slots. An operator takes all the slots but one, and gives the sum's
derivative for that one. So each of its gradients is the same operator with another slot as the `result`. Its other
inputs are its places, which say where the windows lie.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Self

import numpy as np

from ...core.geometry import Dim
from ...core.op import Buffer, Gradient, Op
from ..algorithms import Algorithm
from ..parts.stages import Array, placeholder
from .operands import Operands

FLOATS = "float16", "bfloat16", "float32", "float64"
COPIES_FOR_A_READ = 4  # So many pixels can be copied in the time of one scattered read.


class Multilinear(Op):
    """A moving window. Its axes are n batch, g group, c a group's channels, q query, xi the image's, and ti a window's
    taps."""

    sizes: ClassVar[tuple[str, ...]] = "batch", "points", "size"

    points: Dim
    size: tuple[Dim, ...]
    groups: int
    channels: int  # Each group has so many.
    result: str
    ordered: bool = dataclasses.field(default=False, kw_only=True)
    few_points: bool = dataclasses.field(default=False, kw_only=True)  # A kernel of dynamic sizes should expect this.

    @property
    def slots(self) -> list[Buffer]:
        raise NotImplementedError

    @property
    def places(self) -> list[Buffer]:
        """The other inputs, which say where the windows are, or how they weigh their taps."""
        raise NotImplementedError

    def moved(self, place: str) -> tuple[Self, str] | None:
        """The sum's derivative along a direction for that input, and the new slot that holds the direction."""
        raise NotImplementedError

    def stages(self, operands: Operands, *words: Any) -> list[Array]:
        """Define the stages, and give those of the results."""
        raise NotImplementedError

    @property
    def terms(self) -> int:
        """The multiply-adds for one channel of a query."""
        raise NotImplementedError

    @property
    def inputs(self) -> list[Buffer]:
        return [*(slot for slot in self.slots if slot.name != self.result), *self.places]

    @property
    def results(self) -> list[Buffer]:
        return [slot._replace(name="out") for slot in self.slots if slot.name == self.result]

    @property
    def gradients(self) -> dict[str, Gradient]:
        others = {slot.name: (self, slot.name) for slot in self.slots if slot.name != self.result}
        for place in self.places:
            moved = self.moved(place.name)
            if moved:
                others[place.name] = moved
        ops = {name: op.for_slot(slot) for name, (op, slot) in others.items()}
        return {
            name: Gradient(op, tuple("d_out" if each.name == self.result else each.name for each in op.inputs))
            for name, op in ops.items()
        }

    def for_slot(self, slot: str) -> Self:
        """The same sum, with another result."""
        return self.replace(result=slot)

    @property
    def exact(self) -> Self:
        """TVM cannot schedule a loop that is known to be empty."""
        return super().exact.replace(points=self.points or None)

    @property
    def scatters(self) -> bool:
        return "x0" in self.output.axes

    @property
    def repeatable(self) -> Self:
        return self.replace(ordered=True) if self.scatters else self

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Array]]]:
        return {
            Algorithm.FLAT_CHANNELS_INNER: functools.partial(self.define, channels_inner=True, flat=True),
            Algorithm.FLAT: functools.partial(self.define, flat=True),
            Algorithm.CHANNELS_INNER: functools.partial(self.define, channels_inner=True),
            Algorithm.DIRECT: self.define,
        }

    @property
    def copies_in_vain(self) -> bool:
        """Whether moving an image's channels last would take longer than all the reads of it."""
        images = [each for each in self.slots if "x0" in each.axes]
        if all(list(each.axes)[-1] == "c" for each in images):
            return False
        if not all(type(dim) is int for dim in (self.points, *self.size)):
            return self.few_points
        return self.points * self.terms * COPIES_FOR_A_READ < math.prod(self.size)

    def generalised(self, others: Collection[Self]) -> Self:
        return super().generalised(others).replace(few_points=self.copies_in_vain)

    @property
    def generalisations(self) -> list[Self]:
        return [kernel.replace(few_points=self.copies_in_vain) for kernel in super().generalisations]

    def define(self, *words: Any, **layout: bool) -> list[Array]:
        operands = Operands(self, **layout)
        return [*operands.inputs.values(), *self.stages(operands, *words)]

    def placeholder(self, buffer: Buffer) -> Array:
        return placeholder(buffer)

    @property
    def flops(self) -> Dim:
        return 2 * self.batch * self.points * self.groups * self.channels * self.terms

    @property
    def products(self) -> Dim:
        return self.flops // 2

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def pixels(self) -> dict[str, Dim]:
        return {f"x{i}": size for i, size in enumerate(self.size)}

    def channels_at(self, places: dict[str, Dim], last: bool) -> dict[str, Dim]:
        """The axes of an array with channels at those places."""
        channels = {"g": self.groups, "c": self.channels}
        return {"n": self.batch} | (places | channels if last else channels | places)

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        """Positions drift from one query to the next, as a flow does, and leave the image now and then. Their quarters
        keep sums exact."""
        if buffer not in self.places or "i" not in buffer.axes:
            return super().example_input(buffer, generator)
        steps = np.arange(self.points) * math.prod(self.size) // max(self.points, 1)
        return np.stack(np.unravel_index(steps, self.size)) + generator.integers(-8, 9, buffer.shape) / 4

    def check_fields(self) -> None:
        super().check_fields()
        if self.dtype not in FLOATS or not self.results or not 1 <= len(self.size) <= 3:
            raise ValueError(f"{self.name} needs floats, 1 to 3 axes, and a result among its slots")
        if not all(type(count) is int and count >= 1 for count in (self.groups, self.channels, *self.size)):
            raise ValueError(f"groups, channels and size must be positive, got {self.groups, self.channels, self.size}")
