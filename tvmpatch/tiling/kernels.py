"""Cutting tiles out of an array, and adding them to one. Both kernels take the array's size and the tiles' place as
arguments, so one serves every image. All arrays here have a batch and a channel axis."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import DTYPES
from ..core.geometry import Axis
from ..core.op import OPS, Op
from ..core.plan import REMEMBERED
from ..frontends import arrays
from ..frontends.base import Array
from ..runtime import jit
from .grid import Layout


class Row(NamedTuple):
    """A run of tiles in one array."""

    image: int
    origin: Sequence[int]
    tiles: int
    shares: Sequence[np.ndarray] = ()


class Window(NamedTuple):
    size: tuple[int, ...]
    stride: int  # along the last axis
    layout: Layout

    def box(self, row: Row) -> list[slice]:
        ends = [start + size for start, size in zip(row.origin, self.size)]
        ends[-1] += (row.tiles - 1) * self.stride
        return list(map(slice, row.origin, ends))


@functools.lru_cache(REMEMBERED)
def row_op(op: str, window: Window, dtype: str, channels: int, **fields: Any) -> Any:
    leading = [Axis(None, 1, None, size, size) for size in window.size[:-1]]
    axes, last = (*leading, Axis(None, None, None, window.size[-1], window.stride)), window.layout.channels_last
    kind: Any = OPS[op]
    return kind(dtype, 1, channels, axes, "nokc" if last else "nock", channels_last=last, **fields)


class Kernel:
    """`cut` or `blend`, between one dense array and batches of dense tiles in its library."""

    def __init__(self, op: str, window: Window, array: Array, dtype: str, **fields: Any) -> None:
        self.library, self.array = arrays.adopt("x", array)
        _, channels, self.size = window.layout.split(array.shape)
        self.w, self.device = row_op(op, window, dtype, channels, **fields), self.library.gpu(array)
        self.tile_bytes = channels * math.prod(window.size) * DTYPES[dtype].size
        self.image_bytes = channels * math.prod(self.size) * DTYPES[self.library.dtype(array)].size

    @functools.cached_property
    def _function(self) -> tuple[jit.Kernel, tuple[int, ...]]:
        return jit.loaded(self.w.exact, self.device), self.w.words

    def __call__(self, rows: Sequence[Row], tiles: Array) -> None:
        """`cut` fills the tiles, and `blend` adds them, times their shares, to the array."""
        if not (rows and self.tile_bytes):
            return
        (function, constants), library = self._function, self.library
        tile, start, context = library.address(tiles), library.address(self.array), library.context(tiles)
        for image, origin, count, shares in rows:
            sizes = [n for extent, at in zip(self.size, origin) for n in (extent, -at)]
            sizes.insert(-1, count)
            if not self.w.in_place:
                function(start + image * self.image_bytes, tile, *sizes, *constants, context)
            else:
                shares = shares if self.device is None else [arrays.table_beside(each, tiles) for each in shares]
                tables = map((arrays.NUMPY if self.device is None else library).address, shares)
                function(tile, *tables, start + image * self.image_bytes, *sizes, context)
            tile += count * self.tile_bytes
            for observer in jit.observers:
                observer(self._alone(count))

    def _alone(self, count: int) -> Op:
        """A row on an image that it just fills: the same work, for the tuner to time."""
        axes = (*self.w.axes[:-1], self.w.axes[-1]._replace(windows=count))
        return self.w.replace(axes=tuple(axis._replace(size=axis.span, before=0) for axis in axes))


def blender(window: Window, array: Array, dtype: str, like: Row, reduce: str) -> Kernel:
    """For rows with such shares. `reduce` is "mean" or "pick", or "sum" for a gradient."""
    weights = "array" if like.shares[0].ndim > 2 else "lines"
    fields = {"reduce": "pick"} if reduce == "pick" else {"is_mean": reduce == "mean"}
    return Kernel("blend", window, array, dtype, weights=weights, **fields)
