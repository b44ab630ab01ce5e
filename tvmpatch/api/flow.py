"""`lookup` in the conventions of RAFT, RAFT-Stereo and GMFlow, which put x before y."""

import math

from ..core.plan import explaining
from ..frontends.base import Array
from . import checks, glue
from .moving import lookup


class _Pyramid:
    """Keeps the features with their channels last, as `lookup` reads them. No volume of all pairs is made."""

    _halved: tuple[int, ...]  # the axes that a level pools

    def __init__(self, fmap1: Array, fmap2: Array, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = checks.integer("num_levels", num_levels), checks.integer("radius", radius, 0)
        with explaining(type(self).__name__):
            first, second = glue.adopted("fmap1", fmap1, 4), glue.adopted("fmap2", fmap2, 4)
            if any(first.shape[i] != second.shape[i] for i in range(4) if i not in self._halved):
                raise ValueError(f"fmap1 and fmap2 do not match: {tuple(first.shape)} and {tuple(second.shape)}")
            if any(second.shape[i] < 2 ** (self.num_levels - 1) for i in self._halved):
                raise ValueError(f"fmap2, of shape {tuple(second.shape)}, is too small for {num_levels} levels")
        self._first = glue.dense(glue.permuted(first, 0, 2, 3, 1)) * float(int(first.shape[1])) ** -0.5
        self._levels = [glue.dense(glue.permuted(second, 0, 2, 3, 1))]
        while len(self._levels) < self.num_levels:
            self._levels.append(self._pooled(self._levels[-1]))

    def _pooled(self, level: Array) -> Array:
        for axis in self._halved:
            before = (slice(None),) * (axis - 1)
            level = level[(*before, slice(0, -1, 2))] * 0.5 + level[(*before, slice(1, None, 2))] * 0.5
        return level

    def _coordinates(self, coords: Array, *counts: int) -> Array:
        with explaining(type(self).__name__):
            (batch, *size, _), coords = self._first.shape, glue.adopted("coords", coords, 4)
            return glue.precise(
                glue.shaped("coords", coords, batch, coords.shape[1] if coords.shape[1] in counts else 2, *size)
            )

    @property
    def _shifts(self) -> range:
        return range(-self.radius, self.radius + 1)


class CorrBlock(_Pyramid):
    """RAFT's. Call it with `coords` `(N, 2, H, W)` for `(N, levels*(2r+1)**2, H, W)`, with the x shift slower."""

    _halved = 2, 3

    def __call__(self, coords: Array) -> Array:
        centres, first = _y_first(self._coordinates(coords, 2)), glue.permuted(self._first, 0, 3, 1, 2)
        costs = [
            lookup(first, glue.permuted(level, 0, 3, 1, 2), centres / 2**i, self._shifts)
            for i, level in enumerate(self._levels)
        ]
        joined = glue.joined([glue.permuted(each, 0, 1, 3, 2, 4, 5) for each in costs], 1)
        return joined.reshape(joined.shape[0], self.num_levels * len(self._shifts) ** 2, *joined.shape[-2:])


class CorrBlock1D(_Pyramid):
    """RAFT-Stereo's, along rows and from channel 0 of `coords`. It gives `(N, levels*(2r+1), H, W)`."""

    _halved = (3,)

    def __call__(self, coords: Array) -> Array:
        batch, height, width, _ = self._first.shape
        centres, first = self._coordinates(coords, 1, 2)[:, 0].reshape(batch * height, 1, width), _by_row(self._first)
        costs = [lookup(first, _by_row(level), centres / 2**i, self._shifts) for i, level in enumerate(self._levels)]
        shape = batch, height, len(self._shifts), width
        return glue.dense(glue.joined([glue.permuted(each.reshape(shape), 0, 2, 1, 3) for each in costs], 1))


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
