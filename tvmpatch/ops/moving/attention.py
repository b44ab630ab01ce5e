"""`attention`: each query attends to the keys in its neighbourhood."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer, Gradient
from ..algorithms import Algorithm
from ..onnx.attention import attention as in_onnx
from ..parts.lazy_tvm import tirx
from ..parts.numerics import bits_type, decay
from ..parts.padding import source
from ..parts.stages import Array, Expr, Index, Term, greatest, long, stage, summed, when
from .multilinear import Multilinear
from .operands import Operands, Window


class Neighbours(NamedTuple):
    """A query's neighbourhood along one axis."""

    kernel: int
    stride: int
    dilation: int
    causal: bool

    def first(self, x: Any, size: Any, least: Any = min, most: Any = max) -> Any:
        """The position of the first key that query `x` sees. A causal window may start before the image."""
        phase, number = x % self.dilation, x // self.dilation
        last = (size - 1 - phase) // self.dilation
        leader = number // self.stride * self.stride + (self.stride - 1 if self.causal else self.stride // 2)
        if self.causal:
            return (least(leader, last) - (self.kernel - 1)) * self.dilation + phase
        return most(least(leader - self.kernel // 2, last - (self.kernel - 1)), x * 0) * self.dilation + phase


class Attention(Multilinear, name="attention"):
    """The sum of `mixed[q] * softmax(query[q] . key[t]) * value[t]`. Its groups are the heads. If it is `moving` the
    query or the key, the softmax gives way to its derivative along the slot `direction`."""

    options: ClassVar = {"moving": (None, "query", "key")}

    neighbours: tuple[tuple[int, int, int, bool], ...] = ()
    scale: str = "0"
    moving: str | None = None

    @property
    def along(self) -> list[Neighbours]:
        return [Neighbours(*each) for each in self.neighbours]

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
    def reach(self) -> Dim:
        return 2 * sum(self.size)

    @property
    def taps(self) -> dict[str, Dim]:
        return {f"t{i}": axis.kernel for i, axis in enumerate(self.along)}

    @property
    def terms(self) -> int:
        return math.prod(self.taps.values()) * (3 if self.moving else 2)

    def check_fields(self) -> None:
        super().check_fields()
        whole = all(len(each) == 4 and all(type(n) is int for n in each[:3]) for each in self.neighbours)
        if not (whole and len(self.neighbours) == len(self.size) and self.points == math.prod(self.size)):
            raise ValueError(f"neighbours must hold 3 integers and a flag for each axis, got {self.neighbours}")
        if not all(1 <= a.stride <= a.kernel <= a.kernel * a.dilation <= n for a, n in zip(self.along, self.size)):
            raise ValueError(f"the neighbours {self.neighbours} do not fit the size {self.size}")

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        """The values are small, as the softmax would magnify the rounding of large scores."""
        return super().example_input(buffer, generator) / 8

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return [in_onnx(self, *inputs)] if self.result == "mixed" and not self.moving else super().to_onnx()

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

    def window(
        self, operands: Operands, suffix: str = "", axes: dict[str, Dim] | None = None, at_query: Term | None = None
    ) -> Window:
        """The keys that each query sees, from the stages `cornerI` and `endI`. A corner may have more `axes`, and is
        the query itself where `at_query` holds."""

        def own(index: Index, i: int) -> Expr:
            sizes = [tirx.max(long(size), long(1)) for size in self.size]
            return index["q"] // math.prod(sizes[i + 1 :], start=long(1)) % sizes[i]

        def first(i: int, index: Index) -> Expr:
            key = self.along[i].first(own(index, i), long(self.size[i]), tirx.min, tirx.max)
            return tirx.Select(at_query(index), own(index, i), key) if at_query else key

        def position(index: Index, i: int) -> Expr:
            return corners[i][index] + index[f"t{i}"] * self.along[i].dilation

        def place(index: Index) -> Index:
            positions = [position(index, i) for i in range(self.rank)]
            if any(axis.causal for axis in self.along):  # Such a window may start before the image.
                positions = [source(each, size, "replicate") for each, size in zip(positions, self.size)]
            return operands.place(positions, self.size)

        def counts(index: Index, i: int) -> list[Expr]:
            return [position(index, i) >= 0, position(index, i) <= ends[i][index]] if self.along[i].causal else []

        query = {"q": self.points}
        rank = len(self.size)
        corners = [stage(f"corner{i}{suffix}", (axes or {}) | query, functools.partial(first, i)) for i in range(rank)]
        ends = [stage(f"end{i}{suffix}", query, functools.partial(own, i=i)) for i in range(rank)]
        return Window(self.taps, rank, place, counts)
