"""`attention`: each query attends to the keys in its neighbourhood."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer, Gradient
from ..algorithms import Algorithm
from ..onnx import attention as in_onnx
from ..parts.lazy_tvm import tirx
from ..parts.numerics import bits_type, decay
from ..parts.stages import Array, Expr, Index, Term, greatest, stage, summed, when
from . import attention_tiles
from .neighbourhood import Neighbourhood
from .operands import Operands, Window
from .walks import Tiling

SIDES = {1: (16,), 2: (4, 4), 3: (2, 2, 4)}  # A tile has these, unless a schedule asks for others.


class Attention(Neighbourhood, name="attention"):
    """The sum of `mixed[q] * softmax(query[q] . key[t]) * value[t]`. Its groups are the heads of the keys. If it is
    `moving` the query or the key, the softmax gives way to its derivative along the slot `direction`.

    The fields after that one extend it. It is then no such sum, and its only derivative is `all_gradients`.
    """

    options: ClassVar = {"moving": (None, "query", "key")}
    meanings: ClassVar = {"g": "head", "h": "head within those that share a key", "r": "step"}

    scale: str = "0"
    moving: str | None = None
    sharing: int = 1  # So many heads of the queries share each head of the keys, along the axis h.
    value_channels: int = 0  # It is 0 if the values are as wide as the keys.
    additional: int = 0  # Every query sees so many more keys.
    biased: bool = False
    with_lse: bool = False  # If so, a second result holds the logarithm of each softmax's sum.

    @property
    def is_extended(self) -> bool:
        return self.sharing > 1 or any((self.value_channels, self.additional, self.biased, self.with_lse))

    @property
    def key_heads(self) -> dict[str, Dim]:
        return {"g": self.groups}

    @property
    def query_heads(self) -> dict[str, Dim]:
        return self.key_heads | ({"h": self.sharing} if self.sharing > 1 else {})

    @property
    def value_width(self) -> int:
        return self.value_channels or self.channels

    def _array(self, name: str, places: dict[str, Dim], channels: int) -> Buffer:
        heads = self.query_heads if "q" in places else self.key_heads
        return Buffer(name, self.dtype, {"n": self.batch, **places, **heads, "c": channels})

    @property
    def lse(self) -> Buffer:
        return Buffer("lse", real_type(self.dtype), {"n": self.batch, "q": self.points, **self.query_heads})

    @property
    def slots(self) -> list[Buffer]:
        moved = [place._replace(name="direction") for place in self.places if place.name == self.moving]
        mixed = self._array("mixed", {"q": self.points}, self.value_width)
        return [mixed, self._array("value", self.pixels, self.value_width), *moved]

    @property
    def places(self) -> list[Buffer]:
        found = [
            self._array("query", {"q": self.points}, self.channels),
            self._array("key", self.pixels, self.channels),
        ]
        if self.biased:
            steps = math.prod(2 * axis.kernel - 1 for axis in self.along)
            found.append(Buffer("bias", real_type(self.dtype), self.query_heads | {"r": steps}))
        if self.additional:
            found.append(self._array("additional_value", {"x0": self.additional}, self.value_width))
            found.append(self._array("additional_key", {"x0": self.additional}, self.channels))
        return found

    @property
    def results(self) -> list[Buffer]:
        return [*super().results, self.lse] if self.with_lse else super().results

    def moved(self, place: str) -> tuple[Self, str] | None:
        return None if self.moving else (self.replace(moving=place), "direction")

    @property
    def all_gradients(self) -> Gradient | None:
        if self.moving or self.result != "mixed":
            return None
        op = self.become("attention_gradients", result="all")
        return Gradient(op, tuple("d_out" if each.name == "mixed" else each.name for each in op.inputs))

    @property
    def gradients(self) -> dict[str, Gradient]:
        together = self.all_gradients
        if not (self.is_extended and together):
            return super().gradients
        return {each.name: together._replace(result=i) for i, each in enumerate(self.inputs)}

    def why_no_gradient(self, name: str) -> str:
        if self.is_extended:
            return "with these arguments, neighbourhood attention has only first derivatives, in reverse mode"
        return "neighbourhood attention has no second derivative for its queries and keys"

    def check_fields(self) -> None:
        super().check_fields()
        counts = self.sharing - 1 if type(self.sharing) is int else None, self.value_channels, self.additional
        if not all(type(count) is int and count >= 0 for count in counts):
            raise ValueError("sharing must be positive, and value_channels and additional at least 0")
        if self.is_extended and (self.moving or self.result == "value"):
            raise ValueError(self.why_no_gradient(self.result))

    @property
    def constants(self) -> dict[str, str]:
        return {"scale": real_type(self.dtype)}

    @property
    def walked_results(self) -> dict[str, Buffer]:
        """The results as `attention_tiles` names them. It has no tangents."""
        if self.result == "direction" and self.moving:
            return {self.moving: self.output}
        return {} if self.moving else dict(zip((self.result, "lse"), self.results))

    @property
    def has_only_walks(self) -> bool:
        return self.is_extended

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Array]]]:
        walks: dict[str, Callable[..., list[Array]]] = {Algorithm.WALKS: self._define_by_walks}
        if self.has_only_walks:
            return walks
        return super().algorithms | (walks if self.walked_results else {})

    def define(self, *words: Any, **layout: bool) -> list[Array]:
        return self._define_by_walks(*words) if self.has_only_walks else super().define(*words, **layout)

    def _define_by_walks(self, word: Expr, tiling: Tiling | None = None) -> list[Array]:
        return attention_tiles.define(self, self.walked_results, word, tiling or Tiling(SIDES[self.rank]))

    @property
    def terms(self) -> int:
        return (math.prod(self.taps.values()) + self.additional) * (3 if self.moving else 2)

    @property
    def flops(self) -> Dim:
        return self.batch * self.points * self.groups * self.sharing * (self.channels + self.value_width) * self.terms

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        """The values are small, as the softmax would magnify the rounding of large scores."""
        return super().example_input(buffer, generator) / 8

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return in_onnx.attention(self, *inputs) if self.result == "mixed" and not self.moving else super().to_onnx()

    def stages(self, operands: Operands, *words: Any) -> list[Array]:
        """The stages are those of `window` and `softmax`, then the taps' `weights`."""
        pair = {None: None, "query": ("direction", "key"), "key": ("query", "direction")}[self.moving]
        pair = ("mixed", "value") if self.result == "direction" else pair
        window = self.window(operands)
        plain, changed = self.softmax(operands, window, words[0], pair)
        other = {"mixed": "value", "value": "mixed", "direction": "key" if self.moving == "query" else "query"}
        weights = stage("weights", operands.per_query(self.taps), changed if pair else plain).__getitem__
        if self.scatters:
            return [operands.scatter(weights, operands.read(other[self.result]), window)]
        return [operands.mix(weights, other[self.result], window)]

    def softmax(
        self, operands: Operands, window: Window, word: Expr, pair: tuple[str, str] | None
    ) -> tuple[Term, Term]:
        """The softmax, and its derivative along the dot products of a `pair` of inputs.

        Its stages are the `scores`, their `peak`, the `exp_scores` and their `total`. The derivative adds the pair's
        `changes`, and their `mean`.
        """
        scale = tirx.reinterpret(operands.real, word.astype(bits_type(operands.real)))
        scores = operands.dots("scores", "query", "key", window)
        axes = operands.per_query(self.taps)
        query = operands.per_query({})

        # The scale's size is applied after the peak is taken off. A processor may fuse `score * scale - peak`, and
        # then a large peak would not cancel.
        one = tirx.const(1, operands.real)
        sign = tirx.Select(scale < 0, -one, one)

        def if_seen(index: Index, score: Expr) -> Expr:
            return when(window.conditions(index), score, tirx.const(-math.inf, operands.real))

        def below_peak(index: Index) -> Expr:
            return if_seen(index, (scores(index) * sign - peak[index]) * tirx.abs(scale))

        peak = greatest("peak", query, self.taps, lambda index: if_seen(index, scores(index) * sign))
        exp_scores = stage("exp_scores", axes, lambda index: decay(below_peak(index)))
        total = summed("total", query, self.taps, exp_scores.__getitem__)
        share = stage("share", query, lambda index: one / total[index])
        if pair:
            changes = operands.dots("changes", *pair, window)
            mean = summed("mean", query, self.taps, lambda index: exp_scores[index] * changes(index))

        def plain(index: Index) -> Expr:
            return exp_scores[index] * share[index]

        return plain, lambda index: plain(index) * (changes(index) - mean[index] * share[index]) * scale
