"""`lookup` in the conventions of RAFT, RAFT-Stereo and UniMatch, which put x before y.

They work in float32 at least, and round once: in a half type, a sum could overflow before it is scaled or pooled.
"""

import functools
import math
import numbers
from typing import Any

from ..core.plan import explaining
from ..frontends import calls
from ..frontends.base import Array
from . import checks, glue
from .keywords import with_synonyms
from .moving import lookup

ALL_PAIRS = 2**28  # the most bytes that a volume of all pairs may take
MOST_LEVELS = 49  # no array is long enough for more
GRID_SAMPLE_MODES = {"zeros": "zeros", "border": "replicate", "reflection": "reflect"}


class _Pyramid:
    """Where the products of all pairs fit, they are multiplied once. Those of all the pixels then lie end to end, with
    a gap of zeros after each, as one long image of one channel."""

    _halved: tuple[int, ...]  # the axes that a level pools
    _most_paired: float = math.inf  # of their pixels, for all pairs to pay

    def __init__(self, fmap1: Array, fmap2: Array, num_levels: int = 4, radius: int = 4) -> None:
        self._node = calls.fx_node(type(self), (fmap1, fmap2, num_levels, radius), {})
        if self._node is not None:
            return
        with explaining(type(self).__name__):
            self.num_levels, self.radius = checks.integer("num_levels", num_levels), checks.integer("radius", radius, 0)
            first, second = glue.of_one_type(
                fmap1=glue.adopted("fmap1", fmap1, 4), fmap2=glue.adopted("fmap2", fmap2, 4)
            )
            if any(first.shape[i] != second.shape[i] for i in range(4) if i not in self._halved):
                raise ValueError(f"fmap1 and fmap2 do not match: {tuple(first.shape)} and {tuple(second.shape)}")
            if any(second.shape[i] < 2 ** (min(self.num_levels, MOST_LEVELS) - 1) for i in self._halved):
                raise ValueError(f"fmap2, of shape {tuple(second.shape)}, is too small for {num_levels} levels")
            scale = checks.integer("the channels", int(first.shape[1])) ** -0.5
        self._shape, self._dtype, self._gap = first.shape, first.dtype, 2 * self.radius + 2
        first, second = glue.precise(first), glue.precise(second)
        batch, _, height, width = first.shape
        self._paired = self._pairs_pay(first, second)
        if self._paired:
            products = self._products(glue.permuted(first * scale, 0, 2, 3, 1), second)
            self._first = glue.filled((batch, height, width, 1), 1, products[0])
            gaps = (glue.filled((*each.shape[:3], self._gap, *each.shape[4:]), 0, each) for each in products)
            self._levels = [glue.joined(pair, 3) for pair in zip(products, gaps)]
        else:  # with their channels last, as `lookup` reads them. The caller may go on to overwrite its features.
            self._first = glue.dense(glue.permuted(first, 0, 2, 3, 1)) * scale
            self._levels = self._pooled(glue.copied(glue.permuted(second, 0, 2, 3, 1)), [i - 1 for i in self._halved])

    def __call__(self, coords: Array) -> Array:
        if self._node is not None:
            return self._node(coords)
        return glue.dense(glue.rounded(self._costs(coords), self._dtype))

    def _costs(self, coords: Array) -> Array:
        raise NotImplementedError

    @property
    def _shifts(self) -> range:
        return range(-self.radius, self.radius + 1)

    def _pairs_pay(self, first: Array, second: Array) -> bool:
        """Not in a graph that must serve other sizes, nor in JAX, which seldom has the long image's float64."""
        size = [second.shape[i] for i in self._halved]
        if calls.is_jax(first) or calls.is_jax(second) or not glue.are_fixed(first, *first.shape, *size):
            return False
        levels = [[extent // 2**level for extent in size] for level in range(self.num_levels)]
        each = sum([(length + self._gap) * math.prod(others) for length, *others in levels])
        nbytes = first.shape[0] * first.shape[2] * first.shape[3] * each * first.dtype.itemsize
        return nbytes <= ALL_PAIRS and math.prod(size) <= self._most_paired

    def _products(self, first: Array, second: Array) -> list[Array]:
        """By level, as `(N, H, W, *size)`. The channels of `first` come last."""
        raise NotImplementedError

    def _read_pairs(self, level: Array, centres: Array) -> Array:
        """`level` is `(B, Q, *size)`, with the products of Q pixels, and `centres` `(B, rank, Q)`."""
        (batch, pixels, length, *others), ones = level.shape, self._first
        if calls.is_jax(centres) or level.dtype.itemsize == 8:
            # A place in the long image would lose digits, with no float64 or beside float64 features.
            # So each pixel's products are read as an image of their own.
            ones = ones.reshape(batch * pixels, 1, *[1] * centres.shape[1])
            own = glue.permuted(centres, 0, 2, 1).reshape(batch * pixels, centres.shape[1], *ones.shape[2:])
            costs = lookup(ones, level.reshape(batch * pixels, 1, length, *others), own, self._shifts)
            return glue.permuted(costs.reshape(batch, pixels, len(self._shifts) ** centres.shape[1]), 0, 2, 1)
        centres, reach = glue.typed(centres, glue.library(centres).float64), self.radius + 1
        near = centres[:, :1].clip(-reach - 0.5, length - self._gap + reach - 1)  # further out, all costs are 0
        places = glue.joined([near + glue.counting(pixels, near) * length, centres[:, 1:]], 1)
        queries = (pixels, *[1] * len(others))
        image = level.reshape(batch, 1, pixels * length, *others)
        return lookup(
            ones.reshape(batch, 1, *queries), image, places.reshape(*places.shape[:2], *queries), self._shifts
        )

    def _pooled(self, finest: Array, axes: list[int]) -> list[Array]:
        levels = [finest]
        while len(levels) < self.num_levels:
            levels.append(functools.reduce(glue.halved, axes, levels[-1]))
        return levels

    def _coordinates(self, coords: Array, *counts: int) -> Array:
        with explaining(type(self).__name__):
            (batch, _, *size), count = self._shape, glue.adopted("coords", coords, 4).shape[1]
            return glue.precise(glue.shaped("coords", coords, batch, count if count in counts else 2, *size))


class CorrBlock(_Pyramid):
    """RAFT's. Call it with `coords` `(N, 2, H, W)` for `(N, levels*(2r+1)**2, H, W)`, with the x shift slower."""

    _halved = 2, 3
    _most_paired = 2000  # their products cost about as much as six lookups

    def _products(self, first: Array, second: Array) -> list[Array]:
        batch, height, width, channels = first.shape
        rows, levels = first.reshape(batch, height * width, channels), self._pooled(second, [2, 3])
        flat = (glue.product(rows, each.reshape(batch, channels, each.shape[2] * each.shape[3])) for each in levels)
        return [each.reshape(batch, height, width, *level.shape[2:]) for each, level in zip(flat, levels)]

    def _costs(self, coords: Array) -> Array:
        (batch, _, height, width), side = self._shape, 2 * self.radius + 1
        centres = _y_first(self._coordinates(coords, 2))
        costs = [self._read(level, centres / 2**i) for i, level in enumerate(self._levels)]
        x_first = [glue.permuted(each.reshape(batch, side, side, height, width), 0, 2, 1, 3, 4) for each in costs]
        return glue.joined(x_first, 1).reshape(batch, self.num_levels * side * side, height, width)

    def _read(self, level: Array, centres: Array) -> Array:
        if not self._paired:
            return lookup(
                glue.permuted(self._first, 0, 3, 1, 2), glue.permuted(level, 0, 3, 1, 2), centres, self._shifts
            )
        batch, height, width, *size = level.shape
        return self._read_pairs(level.reshape(batch, height * width, *size), centres.reshape(batch, 2, height * width))


class CorrBlock1D(_Pyramid):
    """RAFT-Stereo's, along rows and from channel 0 of `coords`. It gives `(N, levels*(2r+1), H, W)`."""

    _halved = (3,)

    def _products(self, first: Array, second: Array) -> list[Array]:
        return self._pooled(glue.product(first, glue.permuted(second, 0, 2, 1, 3)), [3])

    def _costs(self, coords: Array) -> Array:
        batch, _, height, width = self._shape
        x = self._coordinates(coords, 1, 2)[:, 0].reshape(batch * height, 1, width)
        costs = [self._read(level, x / 2**i) for i, level in enumerate(self._levels)]
        shape = batch, height, 2 * self.radius + 1, width
        return glue.joined([glue.permuted(each.reshape(shape), 0, 2, 1, 3) for each in costs], 1)

    def _read(self, level: Array, x: Array) -> Array:
        if not self._paired:
            return lookup(_by_row(self._first), _by_row(level), x, self._shifts)
        batch, height, width, length = level.shape
        return self._read_pairs(level.reshape(batch * height, width, length), x)


def _by_row(features: Array) -> Array:
    batch, height, width, channels = features.shape
    return glue.permuted(features.reshape(batch * height, width, channels), 0, 2, 1)


def _y_first(pairs: Array) -> Array:
    return glue.joined([pairs[:, 1:], pairs[:, :1]], 1)


@with_synonyms
def local_correlation_with_flow(
    feature0: Array, feature1: Array, flow: Any, local_radius: int, padding_mode: str = "zeros", dilation: int = 1
) -> Array:
    """UniMatch's: two `(N, C, H, W)` compared around `p + flow[p]`, as `(N, (2r+1)**2, H, W)` with the y shift slower.
    `flow` may be one number, such as 0."""
    with explaining("local_correlation_with_flow"):
        first, second = glue.of_one_type(
            feature0=glue.adopted("feature0", feature0, 4), feature1=glue.adopted("feature1", feature1, 4)
        )
        (batch, channels, height, width), dtype = first.shape, first.dtype
        first, second = glue.precise(first), glue.precise(second)
        if isinstance(flow, numbers.Real):
            flow = glue.filled((batch, 2, height, width), float(flow), first)
        flow = glue.precise(glue.shaped("flow", flow, batch, 2, height, width))
        reach, step = checks.integer("local_radius", local_radius, 0), checks.integer("dilation", dilation)
        mode = GRID_SAMPLE_MODES[checks.word("padding_mode", padding_mode, [*GRID_SAMPLE_MODES])]
        rows, columns = glue.counting(height, flow)[:, None], glue.counting(width, flow)
        centres = glue.joined([flow[:, 1:] + rows, flow[:, :1] + columns], 1)
        costs = lookup(first, second, centres, range(-reach * step, reach * step + 1, step), pad_mode=mode)
        return glue.rounded(costs.reshape(batch, (2 * reach + 1) ** 2, height, width) / math.sqrt(int(channels)), dtype)
