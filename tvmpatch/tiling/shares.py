"""Each tile's share of each of its pixels. The shares of a pixel sum to 1, so the result needs no division.

A run's shares are the factors that `blend` takes. To `pick`, the tile that weighs most has the whole share.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..api import checks
from ..api.operators import combine
from ..frontends import arrays
from .grid import Line, Run

Shares = Callable[[Run], list[np.ndarray]]
Weights = str | np.ndarray


def checked(weights: Any, lines: Sequence[Line]) -> Weights:
    """A name, or a table for the inner part of a tile."""
    if weights is None or isinstance(weights, str):
        return checks.word("weights", "constant" if weights is None else weights, ("gaussian", "hann", "constant"))
    if getattr(weights, "requires_grad", False):
        raise ValueError("weights must be constant, and requires a gradient")
    if hasattr(weights, "__dlpack__"):
        table = arrays.as_numpy(arrays.adopt("weights", weights)[1])
    else:
        table = np.array(weights)
    whole, inner = (tuple(getattr(line, name) for line in lines) for name in ("kernel", "inner"))
    if table.shape not in (whole, inner):
        raise ValueError(f"weights must have a tile's shape, {whole}, got {table.shape}")
    if np.iscomplexobj(table) or not np.isfinite(table.astype(float)).all():
        raise ValueError("weights must be real and finite")
    table = table.astype(float)
    table = table[*(slice(line.halo, line.halo + line.inner) for line in lines)] if table.shape != inner else table
    return table / (abs(table).max() or 1)


def shares_of(weights: Weights, lines: Sequence[Line], running: np.ndarray | None, pick: bool, dtype: str) -> Shares:
    """`running` tells the tiles that are run, if not all are."""
    shape = [line.inner for line in lines]
    if isinstance(weights, str) and running is None:
        factors = [_along(line, weights, pick, dtype) for line in lines]
        counts = [1] * (len(lines) - 1)
        return lambda run: [factor(*tiles) for factor, *tiles in zip(factors, run.corner, (*counts, run.tiles))]
    if isinstance(weights, str):
        table = functools.reduce(np.multiply.outer, (_taper(weights, n).astype(dtype) for n in shape))
    else:  # A scaled result takes the nearest weights.
        table = weights[np.ix_(*((2 * np.arange(n) + 1) * had // (2 * n) for n, had in zip(shape, weights.shape)))]
    return _Tables(table.astype(dtype), lines, running, pick)


def _taper(name: str, taps: int) -> np.ndarray:
    ones = np.ones((1, 1, taps, 1))
    return (ones if name == "constant" else combine(ones, taps, weights=name)).ravel()


@functools.lru_cache(12)
def _along(line: Line, name: str, pick: bool, dtype: str) -> Callable[[int, int], np.ndarray]:
    """On a full grid, weights that are a product over the axes give shares that are one too."""
    taper = _taper(name, line.inner)

    @functools.cache
    def among(distances: tuple[int, ...]) -> np.ndarray:
        total = np.zeros_like(taper)
        wins = np.ones(len(taper), bool)
        for d in distances:
            here = slice(max(d, 0), line.inner + min(d, 0))
            theirs = taper[max(-d, 0) : line.inner - max(d, 0)]
            total[here] += theirs
            wins[here] &= taper[here] > theirs if d < 0 else taper[here] >= theirs
        return (wins if pick else taper / total).astype(dtype)

    @functools.lru_cache(max(2**16 // line.inner, 1))
    def factor(first: int, count: int) -> np.ndarray:
        near = [(line.starts[tile], line.meeting(line.span(tile))) for tile in range(first, first + count)]
        return np.array([among(tuple(line.starts[other] - start for other in others)) for start, others in near])

    return factor


class _Tables:
    """Shares for any weights, and any choice of tiles. What the tiles weigh together is found once for each slab of the
    canvas between two tiles' edges, and is kept while the current row of tiles needs it."""

    def __init__(self, table: np.ndarray, lines: Sequence[Line], running: np.ndarray | None, pick: bool) -> None:
        self.table = table
        self.lines = lines
        self.pick = pick
        self.positive = bool(table.min() > 0)
        self.running = np.ones([len(line.starts) for line in lines], bool) if running is None else running
        self.edges = sorted({start + side for start in lines[0].starts for side in (0, lines[0].inner)})
        self.slabs: dict[int, list[np.ndarray]] = {}

    def __call__(self, run: Run) -> list[np.ndarray]:
        shares = np.empty((run.tiles, *self.table.shape), self.table.dtype)
        for i, share in enumerate(shares):
            corner = (*run.corner[:-1], run.corner[-1] + i)
            rows = self.lines[0].span(corner[0])
            edges = self.edges[bisect.bisect_left(self.edges, rows.start) : bisect.bisect_right(self.edges, rows.stop)]
            self.slabs = {top: slab for top, slab in self.slabs.items() if rows.start <= top < rows.stop}
            for top, bottom in itertools.pairwise(edges):
                if top not in self.slabs:
                    self.slabs[top] = self._slab(slice(top, bottom))
                own, place = self._meeting(corner, slice(top, bottom))
                self._share(corner, self.table[own], [each[place] for each in self.slabs[top]], share[own])
        return [shares]

    def _meeting(self, corner: Sequence[int], slab: slice) -> tuple[slice, tuple[slice, ...]]:
        """The part of a tile, and of a slab, where the two meet."""
        rows, *others = (line.span(tile) for line, tile in zip(self.lines, corner))
        return slice(slab.start - rows.start, slab.stop - rows.start), (slice(None), *others)

    def _slab(self, slab: slice) -> list[np.ndarray]:
        """The number of the tile that weighs most; or the weights' sum, and if that may be 0, the tiles' count."""
        shape = (slab.stop - slab.start, *(line.length for line in self.lines[1:]))
        rows = self.lines[0].meeting(slab)
        weight = np.full(shape, -np.inf if self.pick else 0, self.table.dtype)
        number = np.zeros(shape, np.int32)
        for row, *others in np.argwhere(self.running[rows.start : rows.stop]).tolist():
            corner = (rows.start + row, *others)
            own, place = self._meeting(corner, slab)
            if self.pick:
                np.copyto(number[place], self._number(corner), where=self.table[own] > weight[place])
                np.maximum(weight[place], self.table[own], out=weight[place])
            else:
                weight[place] += self.table[own]
                if not self.positive:
                    number[place] += 1
        if self.pick:
            return [number]
        return [weight] if self.positive else [weight, number]

    def _number(self, corner: Sequence[int]) -> int:
        return int(np.ravel_multi_index(corner, self.running.shape))

    def _share(self, corner: Sequence[int], weight: np.ndarray, slab: list[np.ndarray], share: np.ndarray) -> None:
        if self.pick:
            np.equal(slab[0], self._number(corner), out=share)
        elif self.positive:
            np.divide(weight, slab[0], out=share)
        else:
            np.divide(1, slab[1], out=share)
            np.divide(weight, slab[0], out=share, where=slab[0] != 0)
