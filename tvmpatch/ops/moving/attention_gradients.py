"""`attention_gradients`: all three of attention's, from one look at the scores."""

import math
from typing import Any, ClassVar

from ...core.op import Buffer, Gradient
from ..parts.lazy_tvm import tirx
from ..parts.stages import Array, Expr, Index, long, stage, when
from .attention import Attention
from .operands import Operands, by_group

VALUE, QUERY, KEY = range(3)  # The gradients lie in this order along the axis j, as attention's inputs do.


class AttentionGradients(Attention, name="attention_gradients"):
    """The three gradients are one scatter. A query's own gradient is a sum over its taps, and then a term of one tap,
    at its pixel."""

    options: ClassVar = {"moving": (None,), "result": ("all",)}

    @property
    def terms(self) -> int:
        return 5 * math.prod(self.taps.values())

    @property
    def results(self) -> list[Buffer]:
        return [self.places[1]._replace(name=name) for name in ("d_value", "d_query", "d_key")]

    @property
    def gradients(self) -> dict[str, Gradient]:
        return {}

    def stages(self, operands: Operands, *words: Any) -> list[Array]:
        """The stages are those of `softmax`, its derivative `changed`, `sums_of_query`, the `terms` and `weights`, and
        their `sums`, which the results copy."""
        window = self.window(operands)
        plain, changed = self.softmax(operands, window, words[0], ("mixed", "value"))
        changed = stage("changed", operands.per_query(self.taps), changed).__getitem__
        axes = {"n": self.batch, "g": self.groups, "q": self.points, "c": self.channels}
        own = operands.mixed("sums_of_query", axes, changed, "key", window)

        def weight(index: Index) -> Expr:
            return _by_gradient(index, plain(index), tirx.const(1, operands.real), changed(index))

        def row(index: Index) -> Expr:
            return _by_gradient(index, operands.read("mixed")(index), own[index], operands.read("query")(index))

        def counts(index: Index, i: int) -> list[Expr]:
            taps = self.along[i].kernel
            return [index[f"t{i}"] < long(taps) - index["j"] % 2 * (taps - 1), *places.counts(index, i)]

        weights = stage("weights", operands.per_query({"j": 3} | self.taps), weight)
        terms = stage("terms", operands.per_query({"j": 3}) | {"c": self.channels}, row)
        places = self.window(operands, "_by_gradient", {"j": 3}, lambda index: tirx.EQ(index["j"], long(QUERY)))
        stacked = by_group({"j": 3} | operands.output.axes)
        sums = operands.scattered(
            "sums", stacked, weights.__getitem__, terms.__getitem__, places._replace(counts=counts)
        )

        def gradient(j: int) -> Array:
            return operands.out(lambda index: sums[index | {"j": j}], j)

        return [gradient(j) for j in (VALUE, QUERY, KEY)]


def _by_gradient(index: Index, value: Expr, query: Expr, key: Expr) -> Expr:
    return when([index["j"] <= VALUE], value, when([index["j"] < KEY], query, key))
