"""Cutting and blending tiles where PyTorch must see it.

A slice's gradient is as large as the whole image, so a loop over slices takes quadratic time. Here each step passes the
image on to the next. In the backward pass one gradient goes down that chain, and each step touches only its own tiles.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..api.operators import combine, extract
from ..core.dtypes import real_type
from ..frontends import arrays
from ..frontends.torch.frontend import TORCH
from ..ops.combine import doubled
from .kernels import Row, RowKernel, Window, blender


def pinned(image: Tensor) -> Tensor:
    """A trace holds the tiles' places as constants, so it must fail on an image of another shape."""
    if torch.jit.is_tracing():
        for axis, size in enumerate(image.shape):
            (image,) = image.split([int(size)], axis)  # ONNX Runtime would merge reshapes.
    return image


def cut(window: Window, array: Tensor, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """The array to cut the next tiles from, and these tiles."""
    if TORCH.is_plain(array) and not TORCH.is_transformed():
        return _Cut.apply(window, rows, array.resolve_conj().resolve_neg().contiguous())
    boxes = [extract(array[_box(window, row)], window.size, **_options(window)) for row in rows]
    return array, torch.cat(
        [box.reshape(row.tiles, *box.shape[1 + len(window.size) :]) for box, row in zip(boxes, rows)]
    )


def add(window: Window, array: Tensor, rows: Sequence[Row], tiles: Tensor, reduce: str = "sum") -> Tensor:
    """`array`, with the tiles times their shares added in place."""
    if TORCH.is_plain(array, tiles) and not TORCH.is_transformed():
        return _Add.apply(window, rows, reduce, array, tiles)
    # As in `blend`, a mean is halved so that it cannot overflow.
    halved = reduce == "mean" and tiles.is_floating_point()
    terms = _weighted(window, rows, tiles, reduce)
    for row, part in zip(rows, (terms / 2 if halved else terms).split([row.tiles for row in rows])):
        patches = part[*[None] * len(window.size)]
        size = [span.stop - span.start for span in window.box(row)]
        box = _box(window, row)
        sums = combine(patches, size, **_options(window)).to(array.dtype)
        array[box] = doubled(torch, array[box] / 2 + sums) if halved else array[box] + sums
    return array


def _box(window: Window, row: Row) -> tuple[slice, ...]:
    return window.layout.arrange(slice(row.image, row.image + 1), slice(None), window.box(row))


def _options(window: Window) -> dict[str, Any]:
    last = window.layout.channels_last
    return {"stride": (*window.size[:-1], window.stride), "channels_last": last, "order": "nokc" if last else "nock"}


def _weighted(window: Window, rows: Sequence[Row], tiles: Tensor, reduce: str) -> Tensor:
    def table(row: Row) -> Tensor:
        factors = [arrays.moved(each, tiles) for each in row.shares]
        rank = len(window.size)
        if len(factors) > 1:
            factors = [each.reshape(len(each), *[1] * i, -1, *[1] * (rank - 1 - i)) for i, each in enumerate(factors)]
        return math.prod(factors[1:], start=factors[0])

    shares = torch.cat([table(row) for row in rows]).unsqueeze(-1 if window.layout.channels_last else 1)
    counted = tiles.masked_fill(shares == 0, 0)
    return counted if reduce == "pick" else counted * shares


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, window: Window, rows: Sequence[Row], array: Tensor) -> tuple[Tensor, Tensor]:
        ctx.window = window
        ctx.rows = rows
        ctx.shape = array.shape
        ctx.set_materialize_grads(False)
        dtype = TORCH.dtype(array)
        channels = window.layout.split(array.shape)[1]
        shape = window.layout.arrange(sum(row.tiles for row in rows), channels, window.size)
        tiles = TORCH.result(shape, dtype, [array], None)
        RowKernel("cut", window, TORCH.dense(array, dtype), dtype, pad_mode="none")(rows, tiles)
        return array, tiles

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        total, tiles = gradients
        if tiles is None:
            return None, None, total
        total = tiles.new_zeros(ctx.shape) if total is None else total.contiguous()
        *leading, last = (np.ones((1, size), real_type(TORCH.dtype(tiles))) for size in ctx.window.size)
        rows = [row._replace(shares=[*leading, last.repeat(row.tiles, 0)]) for row in ctx.rows]
        return None, None, add(ctx.window, total, rows, tiles)


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, window: Window, rows: Sequence[Row], reduce: str, array: Tensor, tiles: Tensor) -> Tensor:
        ctx.window = window
        ctx.rows = rows
        ctx.reduce = reduce
        ctx.mark_dirty(array)
        dtype = TORCH.dtype(tiles)
        blender(window, array, dtype, rows[0], reduce)(rows, TORCH.dense(tiles, dtype))
        return array

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        total, tiles = cut(ctx.window, gradients[0], ctx.rows)
        return None, None, None, total, _weighted(ctx.window, ctx.rows, tiles, ctx.reduce)
