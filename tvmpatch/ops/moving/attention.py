"""`attention`: each query attends to the keys in its neighbourhood."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from ...core.dtypes import real_type
from ...core.op import Buffer, Gradient
from ..algorithms import Algorithm
from ..onnx import attention as in_onnx
from ..parts.lazy_tvm import tirx
from ..parts.numerics import bits_type, decay
from ..parts.stages import Array, Expr, Index, Term, greatest, stage, summed, when
from .neighbourhood import Neighbourhood
from .operands import Operands, Window


class Attention(Neighbourhood, name="attention"):
    """The sum of `mixed[q] * softmax(query[q] . key[t]) * value[t]`. Its groups are the heads. If it is `moving` the
    query or the key, the softmax gives way to its derivative along the slot `direction`."""

    options: ClassVar = {"moving": (None, "query", "key")}

    scale: str = "0"
    moving: str | None = None

    @property
    def slots(self) -> list[Buffer]:
        query, key = self.places
        moved = [place._replace(name="direction") for place in self.places if place.name == self.moving]
        return [query._replace(name="mixed"), key._replace(name="value"), *moved]

    @property
    def places(self) -> list[Buffer]:
        return [
            Buffer("query", self.dtype, self.channels_at({"q": self.points}, True)),
            Buffer("key", self.dtype, self.channels_at(self.pixels, True)),
        ]

    def moved(self, place: str) -> tuple[Self, str] | None:
        return None if self.moving else (self.replace(moving=place), "direction")

    @property
    def all_gradients(self) -> Gradient | None:
        if self.moving or self.result != "mixed":
            return None
        return Gradient(self.become("attention_gradients", result="all"), ("d_out", "value", "query", "key"))

    def why_no_gradient(self, name: str) -> str:
        return "neighbourhood attention has no second derivative for its queries and keys"

    @property
    def constants(self) -> dict[str, str]:
        return {"scale": real_type(self.dtype)}

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Array]]]:
        return {
            Algorithm.HEAD_PLANES: functools.partial(self.define, channels_inner=True, planes=True)
        } | super().algorithms

    @property
    def terms(self) -> int:
        return math.prod(self.taps.values()) * (3 if self.moving else 2)

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        """The values are small, as the softmax would magnify the rounding of large scores."""
        return super().example_input(buffer, generator) / 8

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return [in_onnx.attention(self, *inputs)] if self.result == "mixed" and not self.moving else super().to_onnx()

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
