"""`lookup` in the conventions of RAFT, RAFT-Stereo and GMFlow, which put x before y."""

import functools
import math
from typing import Any

from ..core.plan import explaining
from ..frontends import calls
from ..frontends.base import Array
from . import checks, glue
from .moving import lookup

ALL_PAIRS = 2**28  # the most bytes that a volume of all pairs may take


class _Pyramid:
    """Where the products of all pairs fit, they are multiplied once. Those of all the pixels then lie end to end, with
    a gap of zeros after each, as one long image of one channel."""

    _halved: tuple[int, ...]  # the axes that a level pools
    _most_paired: float = math.inf  # of their pixels, for all pairs to pay

    def __init__(self, fmap1: Array, fmap2: Array, num_levels: int = 4, radius: int = 4) -> None:
        with explaining(type(self).__name__):
            self.num_levels, self.radius = checks.integer("num_levels", num_levels), checks.integer("radius", radius, 0)
            first, second = glue.adopted("fmap1", fmap1, 4), glue.adopted("fmap2", fmap2, 4)
            checks.floats(fmap1=glue.spec(first), fmap2=glue.spec(second))
            if any(first.shape[i] != second.shape[i] for i in range(4) if i not in self._halved):
                raise ValueError(f"fmap1 and fmap2 do not match: {tuple(first.shape)} and {tuple(second.shape)}")
            if any(second.shape[i] < 2 ** (self.num_levels - 1) for i in self._halved):
                raise ValueError(f"fmap2, of shape {tuple(second.shape)}, is too small for {num_levels} levels")
            self._scale = checks.integer("the channels", int(first.shape[1])) ** -0.5
        self._shape, self._shifts = first.shape, range(-self.radius, self.radius + 1)
        self._gap, (batch, _, height, width) = 2 * self.radius + 2, first.shape
        self._paired = self._pairs_pay(first, [second.shape[i] for i in self._halved])
        if self._paired:
            products = self._products(glue.permuted(first * self._scale, 0, 2, 3, 1), second)
            self._first = glue.filled((batch, height, width, 1), 1, products[0])
            gaps = (glue.filled((*each.shape[:3], self._gap, *each.shape[4:]), 0, each) for each in products)
            self._levels = [glue.joined(pair, 3) for pair in zip(products, gaps)]
        else:  # with their channels last, as `lookup` reads them
            self._first = glue.dense(glue.permuted(first, 0, 2, 3, 1)) * self._scale
            self._levels = self._pooled(glue.dense(glue.permuted(second, 0, 2, 3, 1)), [i - 1 for i in self._halved])

    def _pairs_pay(self, first: Array, size: list[Any]) -> bool:
        """Not in a graph that must serve other sizes, nor in JAX, as places in the long image need float64."""
        levels = [[extent // 2**level for extent in size] for level in range(self.num_levels)]
        each = sum([(length + self._gap) * math.prod(others) for length, *others in levels])
        nbytes = first.shape[0] * first.shape[2] * first.shape[3] * each * first.dtype.itemsize
        known = type(nbytes) is int and not calls.is_jax(first)
        return known and nbytes <= ALL_PAIRS and math.prod(size) <= self._most_paired

    def _products(self, first: Array, second: Array) -> list[Array]:
        """By level, as `(N, H, W, *size)`. The channels of `first` come last."""
        raise NotImplementedError

    def _placed(self, x: Array, length: int) -> Array:
        """From each pixel's position in its own products, along the last axis of `x`, to that in the long image."""
        reach = self.radius + 1  # from there on outwards, all the costs and their slopes are 0
        x = glue.typed(x, glue.library(x).float64).clip(-reach - 0.5, length - self._gap + reach - 1)
        return x + glue.counting(x.shape[-1], x) * length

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
        flat = (rows @ each.reshape(batch, channels, each.shape[2] * each.shape[3]) for each in levels)
        return [each.reshape(batch, height, width, *level.shape[2:]) for each, level in zip(flat, levels)]

    def __call__(self, coords: Array) -> Array:
        centres = _y_first(self._coordinates(coords, 2))
        costs = [self._read(level, centres / 2**i) for i, level in enumerate(self._levels)]
        joined = glue.dense(glue.joined([glue.permuted(each, 0, 1, 3, 2, 4, 5) for each in costs], 1))
        return joined.reshape(joined.shape[0], self.num_levels * len(self._shifts) ** 2, *joined.shape[-2:])

    def _read(self, level: Array, centres: Array) -> Array:
        first = glue.permuted(self._first, 0, 3, 1, 2)
        if not self._paired:
            return lookup(first, glue.permuted(level, 0, 3, 1, 2), centres, self._shifts)
        batch, height, width, length, across = level.shape
        y = self._placed(centres[:, :1].reshape(batch, 1, height * width), length).reshape(batch, 1, height, width)
        centres = glue.joined([y, glue.typed(centres[:, 1:], y.dtype)], 1)
        return lookup(first, level.reshape(batch, 1, height * width * length, across), centres, self._shifts)


class CorrBlock1D(_Pyramid):
    """RAFT-Stereo's, along rows and from channel 0 of `coords`. It gives `(N, levels*(2r+1), H, W)`."""

    _halved = (3,)

    def _products(self, first: Array, second: Array) -> list[Array]:
        return self._pooled(first @ glue.permuted(second, 0, 2, 1, 3), [3])

    def __call__(self, coords: Array) -> Array:
        batch, _, height, width = self._shape
        x = self._coordinates(coords, 1, 2)[:, 0].reshape(batch * height, 1, width)
        costs = [self._read(level, x / 2**i) for i, level in enumerate(self._levels)]
        shape = batch, height, len(self._shifts), width
        return glue.dense(glue.joined([glue.permuted(each.reshape(shape), 0, 2, 1, 3) for each in costs], 1))

    def _read(self, level: Array, x: Array) -> Array:
        if not self._paired:
            return lookup(_by_row(self._first), _by_row(level), x, self._shifts)
        batch, height, width, length = level.shape
        signal = level.reshape(batch * height, 1, width * length)
        return lookup(_by_row(self._first), signal, self._placed(x, length), self._shifts)


def _by_row(features: Array) -> Array:
    batch, height, width, channels = features.shape
    return glue.permuted(features.reshape(batch * height, width, channels), 0, 2, 1)


def _y_first(pairs: Array) -> Array:
    return glue.joined([pairs[:, 1:], pairs[:, :1]], 1)


def local_correlation_with_flow(
    feature0: Array, feature1: Array, flow: Array, local_radius: int, padding_mode: str = "zeros", dilation: int = 1
) -> Array:
    """GMFlow's: two `(N, C, H, W)` compared around `p + flow[p]`, as `(N, (2r+1)**2, H, W)` with the y shift slower."""
    with explaining("local_correlation_with_flow"):
        batch, channels, height, width = (feature0 := glue.adopted("feature0", feature0, 4)).shape
        flow = glue.precise(glue.shaped("flow", flow, batch, 2, height, width))
        reach, step = checks.integer("local_radius", local_radius, 0), checks.integer("dilation", dilation)
        mode = "replicate" if checks.word("padding_mode", padding_mode, ("zeros", "border")) == "border" else "zeros"
        rows, columns = glue.counting(height, flow)[:, None], glue.counting(width, flow)
        centres = glue.joined([flow[:, 1:] + rows, flow[:, :1] + columns], 1)
        costs = lookup(feature0, feature1, centres, range(-reach * step, reach * step + 1, step), pad_mode=mode)
        return costs.reshape(batch, (2 * reach + 1) ** 2, height, width) / math.sqrt(int(channels))
