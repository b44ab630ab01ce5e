"""What the vectors of `combine` run along, within one row of the image. `STRATEGIES`, at the end, picks one way.

A pixel's phase is its position modulo the stride. It decides which taps read the pixel, so the pixels of one phase have
the same taps, at neighbouring windows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.core.geometry import Axis
from tvmpatch.ops.algorithms import Algorithm
from tvmpatch.ops.parts.windows import block_of

from ..space import Loop, Loops, Space
from ..strategy import Strategy, first_chosen
from .common import real_lanes, tile, volume


class Nest(NamedTuple):
    """The loops over one row."""

    outer: list[Loop]
    vector: list[Loop]
    phases: Sequence[Loop] = ()  # These lie inside the vectors, and each has sums of its own.
    stored: Sequence[Loop] = ()  # The vectors are transposed, and stored along these.


class Row(NamedTuple):
    """A row's loops before they are arranged."""

    space: Space
    op: Any  # Its patches have the order in which the sums find them.
    columns: Loop
    pixel: Loops  # These go over a pixel: its channels c if a task has them all, and a complex number's parts z.

    @property
    def lanes(self) -> int:
        return real_lanes(self.space)

    @property
    def stride(self) -> int:
        return period_of(self.op.axes[-1])

    @property
    def has_many_channels(self) -> bool:
        return "c" in self.pixel and self.op.channels >= self.lanes // 2

    @property
    def has_channels_outside(self) -> bool:
        """Whether the loop over channels goes outside the vectors, as they are planes of the image."""
        is_one_plane = self.op.channels == 1 and "z" not in self.pixel
        return "c" in self.pixel and (not self.op.channels_last or is_one_plane)

    @property
    def stores_channels(self) -> bool:
        """Whether vectors along the row are transposed, as the channels lie side by side only in the image."""
        op = self.op
        if "c" not in self.pixel or "z" in self.pixel or self.has_channels_outside or op.fastest == "c":
            return False
        return op.channels >= 4 or op.fastest_kind == "k"

    @property
    def within_vector(self) -> list[Loop]:
        """The loops over a pixel that a vector along the row spans too."""
        has_channels_elsewhere = self.has_channels_outside or self.stores_channels
        return [loop for name, loop in self.pixel.items() if not (name == "c" and has_channels_elsewhere)]

    @property
    def lanes_per_pixel(self) -> int:
        return volume(self.space, self.within_vector)

    def split_channels(self) -> tuple[list[Loop], list[Loop]]:
        """The loops over channels that go outside the vectors, and those that the vectors are stored along."""
        if self.stores_channels:
            blocks, channels = tile(self.space, self.pixel["c"], self.lanes, exact=True)
            return [blocks], [channels]
        return [self.pixel["c"]] if self.has_channels_outside else [], []


def along_channels(row: Row) -> Nest:
    """A pixel's channels fill a vector, so no lane needs a test of its own."""
    return Nest([row.columns], list(row.pixel.values()))


def _has_channels_last(row: Row) -> bool:
    if not (row.has_many_channels and row.op.channels_last):
        return False
    return row.op.fastest == "c" or "z" in row.pixel or not row.space.choose("transpose", 1, [0])


def along_channels_transposed(row: Row) -> Nest:
    """The patches are dense along their channels, and the image along its rows. So the sums run along the channels,
    and squares of them are transposed once, as they are stored."""
    blocks, columns = tile(row.space, row.columns, row.lanes, exact=True)
    return Nest([blocks], [row.pixel["c"]], stored=[columns])


def _has_patches_with_channels_last(row: Row) -> bool:
    return row.has_many_channels and row.op.fastest == "c" and "z" not in row.pixel


def by_window(row: Row) -> Nest:
    """A block of pixels goes through the windows that meet it, and reads a dense run of taps from each."""
    outer, stored = row.split_channels()
    blocks, columns = row.space.sch.split(row.columns, [None, block_of(row.op.axes[-1])])
    return Nest([blocks, *outer], [columns, *row.within_vector], stored=stored)


def _goes_by_window(row: Row) -> bool:
    return row.op.goes_by_window and row.space.algorithm != Algorithm.DIRECT


def one_phase_at_a_time(row: Row) -> Nest:
    """A vector holds one phase, and so reads each tap densely. Its stores are transposed anyway, so their stride costs
    nothing more."""
    outer, stored = row.split_channels()
    windows, phases = row.space.sch.split(row.columns, [None, row.stride])
    return Nest([*outer, phases], [windows], stored=stored)


def _stores_strided_windows(row: Row) -> bool:
    return row.stores_channels and row.stride > 1 and row.op.fastest_kind == "o"


