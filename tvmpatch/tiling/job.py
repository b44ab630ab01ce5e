"""The loop over batches of tiles."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import DTYPES, real_type, wide_type
from ..core.plan import explaining
from ..frontends import arrays
from ..frontends.libraries import Array
from . import grid, shares
from .canvas import Band, Blending, Canvas
from .grid import Layout, Line, Run
from .results import ResultForm, by_path, each_array, scales
from .source import Source
from .stores import Out, Store

ERRORS = explaining("map_tiles")  # It never goes around the caller's function.


class Job(NamedTuple):
    """One call of `map_tiles`, with its arguments checked."""

    function: Callable[[Array], Any]
    x: Store
    layout: Layout
    batch: int
    weights: shares.Weights
    reduce: str | None
    running: np.ndarray | None  # This tells which tiles the mask selects. With None, all are run.
    padding: tuple[str, complex]  # These are `pad_mode` and `pad_value`.
    device: Any
    scale: Any
    outs: dict[str, Out] | None

    @property
    def images(self) -> int:
        return self.layout.split(self.x.shape)[0]

    def run(self, lines: Sequence[Line], report: Callable[[int, int], None]) -> Any:
        """The first batch tells the results' scales and types. If its tiles do not suit the scales, all starts again
        with tiles that do."""
        batches = self._batches(lines, report)
        runs, results = next(batches)
        with ERRORS:
            structure = each_array(results, lambda *_: None)
            stores = _stores(results)
            forms = self._forms(structure, stores, lines)
        placed = [line.aligned(form.factors[i] for form in forms.values()) for i, line in enumerate(lines)]
        if placed != lines:
            return self.run(placed, report)
        with ERRORS:
            canvases = {path: self._canvas(path, forms[path], stores[path], lines) for path in forms}
            _blend(runs, stores, forms, canvases)
        del results, stores  # Only one batch is then held at a time.
        for runs, results in batches:
            with ERRORS:
                _blend(runs, _stores(results), forms, canvases)
            del results
        with ERRORS:
            return each_array(structure, lambda path, _: canvases[path].finish())

    def _batches(self, lines: Sequence[Line], report: Callable[[int, int], None]) -> Iterator[tuple[list[Run], Any]]:
        """With no tiles to run there is one empty batch, which tells the results' forms."""
        source = Source(self.x, self.layout, lines, *self.padding)
        per_image = math.prod(len(line.starts) for line in lines) if self.running is None else self.running.sum()
        count = self.images * per_image
        places = (
            (image, *corner)
            for image in range(self.images)
            for corner in grid.corners(lines)
            if self.running is None or self.running[corner]
        )

        def tiles(runs: list[Run]) -> Array:
            with ERRORS:
                cut = source.tiles(runs)
            return cut if self.device is None else arrays.as_tensor(cut).to(self.device)

        for done in range(0, max(count, 1), self.batch):
            report(done, count)
            runs = grid.runs(lines, itertools.islice(places, self.batch))
            yield runs, self.function(tiles(runs))
        report(count, count)

    def _forms(self, structure: Any, results: dict[str, Store], lines: Sequence[Line]) -> dict[str, ResultForm]:
        if not results:
            raise ValueError("function must return an array, and returned none")
        if self.outs is not None and self.outs.keys() != results.keys():
            wanted, given = ([f"out{path}" for path in each] for each in (results, self.outs))
            raise ValueError(f"out must have the structure of function's result, {wanted}, got {given}")
        asked = scales(self.scale, structure, len(lines))
        return {path: self._form(path, first, lines, asked.get(path)) for path, first in results.items()}

    def _form(self, path: str, first: Store, lines: Sequence[Line], scale: Sequence[Fraction] | None) -> ResultForm:
        """Where a size fits two readings, the wrong one would scramble the image. So the caller must decide."""
        forms = readings = ResultForm.readings(first, lines, self.layout.channels_last)
        if scale is not None:
            forms = [form for form in readings if form.has_scale(scale, lines)]
        elif self.outs and len(readings) > 1:
            forms = [form for form in readings if self._shape(form, lines) == self.outs[path].shape]
        if len(forms) == 1:
            return forms[0]
        described = f"{first.name} has the size {readings[0].size}, which is {' or '.join(map(str, readings))}"
        if scale is not None:
            raise ValueError(f"{described}; got scale={self.scale!r}")
        if self.outs:
            raise ValueError(f"{described}; out{path}, of shape {self.outs[path].shape}, fits neither")
        raise ValueError(f"{described}: say which with `scale`")

    def _layout(self, form: ResultForm) -> Layout:
        """The layout of the whole result. An image with no channel axis gets none for a single channel."""
        has_channels = form.layout.has_channels and (self.layout.has_channels or form.channels != 1)
        return self.layout._replace(has_channels=has_channels)

    def _shape(self, form: ResultForm, lines: Sequence[Line]) -> tuple[int, ...]:
        size = [int(line.size * factor) for line, factor in zip(lines, form.factors)]
        return self._layout(form).arrange(self.images, form.channels, size)

    def _canvas(self, path: str, form: ResultForm, first: Store, lines: Sequence[Line]) -> Canvas:
        """Where one result is blended: in a whole image, or in a band that needs less memory."""
        scaled = [line.scaled(factor, form.with_halo, i) for i, (line, factor) in enumerate(zip(lines, form.factors))]
        pick = DTYPES[form.dtype].integral if self.reduce is None else self.reduce == "pick"
        out = self.outs[path] if self.outs else None
        if out and out.shape != self._shape(form, lines):
            raise ValueError(f"{out.name} must have the shape {self._shape(form, lines)}, got {out.shape}")
        if out and out.dtype != form.dtype:
            raise TypeError(f"{out.name} must have the type {form.dtype}, got {out.dtype}")
        weights = shares.shares_of(self.weights, scaled, self.running, pick, real_type(form.dtype))
        blending = Blending(scaled, weights, pick, form.dtype, (self.images, form.channels), self._layout(form))
        like = arrays.moved(first.read((slice(0),)), (out or self.x).like)
        if (out or self.x).frontend.is_watched(like) or (out is None and (pick or wide_type(form.dtype) == form.dtype)):
            return Canvas(blending, like, out)
        in_place = out is not None and self.running is not None and out.may_be(self.x, self._skipped(lines))
        wraps = self.padding[0] == "circular"
        return Band(blending, like, out, self.batch, lines[0].halo, wraps, self.running if in_place else None)

    def _skipped(self, lines: Sequence[Line]) -> Iterator[tuple[slice, ...]]:
        """Parts of the image that hold all the pixels that no tile covers."""
        for corner in grid.corners(lines):
            if self.running is not None and not self.running[corner]:
                cell = [line.cell(tile) for line, tile in zip(lines, corner)]
                yield self.layout.arrange(slice(None), slice(None), cell)


def _stores(results: Any) -> dict[str, Store]:
    return {path: Store(f"function's result{path}", each) for path, each in by_path(results).items()}


def _blend(
    runs: list[Run], results: dict[str, Store], forms: dict[str, ResultForm], canvases: dict[str, Canvas]
) -> None:
    if results.keys() != forms.keys():
        before, now = ([f"result{path}" for path in each] for each in (forms, results))
        raise ValueError(f"function must keep one structure, and returned {before} at first but {now} now")
    for path, canvas in canvases.items():
        parts = forms[path].inner_parts(results[path], sum(run.tiles for run in runs), canvas.lines)
        if runs:
            canvas.add(runs, arrays.moved(parts, canvas.sums))
