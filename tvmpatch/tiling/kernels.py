"""Cutting tiles out of an array, and adding them to one. Both kernels take the array's size and the tiles' place as
arguments, so one serves every image. All arrays here have a batch and a channel axis."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import jit
from ..core.geometry import Axis
from ..core.workload import Workload
from ..runtime import arrays
from ..runtime.arrays import Array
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


def cut(window: Window, array: Array, rows: Sequence[Row], tiles: Array, **padding: str) -> None:
    """Fill `tiles`. Both arrays are dense, and alike."""
    _launch("extract", window, array, rows, tiles, padding)


def add(window: Window, array: Array, rows: Sequence[Row], tiles: Array, reduce: str = "sum") -> None:
    """Add `tiles`, times their shares, to `array`."""
    weights = "array" if rows[0].shares[0].ndim > 2 else "lines"
    _launch("blend", window, array, rows, tiles, {"weights": weights, "reduce": reduce})


@functools.lru_cache(jit.REMEMBERED)
def _workload(op: str, window: Window, dtype: str, channels: int, **fields: Any) -> tuple[Workload, tuple[int, ...]]:
    leading = [Axis(None, 1, None, size, size) for size in window.size[:-1]]
    axes, last = (*leading, Axis(None, None, None, window.size[-1], window.stride)), window.layout.channels_last
    w = Workload(op, dtype, 1, channels, axes, "nokc" if last else "nock", last, **fields)
    return w.exact._replace(batch=1), w.constants


def _launch(op: str, window: Window, array: Array, rows: Sequence[Row], tiles: Array, fields: dict[str, str]) -> None:
    library, (images, channels, size) = arrays.adopt("x", array)[0], window.layout.split(array.shape)
    if not channels:
        return
    kernel, constants = _workload(op, window, library.dtype(tiles), channels, **fields)
    function, context = jit.loaded(kernel, device := library.gpu(array)), library.context(array)
    tile, start, tile_bytes = library.address(tiles), library.address(array), tiles.nbytes // len(tiles)
    for row in rows:
        image = start + row.image * (array.nbytes // images)
        sizes = [n for extent, origin in zip(size, row.origin) for n in (extent, -origin)]
        sizes.insert(-1, row.tiles)
        if op == "extract":
            function(image, tile, *sizes, *constants, context)
        elif device is None:
            function(tile, *map(arrays.NUMPY.address, row.shares), image, *sizes, context)
        else:
            shares = [arrays.moved(each, array) for each in row.shares]
            function(tile, *map(library.address, shares), image, *sizes, context)
        tile += row.tiles * tile_bytes