def interleaved_phases(row: Row) -> Nest:
    """Each phase is summed in a vector of its own, from dense reads. The phases are interleaved as they are stored."""
    outer, _ = row.split_channels()
    windows, phases = row.space.sch.split(row.columns, [None, row.stride])
    if row.stride * row.lanes_per_pixel > 16:  # So many sums would not fit the registers.
        blocks, phases = row.space.sch.split(phases, [None, max(row.lanes // row.lanes_per_pixel, 1)])
        outer.append(blocks)
    return Nest(outer, [windows], [phases, *row.within_vector])


def _has_phases(row: Row) -> bool:
    per_pixel = row.lanes_per_pixel
    is_simple = not row.stores_channels and (per_pixel == 1 or (row.op.fastest_kind == "o" and per_pixel <= 6))
    return is_simple and row.stride * per_pixel > 1 and (row.stride <= 32 or _phases_pay(row))


def _phases_pay(row: Row) -> bool:
    """They do not with too few windows to fill a vector, nor where the taps of abutting windows lie side by side."""
    op, axis = row.op, row.op.axes[-1]
    if searches_padding(row.space):
        return False
    if op.fastest_kind == "o":
        return axis.windows is None or axis.windows > 4 or row.stride < axis.windows * row.lanes
    taps_abut = op.fastest_kind == "k" and axis.kernel == axis.extent == row.stride > 1
    return row.stride < 4 and not taps_abut


def whole_periods(row: Row) -> Nest:
    """Each step of the vectors spans whole strides, so every lane keeps its phase and the shuffles are constants."""
    outer, stored = row.split_channels()
    return Nest(outer, [*row.space.sch.split(row.columns, [None, row.stride]), *row.within_vector], stored=stored)


def _has_short_period(row: Row) -> bool:
    most_vectors = 2 if row.stores_channels else 16
    return 1 < row.stride * row.lanes_per_pixel <= most_vectors * row.lanes and not searches_padding(row.space)


def within_one_stride(row: Row) -> Nest:
    """The stride is longer than a vector, so the pixels of one stride read neighbouring taps of the same windows."""
    outer, stored = row.split_channels()
    windows, columns = row.space.sch.split(row.columns, [None, row.stride])
    return Nest([windows, *outer], [columns, *row.within_vector], stored=stored)


def _has_long_stride(row: Row) -> bool:
    return row.stride >= row.lanes and row.op.fastest_kind in ("k", "c")


def along_columns(row: Row) -> Nest:
    """The vectors follow the row. With a stride of 1, each tap is then one dense load."""
    outer, stored = row.split_channels()
    return Nest(outer, [row.columns, *row.within_vector], stored=stored)


STRATEGIES = [
    Strategy(along_channels, is_legal=_has_channels_last),
    Strategy(along_channels_transposed, is_legal=_has_patches_with_channels_last, switch="transpose"),
    Strategy(by_window, is_legal=_goes_by_window),
    Strategy(one_phase_at_a_time, is_legal=_stores_strided_windows),
    Strategy(interleaved_phases, is_legal=_has_phases, pays=_phases_pay, switch="phases"),
    Strategy(whole_periods, is_legal=_has_short_period),
    Strategy(within_one_stride, is_legal=_has_long_stride),
    Strategy(along_columns),
]


def vectors_for(row: Row) -> Nest:
    return first_chosen(row.space, STRATEGIES, row).schedule(row)


def period_of(axis: Axis) -> int:
    """The stride, or 1 if that dwarfs the image, as a loop over its phases would then be nearly all in vain."""
    return axis.stride if axis.stride <= max(axis.size or 2**16, 32) else 1


def searches_padding(space: Space) -> bool:
    """Whether each element looks for its copies in the padding, as it must where that is vast."""
    return space.op.folds_padding and space.algorithm == Algorithm.DIRECT


def loads_per_tap(space: Space, nest: Nest, op: Any) -> int:
    """About how many loads one tap takes, in one step of the vectors."""
    lanes = real_lanes(space)
    stride = op.axes[-1].stride
    if nest.phases:
        reads_densely = op.fastest_kind == "o" and stride <= lanes
        return volume(space, nest.phases) * (1 if reads_densely else 4)
    _, *inner = nest.vector
    if op.fastest == "c" and op.channels >= lanes // 2 and DTYPES[op.dtype].parts == 1:
        return 1
    if op.fastest_kind == "o" and not inner and (stride == 1 or nest.stored):
        return 1
    if op.fastest_kind == "k" and stride >= lanes:
        return 4
    return lanes * min(volume(space, inner), 3)  # Each lane is a load of its own.
