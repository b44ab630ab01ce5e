"""Neighbourhood attention's two steps apart, with the scores stored between them, and their relative position bias."""

import math
from typing import Any, ClassVar, Self

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer, Gradient
from ..onnx import attention as in_onnx
from ..parts.stages import Array, Expr, Index, Term, summed, when, within
from .neighbourhood import Neighbourhood
from .operands import Operands, raveled


class _WithScores(Neighbourhood):
    """The axis ri runs over the steps from a query to a key, from the farthest back to the farthest on."""

    meanings: ClassVar = {"g": "head", "r0": "step", "r1": "step", "r2": "step"}

    @property
    def scores(self) -> Buffer:
        return Buffer("scores", self.dtype, {"n": self.batch, "g": self.groups, "q": self.points, **self.taps})

    @property
    def bias(self) -> Buffer:
        steps = {f"r{i}": 2 * axis.kernel - 1 for i, axis in enumerate(self.along)}
        return Buffer("bias", real_type(self.dtype), {"g": self.groups, **steps})

    @property
    def terms(self) -> int:
        return math.prod(self.taps.values())

    def moved(self, place: str) -> None:
        return None

    def first_step(self, x: Expr, i: int) -> Expr:
        """Where along the bias's axis `i` the first tap of the query at `x` lies."""
        axis = self.along[i]
        return self.first_key(x, i) // axis.dilation - x // axis.dilation + (axis.kernel - 1)

    def read_bias(self, operands: Operands, index: Index) -> Expr:
        steps = {f"r{i}": self.first_step(self.own(index, i), i) + index[f"t{i}"] for i in range(self.rank)}
        return operands.as_given("bias")(index | steps)

    def check_fields(self) -> None:
        super().check_fields()
        if any(axis.causal or axis.stride != 1 for axis in self.along):
            raise ValueError(f"{self.name} has no stride and no causal axes, got {self.neighbours}")


class NeighbourProducts(_WithScores, name="neighbour_products"):
    """The sum of `scores[q, t] * a[q] * b[t]`. With the scores as its result, it multiplies queries by keys, and if it
    is `biased` adds a bias. With `a` as its result, it mixes values."""

    biased: bool = False

    @property
    def slots(self) -> list[Buffer]:
        heads, channels = {"n": self.batch, "g": self.groups}, {"c": self.channels}
        return [
            self.scores,
            Buffer("a", self.dtype, heads | {"q": self.points} | channels),
            Buffer("b", self.dtype, heads | self.pixels | channels),
        ]

    @property
    def places(self) -> list[Buffer]:
        return [self.bias] if self.biased else []

    def for_slot(self, slot: str) -> Self:
        return self.replace(result=slot, biased=False)

    @property
    def gradients(self) -> dict[str, Gradient]:
        if not self.biased:
            return super().gradients
        return super().gradients | {"bias": Gradient(self.become("relative_bias", result="bias"), ("d_out",))}

    def check_fields(self) -> None:
        super().check_fields()
        if self.biased and self.result != "scores":
            raise ValueError("only scores can be biased")

    def to_onnx(self, *inputs: Any) -> list[Any]:
        if self.result == "b":
            return super().to_onnx()
        return [(in_onnx.scores if self.result == "scores" else in_onnx.mixed)(self, *inputs)]

    def stages(self, operands: Operands, *words: Any) -> list[Array]:
        """The stages are those of `window`, and for the scores the `dots`."""
        window = self.window(operands)
        if self.result == "a":
            return [operands.mix(operands.read("scores"), "b", window)]
        if self.result == "b":
            return [operands.scatter(operands.read("scores"), operands.read("a"), window)]
        dots = operands.dots("dots", "a", "b", window)
        return [operands.out(lambda at: dots(at) + self.read_bias(operands, at) if self.biased else dots(at))]


class RelativeBias(_WithScores, name="relative_bias"):
    """The sum of `scores[q, t] * bias[t - q]`. It gives the bias's gradient, and that one's own derivative."""

    @property
    def slots(self) -> list[Buffer]:
        return [self.scores, self.bias]

    @property
    def places(self) -> list[Buffer]:
        return []

    @property
    def algorithms(self) -> dict[str, Any]:
        return {"direct": self.define}

    @property
    def flops(self) -> Dim:
        return 2 * self.batch * self.groups * self.points * self.terms

    def stages(self, operands: Operands, *words: Any) -> list[Array]:
        """The gradient sums along one axis after another, in the stages `sumsI`. Each step looks up its own terms."""
        if self.result == "scores":
            return [operands.out(lambda index: self.read_bias(operands, index))]

        def given(index: Index) -> Expr:
            query = raveled([index[name] for name in self.pixels], self.size)
            return operands.as_given("scores")(index | {"q": query})

        sums: Term = given
        for i in range(self.rank):
            sums = self._summed_along(i, sums).__getitem__
        return [operands.out(sums)]

    def _summed_along(self, i: int, terms: Term) -> Array:
        """The axes xi and ti become ri. The first sum also takes the batch."""

        def term(index: Index) -> Expr:
            tap = index[f"r{i}"] - self.first_step(index[f"x{i}"], i)
            return when([within(tap, self.along[i].kernel)], terms(index | {f"t{i}": tap}))

        done = dict(list(self.bias.axes.items())[: i + 2])
        later = dict([*list(self.pixels.items())[i + 1 :], *list(self.taps.items())[i + 1 :]])
        over = ({} if i else {"n": self.batch}) | {f"x{i}": self.size[i]}
        return summed(f"sums{i}", done | later, over, term, whole=True)
