"""Blending one result's tiles, as they come, into its image."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.dtypes import DTYPES, wide_type
from ..frontends import arrays
from ..frontends.libraries import Array, is_tensor
from ..runtime.background import imported
from .grid import Layout, Line, Run, covered
from .kernels import Row, RowKernel, Window, blender
from .shares import Shares
from .stores import Store

EXACT = 2**48  # A float64 mean of integers up to this is well within a half of the true one.
PIECE = 2**21  # About so many elements are written at a time.


class Blending(NamedTuple):
    lines: Sequence[Line]  # They are at the result's scale.
    shares: Shares
    pick: bool
    dtype: str
    shape: tuple[int, int]  # These count the images and their channels.
    layout: Layout  # This is the result's.


class Canvas:
    """Sums for the whole result."""

    def __init__(self, blending: Blending, like: Array, out: Store | None) -> None:
        self.lines, self.shares, self.pick, self.dtype, (self.images, self.channels), self.layout = blending
        self.window = Window(
            tuple(line.inner for line in self.lines), self.lines[-1].stride, Layout(self.layout.channels_last)
        )
        self.out = out
        self.frontend = arrays.adopt("function's result", like)[0]
        self.shape = self.layout.arrange(self.images, self.channels, [line.size for line in self.lines])
        shape = self.window.layout.arrange(*self._extent())
        self.sums = self.frontend.result(shape, self.dtype if self.pick else wide_type(self.dtype), [like], None)
        self.sums[...] = 0
        self.blend: RowKernel | None = None

    def _extent(self) -> tuple[int, int, list[int]]:
        return self.images, self.channels, [line.length for line in self.lines]

    def add(self, runs: Sequence[Run], tiles: Array) -> None:
        self._add([self._row(run) for run in runs], tiles)

    def _row(self, run: Run) -> Row:
        return Row(run.image, [line.starts[i] for line, i in zip(self.lines, run.corner)], run.tiles, self.shares(run))

    def _add(self, rows: Sequence[Row], tiles: Array) -> None:
        reduce = "pick" if self.pick else "mean"
        if self.frontend.is_watched(tiles, self.sums):
            self.sums = imported("tvmpatch.tiling.autograd").add(self.window, self.sums, rows, tiles, reduce)
            return
        if self.blend is None:
            self.blend = blender(self.window, self.sums, self.dtype, rows[0], reduce)
        self.blend(rows, self.frontend.dense(tiles, self.dtype))

    def finish(self) -> Array:
        result = self._finished([slice(0, line.size) for line in self.lines])
        result = result if result.shape == self.shape else result.reshape(self.shape)
        if self.out is None:
            return result
        self.out.array[...] = result
        return self.out.given

    def _finished(self, spans: Sequence[slice], top: int = 0) -> Array:
        """A part of the image, in the result's type. The sums start at the canvas's row `top`."""
        part = self.sums
        shifts = [self.lines[0].offset - top, *(line.offset for line in self.lines[1:])]
        if self.window.layout.split(part.shape)[2] != tuple(span.stop - span.start for span in spans):
            spans = [slice(span.start + shift, span.stop + shift) for span, shift in zip(spans, shifts)]
            part = part[self.window.layout.arrange(slice(None), slice(None), spans)]
        if DTYPES[self.dtype].integral and not self.pick:
            if DTYPES[self.dtype].size == 8 and (abs(part) > EXACT).any():
                raise ValueError(f"reduce='mean' cannot blend integers beyond {EXACT} exactly")
            low, high = (0, 1) if self.dtype == "bool" else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
            part = part.round().clip(float(low), float(high))
        return arrays.cast(part, self.dtype)


class Band(Canvas):
    """Sums for a band, one tile tall, that moves down each image. The rows that leave it are written, once.

    `out` may be `x` on disk, which nothing can tell. So rows are held back while a halo may still read them.
    With `only_under`, which tells the tiles that are run, the rest of `out` keeps its values.
    """

    def __init__(
        self,
        blending: Blending,
        like: Array,
        out: Store | None,
        batch: int,
        halo: int,
        wraps: bool,
        only_under: np.ndarray | None,
    ) -> None:
        line, *others = blending.lines
        self.height = line.inner if others else min(line.inner + (batch - 1) * line.stride, line.length)
        self.step = line.stride if others else self.height  # At most so many rows are finished at a time.
        super().__init__(blending, like, out)
        self.result = out or Store("out", self.frontend.result(self.shape, self.dtype, [like], None))
        self.image = 0
        self.top = 0
        self.halo = halo
        self.wraps = wraps
        self.only_under = only_under
        self.held: list[tuple[list[slice], Array]] = []

    def _extent(self) -> tuple[int, int, list[int]]:
        return 1, self.channels, [self.height, *(line.length for line in self.lines[1:])]

    def add(self, runs: Sequence[Run], tiles: Array) -> None:
        for run in runs:
            _, (top, *others), count, shares = self._row(run)
            self._move_to(run.image, top)
            self._add([Row(0, [0, *others], count, shares)], tiles[:count])
            tiles = tiles[count:]

    def finish(self) -> Array:
        self._move_to(self.images, 0)
        return self.result.given

    def _move_to(self, image: int, top: int) -> None:
        """Move the band down until its first row is `top` of that image, and write the rows that leave it."""
        line = self.lines[0]
        while (self.image, self.top) < (image, top):
            done = min((top if self.image == image else line.length) - self.top, self.step)
            rows = slice(max(self.top - line.offset, 0), min(self.top + done - line.offset, line.size))
            ready = self.top + done - self.halo if self.top + done < line.length else None
            for spans in self._pieces(rows):
                part = self._finished(spans, self.top)
                self.held.append((spans, part.clone() if is_tensor(part) else part.copy()))
                self._release(ready)
            self._release(ready)  # A step that lies in the padding has no pieces, and may still end the image.
            self._roll(done)
            if ready is None:
                self.image += 1
                self.top = 0
            else:
                self.top += done

    def _pieces(self, rows: slice) -> list[list[slice]]:
        """Those rows in pieces that are small beside the band. A width that is a power of two suits a file's chunks."""
        others = [slice(0, line.size) for line in self.lines[1:]]
        if rows.start >= rows.stop:
            return []
        if not others:
            return [[rows]]
        column = max(self.channels, 1) * math.prod(span.stop - span.start for span in (rows, *others[1:]))
        width = 1 << (PIECE // column).bit_length()
        size = others[0].stop
        return [[rows, slice(at, min(at + width, size)), *others[1:]] for at in range(0, size, width)]

    def _roll(self, done: int) -> None:
        """Drop the band's first `done` rows, and clear as many at its end."""

        def rows(start: int, stop: int) -> tuple[slice, ...]:
            return self.window.layout.arrange(
                0, slice(None), [slice(start, stop), *[slice(None)] * (len(self.lines) - 1)]
            )

        for start in range(done, self.height, done):  # The rows move in pieces that do not overlap their new place.
            stop = min(start + done, self.height)
            self.sums[rows(start - done, stop - done)] = self.sums[rows(start, stop)]
        self.sums[rows(self.height - done, self.height)] = 0

    def _release(self, ready: int | None) -> None:
        """No tile will read the rows above `ready` again, unless it wraps around. None is the image's end."""
        held, self.held = self.held, []
        for spans, part in held:
            if ready is not None and (spans[0].stop > ready or (self.wraps and spans[0].start < self.halo)):
                self.held.append((spans, part))
            else:
                self._write(spans, part)

    def _write(self, spans: Sequence[slice], part: Array) -> None:
        layout = self.layout._replace(batched=False)
        size = [span.stop - span.start for span in spans]
        index = self.layout.arrange(self.image, slice(None), spans)
        part = part.reshape(layout.arrange(1, self.channels, size))
        if self.only_under is not None:
            new = covered(self.lines, self.only_under, spans).reshape(layout.arrange(1, 1, size))
            if not new.any():
                return
            part = np.where(new, part, self.result.array[index])
        self.result.array[index] = part
