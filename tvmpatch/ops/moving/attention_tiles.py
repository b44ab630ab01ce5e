"""Attention and its gradients as dense matrix products, between the rows and the columns of some `walks`.

The result and the queries' gradient come from a walk of the queries. The other gradients come from a walk of the keys,
which reads each query's `Softmax` from the first. So each element of a gradient has one writer. If the tiles of a head
take turns, the first walk can instead add to the keys' gradients, and that needs two products less.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...core.dtypes import real_type
from ...core.op import Buffer
from ..parts.lazy_tvm import tirx
from ..parts.numerics import bits_type
from ..parts.stages import Array, Expr, Index, Term, placeholder
from .operands import flattened
from .walk_products import AttentionCall, WalkProducts
from .walks import AdditionalWalk, Tiling, Walk

# The keys' walks give these gradients.
OF_KEYS = {Walk: ["value", "key", "bias"], AdditionalWalk: ["additional_value", "additional_key"]}


class Softmax(NamedTuple):
    """What the gradients need of each query's softmax."""

    peak: Term
    share: Term  # This is 1 over the sum of the exponentials.
    mean: Term | None = None  # This is the weighted mean of the weights' gradients, times the share.


def define(op: Any, wanted: Mapping[str, Buffer], word: Expr, tiling: Tiling) -> list[Array]:
    """`wanted` has the results. Each is under "mixed", "lse", or the name of the input whose gradient it is."""
    inputs = {buffer.name: placeholder(flattened(buffer)) for buffer in op.inputs}
    real = real_type(op.dtype)
    scale = tirx.reinterpret(real, word.astype(bits_type(real)))
    results = {name: flattened(buffer) for name, buffer in wanted.items()}
    attention = _Attention(op, inputs, results, scale, tiling)
    gradients = attention.gradients_in_turn if tiling.in_turn else attention.gradients
    return [*inputs.values(), *(attention.forward() if "mixed" in wanted else gradients())]


class _Attention(AttentionCall):
    """The ways to put walks together."""

    def forward(self) -> list[Array]:
        walk = WalkProducts(self, Walk(self.op, "queries", self.tiling, of_keys=False))
        peak, exp_scores, total = walk.exponentials()
        share = walk.share(total)
        sums = walk.mix("sums", exp_scores, "value")
        results = [walk.store(self.wanted["mixed"], lambda index: sums[index] * share[index])]
        if "lse" in self.wanted:
            ln2 = walk.constant(math.log(2))
            results.append(walk.store(self.wanted["lse"], lambda index: peak[index] * ln2 + tirx.log(total[index])))
        return results

    def gradients_in_turn(self) -> list[Array]:
        walk = WalkProducts(self, Walk(self.op, "queries", self.tiling, of_keys=False))
        _, exp_scores, total = walk.exponentials()
        share = walk.share(total)
        real_share = walk.of_rows("real_share", lambda index: walk.if_real(index, share[index]))
        results = []
        if "value" in self.inputs:  # The values' own gradient needs no more than the weights.
            weighted, mean = walk.weighted_slopes(exp_scores, share)
            centred = walk.centred(exp_scores, weighted, mean)
        if "query" in self.wanted:
            sums = walk.mix("sums", centred, "key")
            results.append(walk.store(self.wanted["query"], lambda index: sums[index] * share[index] * self.scale))
        if "key" in self.wanted:
            results += walk.spread("key", centred, "query", lambda index: real_share[index] * self.scale)
        if "value" in self.wanted:
            results += walk.spread("value", exp_scores, "mixed", real_share.__getitem__)
        if "bias" in self.wanted:
            results.append(walk.bias.gradient(self.wanted["bias"], lambda index: centred[index] * share[index]))
        return results

    def gradients(self) -> list[Array]:
        tiling = self.tiling
        # With room for only one sum, the queries' gradient waits for their softmax, as the others do.
        comes_first = "query" in self.wanted and tiling.most_sums > 1
        results, softmax = self._first_walk(comes_first)
        if not comes_first:
            results += self._later_walk(Walk, False, softmax, ["query"])
        for kind, names in OF_KEYS.items():
            for together in [names] if tiling.most_sums > 1 else [names[:1], names[1:]]:
                results += self._later_walk(kind, True, softmax, together)
        return results

    def _first_walk(self, with_gradient: bool) -> tuple[list[Array], Softmax]:
        """Store each query's softmax, and perhaps give the queries' gradient."""
        walk = WalkProducts(self, Walk(self.op, "queries", self.tiling, of_keys=False))
        peak, exp_scores, total = walk.exponentials()
        share = walk.share(total)
        found = {"peak": peak, "share": share}
        results = []
        if "value" in self.inputs:  # The values' own gradient needs no more than the weights.
            weighted, mean = walk.weighted_slopes(exp_scores, share)
            found["mean"] = walk.of_rows("shared_mean", lambda index: mean[index] * share[index])
        if with_gradient:
            sums = walk.centred_mix(exp_scores, weighted, mean)
            results.append(walk.store(self.wanted["query"], lambda index: sums(index) * share[index] * self.scale))

        per_query = {"n": self.op.batch, **self.op.query_heads, "q": self.op.points}
        stored = {name: walk.store(Buffer(name, walk.real, per_query), row.__getitem__) for name, row in found.items()}
        return results, Softmax(**{name: array.__getitem__ for name, array in stored.items()})

    def _later_walk(self, kind: type[Walk], of_keys: bool, stored: Softmax, names: list[str]) -> list[Array]:
        """Those of the gradients of these names that are wanted."""
        names = [name for name in names if name in self.wanted]
        if not names:
            return []
        walk = WalkProducts(self, kind(self.op, f"for_{names[0]}", self.tiling, of_keys))
        peak, share, mean = (each and walk.of_queries(name, each) for name, each in stored._asdict().items())
        scores = walk.scores()

        def exp_score(index: Index) -> Expr:
            return tirx.exp2(scores(index) - peak[index])

        exp_scores = walk.of_pairs("exp_scores", exp_score)
        if set(names) - {"value", "additional_value"}:
            slopes = walk.slopes()
            changes = walk.of_pairs("changes", lambda at: exp_scores[at] * (slopes[at] * share[at] - mean[at]))

        def gradient(name: str) -> Array:
            if name == "bias":
                return walk.bias.gradient(self.wanted[name], changes.__getitem__)
            if name.endswith("value"):
                weights = walk.of_pairs("weights", lambda index: exp_scores[index] * share[index])
                return walk.store(self.wanted[name], walk.mix("value_sums", weights, "mixed").__getitem__)
            sums = walk.mix("sums", changes, "key" if name == "query" else "query")
            return walk.store(self.wanted[name], lambda index: sums[index] * self.scale)

        return list(map(gradient, names))
