"""The stages of one of attention's walks that hold numbers: its products, and the softmax between them.

Scores are multiplied by log2(e), as processors have a quick `exp2`.
"""

import math
from typing import Any, NamedTuple

from ...core.dtypes import real_type
from ...core.geometry import Dim
from ...core.op import Buffer
from ..parts.lazy_tvm import tirx
from ..parts.numerics import narrow, widen
from ..parts.roles import Role
from ..parts.stages import Array, Expr, Index, Term, greatest, scattered, stage, summed, when
from .attention_bias import LOG2_E, WalkBias
from .walks import AdditionalWalk, Tiling, Walk


class AttentionCall(NamedTuple):
    """What all the walks of a definition share."""

    op: Any
    inputs: dict[str, Array]
    wanted: dict[str, Buffer]
    scale: Expr
    tiling: Tiling


class WalkProducts:
    def __init__(self, call: AttentionCall, walk: Walk) -> None:
        self.op, self.inputs, self.wanted, self.scale, self.tiling = call
        self.walk = walk
        self.real = real_type(self.op.dtype)
        self.per_row = walk.heads | walk.tiles | walk.rows
        self.per_pair = walk.heads | walk.tiles | walk.columns | walk.rows
        self.has_bias = "bias" in self.inputs and not isinstance(walk, AdditionalWalk)
        if self.has_bias:
            self.bias = WalkBias(walk, self.inputs["bias"])
        self._under: dict[str, Term] = {}

    def constant(self, value: float) -> Expr:
        return tirx.const(value, self.real)

    def of_rows(self, name: str, element: Term) -> Array:
        return self.walk.stage(name, self.per_row, element)

    def of_pairs(self, name: str, element: Term) -> Array:
        return self.walk.of_columns(name, self.walk.heads, element, None, self.walk.rows)

    def of_queries(self, name: str, stored: Term) -> Array:
        """A number of each query, whether those are the rows or the columns."""
        walk = self.walk
        if not walk.of_keys:
            return self.of_rows(name, lambda index: stored(index | {"q": walk.row_pixels[index]}))

        def of_column(index: Index) -> Expr:
            return stored(walk.query_head(index) | {"q": walk.pixels[index]})

        return walk.of_columns(name, walk.heads, of_column, Role.COLUMN_COPY)

    # Reading the arrays

    def read_own(self, name: str, index: Index) -> Expr:
        return self._at(name, index, self.walk.row_pixels[index])

    def _at(self, name: str, index: Index, pixel: Expr) -> Expr:
        return self.inputs[name][index | {"q": pixel, "x0": pixel}]

    def _channels(self, name: str) -> dict[str, Dim]:
        step = self.tiling.channel_step
        return {"c": -(-self.inputs[name].axes["c"] // step) * step}

    def _copied(self, name: str, index: Index, element: Expr) -> Expr:
        channels = self.inputs[name].axes["c"]
        element = element if self.tiling.in_one_pass else widen(element, self.op.dtype, self.real)
        return when([index["c"] < channels] if channels % self.tiling.channel_step else [], element)

    def _reader(self, copy: Array) -> Term:
        if self.tiling.in_one_pass:
            return lambda index: widen(copy[index], self.op.dtype, self.real)
        return copy.__getitem__

    def own(self, name: str) -> Term:
        """The rows' channels."""
        walk = self.walk
        name = f"additional_{name}" if isinstance(walk, AdditionalWalk) else name
        axes = walk.heads | walk.tiles | self._channels(name) | walk.rows
        copy = walk.stage(
            f"own_{name}", axes, lambda at: self._copied(name, at, self.read_own(name, at)), Role.ROW_COPY
        )
        return self._reader(copy)

    def under(self, name: str) -> Term:
        """The columns' channels."""
        walk = self.walk

        def element(index: Index) -> Expr:
            pixel = walk.pixels[index]
            found = self._at(name, walk.query_head(index), pixel)
            if walk.additional:
                found = when([pixel >= 0], found, self._at(f"additional_{name}", index, pixel + walk.additional))
            return self._copied(name, index, found)

        if name not in self._under:
            copy = walk.of_columns(f"under_{name}", walk.heads, element, Role.COLUMN_COPY, self._channels(name))
            self._under[name] = self._reader(copy)
        return self._under[name]

    def store(self, result: Buffer, element: Term) -> Array:
        """Each row goes to its own pixel."""
        walk = self.walk
        places = {"q" if "q" in result.axes else "x0": walk.targets.__getitem__}

        def term(index: Index) -> Expr:
            return narrow(element(index), result.dtype)

        return scattered(result.name, result.axes, walk.tiles | walk.rows, places, term, walk=walk.name, once=True)

    # Products

    def _dots(self, name: str, of_query: str, of_key: str) -> Array:
        """The dot products of all the pairs."""
        walk = self.walk
        rows, columns = (of_key, of_query) if walk.of_keys else (of_query, of_key)
        own = self.own(rows)
        under = self.under(columns)

        def term(index: Index) -> Expr:
            return when(walk.has_chunk(index), own(index) * under(index))

        return walk.made_by(summed, name, self.per_pair, self._channels(columns), term, role=Role.DOTS)

    def scores(self) -> Term:
        """They are -inf where a row does not see a column."""
        walk = self.walk
        dots = self._dots("dots", "query", "key")
        meets = None
        if self.tiling.in_one_pass:
            axes = walk.tiles | {"m": walk.columns["m"]} | walk.rows
            meets = walk.stage("meets", axes, lambda at: walk.may_see_chunk(at).astype("int32"), Role.CHUNK_TEST)

        def score(index: Index) -> Expr:
            found = dots[index] * (self.scale * self.constant(LOG2_E))
            if self.has_bias:
                found += self.bias.read(index)
            is_seen = tirx.all(meets[index] > 0, walk.sees(index)) if meets else walk.sees(index)
            return tirx.Select(is_seen, found, self.constant(-math.inf))

        return score

    def slopes(self) -> Array:
        """The gradient of each weight."""
        return self._dots("value_dots", "mixed", "value")

    def exponentials(self) -> tuple[Array, Array, Array]:
        """Each row's peak score, the exponentials of its scores below that, and their total."""
        walk = self.walk
        scores = self.of_pairs("scores", self.scores())

        def score(index: Index) -> Expr:
            return when(walk.has_chunk(index), scores[index], self.constant(-math.inf))

        peak = walk.made_by(greatest, "peak", self.per_row, walk.columns, score, role=Role.PEAK)
        exp_scores = self.of_pairs("exp_scores", lambda index: tirx.exp2(scores[index] - peak[index]))
        total = self._sum("total", {}, lambda index: when(walk.has_chunk(index), exp_scores[index]))
        return peak, exp_scores, total

    def _sum(self, name: str, channels: dict[str, Dim], term: Term, role: Role | None = None) -> Array:
        return self.walk.made_by(summed, name, self.per_row | channels, self.walk.columns, term, role=role)

    def _if_seen(self, index: Index, term: Expr) -> Expr:
        """A NaN in a column that a row does not see must not reach its sum, though its weight is 0."""
        return when([*self.walk.has_chunk(index), self.walk.sees(index)], term)

    def weighted_slopes(self, exp_scores: Array, share: Array) -> tuple[Array, Array]:
        """The `slopes` times the exponentials, and their mean. That of `lse` acts as a lower mean would."""
        slopes = self.slopes()
        weighted = self.of_pairs("weighted", lambda index: exp_scores[index] * slopes[index])
        total = self._sum("weighted_total", {}, lambda index: self._if_seen(index, weighted[index]), Role.SEEN_TOTAL)

        def mean(index: Index) -> Expr:
            found = total[index] * share[index]
            return found - self.read_own("d_lse", index) if "d_lse" in self.inputs else found

        return weighted, self.of_rows("mean", mean)

    def centred(self, exp_scores: Array, weighted: Array, mean: Array) -> Array:
        """The gradient of each score, over its row's share."""
        return self.of_pairs("centred", lambda index: weighted[index] - mean[index] * exp_scores[index])

    def if_real(self, index: Index, number: Expr) -> Expr:
        """A row that only repeats another has 0."""
        return tirx.Select(self.walk.targets[index] >= 0, number, self.constant(0))

    def share(self, total: Array) -> Array:
        return self.of_rows("share", lambda index: self.constant(1) / total[index])

    def mix(self, name: str, weights: Array, array: str) -> Array:
        """The weighted sum of the columns that a row sees."""
        under = self.under(array)
        return self._sum(name, self._channels(array), lambda at: self._if_seen(at, weights[at] * under(at)), Role.SUMS)

    def centred_mix(self, exp_scores: Array, weighted: Array, mean: Array) -> Term:
        """The keys, mixed by `weighted - mean * exp_scores`. In one pass the mean is known only at the end, so each
        part has a sum of its own."""
        if not self.tiling.in_one_pass:
            return self.mix("sums", self.centred(exp_scores, weighted, mean), "key").__getitem__
        by_weighted = self.mix("sums", weighted, "key")
        by_scores = self.mix("plain_sums", exp_scores, "key")
        return lambda index: by_weighted[index] - mean[index] * by_scores[index]

    def spread(self, name: str, weights: Array, array: str, factor: Term) -> list[Array]:
        """The gradients of the keys or the values. Each column gets the weighted sum of the rows that see it, and adds
        that to its pixel in a plane for the head. The additional keys come first there."""
        walk, op = self.walk, self.op
        channels = self._channels(array)

        def own(index: Index) -> Expr:
            return self._copied(array, index, self.read_own(array, index)) * factor(index)

        def term(index: Index) -> Expr:
            return self._if_seen(index, weights[index] * rows[index])

        rows = walk.stage(f"scaled_{array}", self.per_row | channels, own)
        per_column = walk.heads | walk.tiles | walk.columns | channels
        sums = walk.made_by(summed, f"{name}_columns", per_column, walk.rows, term, role=Role.SUMS)
        axes = {"n": op.batch, **op.key_heads, "x0": op.additional + op.points} | channels
        over = {axis: extent for axis, extent in per_column.items() if axis not in axes}
        places = {"x0": lambda index: walk.pixels[index] + op.additional}
        plane = walk.made_by(
            scattered, f"{name}_plane", axes, over, places, sums.__getitem__, walk.has_chunk, role=Role.PLANE
        )

        def copy(result: Buffer, start: int) -> Array:
            def element(index: Index) -> Expr:
                return narrow(plane[index | {"x0": index["x0"] + start}], result.dtype)

            return stage(result.name, result.axes, element, Role.PLANE_COPY)

        starts = {name: op.additional, f"additional_{name}": 0}
        return [copy(self.wanted[each], start) for each, start in starts.items() if each in self.wanted]
