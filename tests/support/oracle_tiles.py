"""`map_tiles` as a plain loop over tiles, in float64."""

import itertools
import math
from fractions import Fraction

import numpy as np

from tests.support import oracle


def placed(function, x, kernel, stride, halo=0, weights="gaussian", mask=None, pad_mode="zeros", pad_value=0, scale=1):
    """For each tile that is run, its result and its weights on an image of their own, with NaN for no weight.
    `x` is (N, C, *size), and `function` returns whole tiles."""
    size, rank = np.array(x.shape[2:]), x.ndim - 2
    kernel, stride, halo = (np.array(oracle.each(value, rank)) for value in (kernel, stride, halo))
    scale = [Fraction(each) for each in np.broadcast_to(scale, rank).tolist()]
    inner = kernel - 2 * halo
    lacking = np.maximum(inner - size, 0)
    before = lacking // 2 - lacking // 2 % [each.denominator for each in scale]  # where the result has a whole pixel
    pads = [(0, 0), (0, 0), *zip(halo + before, halo + lacking - before)]
    mode = {"constant_values": pad_value} if pad_mode == "zeros" else {"mode": oracle.NUMPY_MODES[pad_mode]}
    padded = np.pad(x, pads, **mode)
    mask = np.pad(np.ones(size, bool) if mask is None else mask, [*zip(before, lacking - before)])

    def box(start, extent, factors=scale):
        return tuple(slice(int(a * by), int((a + n) * by)) for a, n, by in zip(start, extent, factors))

    shape = [int(n * by) for n, by in zip(inner, scale)]
    if isinstance(weights, str):
        table = oracle.window_weights(None if weights == "constant" else weights, shape)
    else:
        table = weights[np.ix_(*(((np.arange(n) + 0.5) * had / n).astype(int) for n, had in zip(shape, inner)))]
    starts = [sorted({min(at, n - k) for at in range(0, n, s)}) for n, k, s in zip(mask.shape, inner, stride)]
    like = function(padded[..., *box([0] * rank, kernel, [1] * rank)])
    canvas = (*like.shape[:2], *(int(n * by) for n, by in zip(mask.shape, scale)))
    for start in itertools.product(*starts):
        results, table_there = np.zeros(canvas, like.dtype), np.full(canvas, np.nan)
        if mask[box(start, inner, [1] * rank)].any():
            results[..., *box(start, inner)] = function(padded[..., *box(start, kernel, [1] * rank)])[
                ..., *box(halo, inner)
            ]
            table_there[..., *box(start, inner)] = table
        yield results[..., *box(before, size)], table_there[..., *box(before, size)]


def blended(*arguments, **options):
    """The weighted mean, and which elements some tile covers."""
    weighted = weight = plain = count = 0
    for results, table in placed(*arguments, **options):
        there, table, results = ~np.isnan(table), np.nan_to_num(table), oracle.wide(results)
        weighted, weight = weighted + np.where(table == 0, 0, results) * table, weight + table
        plain, count = plain + results, count + there
    return np.where(weight == 0, plain / np.maximum(count, 1), weighted / np.where(weight == 0, 1, weight)), count > 0


def reference(*arguments, **options):
    return blended(*arguments, **options)[0]


def picks(result, *arguments, **options):
    """Which elements of `result` are those of a tile that weighs most, as there may be ties."""
    tiles = [(results, np.nan_to_num(table, nan=-1)) for results, table in placed(*arguments, **options)]
    most = np.max([table for _, table in tiles], 0)
    return np.any([(results == result) & (table >= most - 1e-6 * abs(most)) for results, table in tiles], 0)


class OnDisk:
    """Has only a shape, a type and slicing, and counts the writes to each element."""

    def __init__(self, x):
        self._x, self.shape, self.dtype, self.writes = x, x.shape, x.dtype, np.zeros(x.shape, int)

    def __getitem__(self, index):
        return self._x[index].copy()

    def __setitem__(self, index, value):
        assert self._x[index].shape == value.shape
        self._x[index] = value
        self.writes[index] += 1


class Packed(OnDisk):
    """States the type of the integers in its file and gives floats, as NIfTI's and netCDF's arrays do."""

    def __init__(self, x):
        super().__init__(x)
        self.dtype = np.dtype("int16")


def hanning(shape):
    """Weights that are 0 all round the edge."""
    return math.prod(np.ix_(*map(np.hanning, shape)))
