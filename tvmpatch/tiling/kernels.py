"""Cutting tiles out of an array, and adding them to one. Both kernels take the array's size and the tiles' place as
arguments, so one serves every image. All arrays here have a batch and a channel axis."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import jit
from ..core.dtypes import DTYPES
from ..core.geometry import Axis
from ..core.op import OPS, Op
from ..core.plan import REMEMBERED
from ..frontends import arrays
from ..frontends.libraries import Array
from ..frontends.numpy import NUMPY
from ..runtime.library import Function
from .grid import Layout


class Row(NamedTuple):
    """A run of tiles in one array."""

    image: int
    origin: Sequence[int]
    tiles: int
    shares: Sequence[np.ndarray] = ()


class Window(NamedTuple):
    size: tuple[int, ...]
    stride: int  # This is the stride along the last axis.
    layout: Layout

    def box(self, row: Row) -> list[slice]:
        ends = [start + size for start, size in zip(row.origin, self.size)]
        ends[-1] += (row.tiles - 1) * self.stride
        return list(map(slice, row.origin, ends))


@functools.lru_cache(REMEMBERED)
def row_op(op: str, window: Window, dtype: str, channels: int, **fields: Any) -> Any:
    leading = [Axis(None, 1, None, size, size) for size in window.size[:-1]]
    axes = (*leading, Axis(None, None, None, window.size[-1], window.stride))
    last = window.layout.channels_last
    kind: Any = OPS[op]
    return kind(dtype, 1, channels, axes, "nokc" if last else "nock", channels_last=last, **fields)


class RowKernel:
    """`cut` or `blend`, between one dense array and batches of dense tiles in its library.

    Each row of tiles has its own sizes, so this calls the kernel's function itself, with no `Launch` for each.
    """

    def __init__(self, name: str, window: Window, array: Array, dtype: str, **fields: Any) -> None:
        self.frontend, self.array = arrays.adopt("x", array)
        _, channels, self.size = window.layout.split(array.shape)
        self.op = row_op(name, window, dtype, channels, **fields)
        self.device = self.frontend.device(array)
        self.tile_bytes = channels * math.prod(window.size) * DTYPES[dtype].size
        self.image_bytes = channels * math.prod(self.size) * DTYPES[self.frontend.dtype(array)].size

    @functools.cached_property
    def _function(self) -> tuple[Function, tuple[int, ...]]:
        return jit.loaded(self.op.exact, self.device.target), self.op.words

    def __call__(self, rows: Sequence[Row], tiles: Array) -> None:
        """`cut` fills the tiles, and `blend` adds them, times their shares, to the array."""
        if not (rows and self.tile_bytes):
            return
        function, constants = self._function
        frontend = self.frontend
        tile, start = frontend.address(tiles), frontend.address(self.array)
        last = frontend.context(tiles), *self.device.backend.last_arguments(self.device.number, 0)
        for number, origin, count, shares in rows:
            image = start + number * self.image_bytes
            sizes = [n for extent, at in zip(self.size, origin) for n in (extent, -at)]
            sizes.insert(-1, count)
            if not self.op.in_place:
                function(image, tile, *sizes, *constants, *last)
            elif self.device.backend.has_streams:
                tables = [frontend.uploaded(each, tiles) for each in shares]
                function(tile, *map(frontend.address, tables), image, *sizes, *last)
            else:
                function(tile, *map(NUMPY.address, shares), image, *sizes, *last)
            tile += count * self.tile_bytes
            for observer in jit.observers:
                observer(self._alone(count))

    def _alone(self, count: int) -> Op:
        """A row on an image that it just fills. That is the same work, in a form that the tuner can time."""
        axes = (*self.op.axes[:-1], self.op.axes[-1]._replace(windows=count))
        return self.op.replace(axes=tuple(axis._replace(size=axis.span, before=0) for axis in axes))


def blender(window: Window, array: Array, dtype: str, like: Row, reduce: str) -> RowKernel:
    """The kernel that blends rows with shares like this one's. `reduce` is "mean" or "pick", or "sum" for a
    gradient."""
    weights = "array" if like.shares[0].ndim > 2 else "lines"
    fields = {"reduce": "pick"} if reduce == "pick" else {"is_mean": reduce == "mean"}
    return RowKernel("blend", window, array, dtype, weights=weights, **fields)
