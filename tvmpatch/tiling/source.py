"""Reading batches of tiles."""

import itertools
from collections.abc import Sequence

from ..api import checks
from ..api.operators import extract
from ..core.dtypes import wide_type
from ..frontends import arrays
from ..frontends.libraries import Array
from ..runtime.background import imported
from .grid import Layout, Line, Run
from .kernels import Row, RowKernel, Window
from .stores import Store


class Source:
    def __init__(self, x: Store, layout: Layout, lines: Sequence[Line], pad_mode: str, pad_value: complex) -> None:
        self.x = x
        self.layout = layout
        self.lines = lines
        self.pad_mode = pad_mode
        self.window = Window(tuple(line.kernel for line in lines), lines[-1].stride, Layout(layout.channels_last))
        images, self.channels, size = layout.split(x.shape)
        self.padding = {"pad_mode": pad_mode, "pad_value": checks.number("pad_value", pad_value, x.dtype)}
        self.margins = [line.offset + line.halo for line in lines]  # So much padding lies before the image.
        self.watched = x.frontend.is_watched(x.array)
        direct = self.watched or (x.in_memory and x.frontend.is_dense(x.array))
        array = imported("tvmpatch.tiling.autograd").pinned(x.array) if self.watched else x.array
        self.array: Array = array.reshape(self.window.layout.arrange(images, self.channels, size)) if direct else None
        if self.watched:
            self._pad_ahead(pad_value)
        padded = any(line.halo or line.size < line.inner for line in lines)
        self.cut = self._kernel(self.array, False) if direct and not (self.watched or padded) else None

    def _pad_ahead(self, pad_value: complex) -> None:
        """Then the gradient of a tile is only added to the image's, in a type that can hold the sum."""
        layout, array = self.window.layout, self.array
        pads = [
            (before, line.length + 2 * line.halo - line.size - before) for line, before in zip(self.lines, self.margins)
        ]
        if any(map(any, pads)):
            options = {"channels_last": layout.channels_last, "order": "nokc" if layout.channels_last else "ncko"}
            size = [line.size + sum(pad) for line, pad in zip(self.lines, pads)]
            array = extract(array, 1, padding=pads, pad_mode=self.pad_mode, pad_value=pad_value, **options)
            array = array.reshape(layout.arrange(len(array), self.channels, size))
        self.margins = [0] * len(pads)
        self.array = arrays.cast(array, wide_type(self.x.dtype)) if array.requires_grad else array

    def tiles(self, runs: Sequence[Run]) -> Array:
        """Cut one batch out of the image."""
        rows = []
        for run in runs:
            starts = [line.starts[i] - margin for line, i, margin in zip(self.lines, run.corner, self.margins)]
            rows.append(Row(run.image, starts, run.tiles))
        if self.watched and rows:
            self.array, tiles = imported("tvmpatch.tiling.autograd").cut(self.window, self.array, rows)
            return arrays.cast(tiles, self.x.dtype)
        shape = self.window.layout.arrange(sum(row.tiles for row in rows), self.channels, self.window.size)
        tiles = self.x.frontend.result(shape, self.x.dtype, [self.x.like], None)
        if self.cut:
            self.cut(rows, tiles)
            return tiles
        for row, first in zip(rows, itertools.accumulate((row.tiles for row in rows), initial=0)):
            array, place = (self.array, row) if self.array is not None else self._box(row)
            padded = any(
                span.start < 0 or span.stop > line.size for span, line in zip(self.window.box(row), self.lines)
            )
            self._kernel(array, padded)([place], tiles[first : first + row.tiles])
        return tiles

    def _kernel(self, array: Array, padded: bool) -> RowKernel:
        return RowKernel("cut", self.window, array, self.x.dtype, **self.padding if padded else {"pad_mode": "none"})

    def _box(self, row: Row) -> tuple[Array, Row]:
        """A dense copy of what a row reads of the image, and the row's place in it."""
        spans = self.window.box(row)
        pieces = [self._pieces(span, line.size) for span, line in zip(spans, self.lines)]
        layout = self.window.layout
        size = [each[-1][0].stop for each in pieces]
        box = self.x.frontend.empty(layout.arrange(1, self.channels, size), self.x.dtype, self.x.like)
        for parts in itertools.product(*pieces):
            into, taken = zip(*parts)
            channels = slice(None) if self.layout.has_channels else 0
            box[layout.arrange(0, channels, into)] = self.x.read(self.layout.arrange(row.image, slice(None), taken))
        return box, Row(
            0, [min(span.start, 0) if len(each) == 1 else 0 for span, each in zip(spans, pieces)], row.tiles
        )

    def _pieces(self, span: slice, size: int) -> list[tuple[slice, slice]]:
        """Pair the places in the box with those in the image, along one axis. Only circular padding needs the far
        end."""
        taken = [slice(max(span.start, 0), min(span.stop, size))]
        if self.pad_mode == "circular" and taken[0] != slice(0, size):
            if span.start < 0:
                taken.insert(0, slice(size + span.start, size))
            if span.stop > size:
                taken.append(slice(0, span.stop - size))
        edges = itertools.accumulate((each.stop - each.start for each in taken), initial=0)
        return list(zip(itertools.starmap(slice, itertools.pairwise(edges)), taken))
