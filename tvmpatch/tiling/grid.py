"""Where the tiles lie."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

Corner = tuple[int, ...]  # It holds a tile's number along each axis.


class Line(NamedTuple):
    """The tiles along one axis. Their inner parts cover the canvas, which is the image, padded if that is smaller."""

    size: int  # This is the image's.
    inner: int  # This is a tile's size without its halo.
    halo: int
    stride: int
    starts: tuple[int, ...]  # The tiles' inner parts start here on the canvas.
    offset: int  # The image starts here on the canvas.

    @classmethod
    def over(cls, size: int, kernel: int, stride: int, halo: int) -> "Line":
        inner = kernel - 2 * halo
        last = max(size - inner, 0)
        return cls(size, inner, halo, stride, (*range(0, last, stride), last), max(inner - size, 0) // 2)

    @property
    def kernel(self) -> int:
        return self.inner + 2 * self.halo

    @property
    def length(self) -> int:
        """The length of the canvas."""
        return max(self.size, self.inner)

    def span(self, tile: int) -> slice:
        return slice(self.starts[tile], self.starts[tile] + self.inner)

    def cell(self, tile: int) -> slice:
        """The image's pixels from the start of a tile to the start of the next."""
        edges = [*self.starts[tile : tile + 2], self.size]
        return slice(edges[0], edges[1])

    @property
    def is_one_tile(self) -> bool:
        """Whether a tile is this whole axis of the image, with no padding and no halo."""
        return self.kernel == self.inner == self.size

    def meeting(self, span: slice) -> range:
        """The tiles that reach into a span of the canvas."""
        return range(
            bisect.bisect_right(self.starts, span.start - self.inner), bisect.bisect_left(self.starts, span.stop)
        )

    def scaled(self, factor: Fraction, with_halo: bool, axis: int) -> "Line":
        """The line as a result of another scale sees it. The offset is left to `aligned`."""
        if factor == 1:
            return self._replace(halo=self.halo * with_halo)
        step = factor.denominator
        stride = self.stride if len(self.starts) > 2 else 0
        lengths = {
            "the size": self.size,
            "stride": stride,
            "kernel_size": self.kernel if with_halo else 0,
            "halo": self.halo if with_halo else 0,
        }
        odd = [
            f"{name} {n} ({n - n % step or step} or {n - n % step + step} would do)"
            for name, n in lengths.items()
            if n % step
        ]
        if odd:
            raise ValueError(
                f"function shrinks spatial axis {axis} by {step}, so the tiles' places must divide by {step}, "
                f"and these do not: {', '.join(odd)}"
            )
        size, inner, halo, stride, offset = (int(n * factor) for n in (*self[:4], self.offset))
        return Line(size, inner, halo * with_halo, max(stride, 1), tuple(int(n * factor) for n in self.starts), offset)

    def aligned(self, factors: Iterable[Fraction]) -> "Line":
        """With a small image placed where each of these results has a whole pixel."""
        return self._replace(offset=self.offset - self.offset % math.lcm(*(each.denominator for each in factors)))


class Run(NamedTuple):
    """Tiles that follow each other along the last axis, a stride apart. One kernel call serves them."""

    image: int
    corner: Corner  # This is the first tile's.
    tiles: int


def runs(lines: Sequence[Line], places: Iterable[tuple[int, ...]]) -> list[Run]:
    """`places` are (image, *corner), in row-major order."""
    found: list[Run] = []
    starts = lines[-1].starts
    stride = lines[-1].stride
    following = None
    for place in places:
        if (place[:-1], starts[place[-1]]) == following:
            found[-1] = Run(*found[-1][:2], found[-1].tiles + 1)
        else:
            found.append(Run(place[0], place[1:], 1))
        following = place[:-1], starts[place[-1]] + stride
    return found


def corners(lines: Sequence[Line]) -> Iterator[Corner]:
    return itertools.product(*(range(len(line.starts)) for line in lines))


def covered(lines: Sequence[Line], running: np.ndarray, spans: Sequence[slice]) -> np.ndarray:
    """Which pixels of a part of the image lie under a tile that is `running`."""
    found = np.zeros([span.stop - span.start for span in spans], bool)
    origin = [span.start + line.offset for span, line in zip(spans, lines)]
    near = [line.meeting(slice(start, start + length)) for line, start, length in zip(lines, origin, found.shape)]
    for corner in itertools.product(*near):
        if running[corner]:
            box = [line.span(tile) for line, tile in zip(lines, corner)]
            found[tuple(slice(max(side.start - start, 0), side.stop - start) for side, start in zip(box, origin))] = (
                True
            )
    return found


class Layout(NamedTuple):
    """The axes that an array has beside the spatial ones."""

    channels_last: bool
    batched: bool = True
    has_channels: bool = True

    def arrange(self, batch: Any, channels: Any, spatial: Iterable[Any]) -> tuple[Any, ...]:
        """Put the parts of a shape or of an index in this layout's order."""
        first = [batch] if self.batched else []
        channel = [channels] if self.has_channels else []
        return (*first, *spatial, *channel) if self.channels_last else (*first, *channel, *spatial)

    def split(self, shape: Sequence[int]) -> tuple[int, int, tuple[int, ...]]:
        """The batch, the channels and the size."""
        batch, *rest = shape if self.batched else (1, *shape)
        channel_axis = -1 if self.channels_last else 0
        channels = rest.pop(channel_axis) if self.has_channels else 1
        return batch, channels, tuple(rest)
