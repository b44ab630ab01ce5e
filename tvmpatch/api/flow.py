"""`lookup` in the conventions of RAFT, RAFT-Stereo and GMFlow, which put x before y."""

import functools
import math

from ..core.plan import explaining
from ..frontends import calls
from ..frontends.base import Array
from . import checks, glue
from .moving import lookup

ALL_PAIRS = 2**28  # the most bytes that a volume of all pairs may take


class _Pyramid:
    _halved: tuple[int, ...]  # the axes that a level pools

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
        self._keep(first, second)

    def _keep(self, first: Array, second: Array) -> None:
        """With their channels last, as `lookup` reads them."""
        self._first = glue.dense(glue.permuted(first, 0, 2, 3, 1)) * self._scale
        self._levels = self._pooled(glue.dense(glue.permuted(second, 0, 2, 3, 1)), [axis - 1 for axis in self._halved])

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
    """RAFT's. Call it with `coords` `(N, 2, H, W)` for `(N, levels*(2r+1)**2, H, W)`, with the x shift slower.
    It makes no volume of all pairs."""

    _halved = 2, 3

    def __call__(self, coords: Array) -> Array:
        centres, first = _y_first(self._coordinates(coords, 2)), glue.permuted(self._first, 0, 3, 1, 2)
        costs = [
            lookup(first, glue.permuted(level, 0, 3, 1, 2), centres / 2**i, self._shifts)
            for i, level in enumerate(self._levels)
        ]
        joined = glue.dense(glue.joined([glue.permuted(each, 0, 1, 3, 2, 4, 5) for each in costs], 1))
        return joined.reshape(joined.shape[0], self.num_levels * len(self._shifts) ** 2, *joined.shape[-2:])


class CorrBlock1D(_Pyramid):
    """RAFT-Stereo's, along rows and from channel 0 of `coords`. It gives `(N, levels*(2r+1), H, W)`.

    A row has few pairs, so where they all fit they are multiplied once. Each pixel's products then lie end to end, with
    zeros between, as one long signal.
    """

    _halved = (3,)

    def _keep(self, first: Array, second: Array) -> None:
        batch, _, height, width = first.shape
        self._gap = 2 * self.radius + 2
        nbytes = batch * height * width * (2 * second.shape[3] + self.num_levels * self._gap) * first.dtype.itemsize
        self._paired = nbytes <= ALL_PAIRS and not calls.is_jax(first)  # places in the signal need float64
        if not self._paired:
            return super()._keep(first, second)
        products = glue.permuted(first * self._scale, 0, 2, 3, 1) @ glue.permuted(second, 0, 2, 1, 3)
        zeros = glue.filled((batch, height, width, self._gap), 0, products)
        self._first = glue.filled((batch, height, width, 1), 1, products)
        self._levels = [glue.joined([level, zeros], 3) for level in self._pooled(products, [3])]

    def __call__(self, coords: Array) -> Array:
        batch, _, height, width = self._shape
        x = self._coordinates(coords, 1, 2)[:, 0].reshape(batch * height, 1, width)
        costs = [self._read(level, x / 2**i) for i, level in enumerate(self._levels)]
        shape = batch, height, len(self._shifts), width
        return glue.dense(glue.joined([glue.permuted(each.reshape(shape), 0, 2, 1, 3) for each in costs], 1))

    def _read(self, level: Array, x: Array) -> Array:
        if not self._paired:
            return lookup(_by_row(self._first), _by_row(level), x, self._shifts)
        (batch, height, width, length), reach = level.shape, self.radius + 1
        # From there on outwards, all the costs and their slopes are 0.
        x = glue.typed(x, glue.library(x).float64).clip(-reach - 0.5, length - self._gap + reach - 1)
        signal = level.reshape(batch * height, 1, width * length)
        return lookup(_by_row(self._first), signal, x + glue.counting(width, x) * length, self._shifts)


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
