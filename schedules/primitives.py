"""What TVM's schedules cannot say. `Space.mark` puts one of these on a loop, and a pass lowers it.

Each names its pass: a file of `tvmpatch.lowering`, or of a backend's `codegen`.
"""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, ClassVar, Self, dataclass_transform


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Primitive:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @property
    def annotation(self) -> tuple[str, str]:
        return type(self).__name__, json.dumps(dataclasses.asdict(self))

    @classmethod
    def marks(cls, loop: Any) -> bool:
        return cls.__name__ in loop.annotations

    @classmethod
    def of(cls, loop: Any) -> Self:
        """The primitive that marks a loop, or else one with the defaults."""
        return cls(**json.loads(str(loop.annotations.get(cls.__name__, "{}"))))


# Both backends lower these.


class Tasks(Primitive):
    """This loop is the outermost of a nest of parallel loops. The mark also keeps TVM from dropping it if it runs
    once."""


class ForceParallel(Primitive):
    """This loop runs in parallel, though TVM cannot prove that it may. See `scatter`."""


class Turns(Primitive):
    """Of this parallel loop's iterations, those that lie a `period` apart are one task. See `turns`."""

    period: int


class Scatter(Primitive):
    """This loop goes over the places that a term may go to. Each term goes straight to its own instead. See
    `scatter`."""


class Once(Primitive):
    """Each place gets exactly one term of the scatter in this loop. It is stored, and nothing is cleared. See
    `scatter`."""


class Optimistic(Primitive):
    """The conditions of the sums in this loop only keep NaN from meeting a weight of 0. So they are left out, unless a
    sum then turns out not to be finite. See `retrying`."""


class Cascade(Primitive):
    """This loop sums in blocks, and those in blocks, with a period for each level. See `cascade`."""

    periods: list[int]


class Sparse(Primitive):
    """This loop sums, and skips the many iterations that have no term. See `skipping`."""

    outermost: bool
    tests_once: bool = False  # If so, the term loses the conditions that its loops now see to.


class Bounded(Primitive):
    """This loop ends where a stored number says. See `bounding`."""


# The CPU lowers these.

Distance = list[int | str]  # This is a product of numbers, and of the kernel's dynamic sizes by name.


class Vectors(Primitive):
    """This loop is the outermost of a nest of vectorized loops, and a vector has so many lanes. See `simd`."""

    count: int


class Aligned(Primitive):
    """These vectors load whole aligned vectors where they can, and shuffle them. See `simd.memory`."""


class Prefetch(Primitive):
    """These vectors prefetch so many elements past their stores and loads. A load's distance is `otherwise` if it would
    be more than `most`. See `simd.loops`."""

    stores: int | Distance = 0
    loads: int | Distance = 0
    most: int = 0
    otherwise: int = 0


class Stream(Primitive):
    """These vectors bypass the cache if the result has over `mib` MiB. See `simd.streaming`."""

    LONG_ROW: ClassVar = 1024  # In a row of fewer bytes, the ends cost more than streaming the middle saves.

    mib: int
    peel: bool  # A long row that may start anywhere has its ends stored as usual.


class Transposed(Primitive):
    """This loop lies inside vectors, and their result is dense along it. See `transposing`."""

    has_gaps: bool = True  # If so, there are gaps between what neighbouring lanes store.


class Overshoots(Primitive):
    """These vectors or iterations may lie wholly past the result's edge, and are then skipped. See `overshoot`."""


class Portions(Primitive):
    """This loop of one iteration becomes as many tasks as suit the call. See `tasks`.

    It runs `others` times, on so many `elements` each time. A task should have at most `room` of them.
    """

    others: Distance
    elements: Distance
    room: int


class Portion(Primitive):
    """This is the loop of dynamic length that `Portions` divides."""


class DynamicTiles(Primitive):
    """These tasks have tiles that TVM cannot size, as their bounds depend on dynamic sizes. See `tiles`."""


class Rolls(Primitive):
    """This loop over tasks goes down the image by `rows`, and neighbouring tasks share a `Ring`. See `rolling`."""

    rows: int


class Ring(Primitive):
    """This loop fills a tile's rows, which are kept in a ring."""


class Skew(Primitive):
    """This loop over shifts is skewed against the `TileRows`, so that they all read the same row. See `skewing`."""

    rising: bool


class Phases(Primitive):
    """This loop runs once for each set of `TileRows` that lie `gap` rows from each other. See `skewing`."""

    gap: int


class TileRows(Primitive):
    """This loop goes over the rows of a register tile."""


# CUDA lowers these.


class ThreadEach(Primitive):
    """Each of these `Tasks` is a thread, with so many to a block. See `grid`."""

    threads: int


class BlockEach(Primitive):
    """Each of these `Tasks` is a block of so many threads. See `grid`."""

    threads: int


class InFlight(Primitive):
    """These `Tasks` only copy, and a thread starts all its loads before it waits for any. See `flight`."""


class Lean(Primitive):
    """This grid waits for memory, and so needs many threads at once. Each may take so many `registers`. See `lean`."""

    registers: int


class Atomic(Primitive):
    """The terms of the scatter in this loop may collide, and are added atomically. See `scatter`."""


class NoCollisions(Primitive):
    """This loop scatters into shared memory, and no place gets more than one term. See `scatter`."""


class GatherLanes(Primitive):
    """The lanes of this vectorized store first collect in registers. See `wide`."""


class WideReads(Primitive):
    """This loop's unrolled body reads shared memory 16 bytes at a time. See `wide`."""


class Wide(Primitive):
    """Along this short loop, a thread moves global memory as aligned vectors. See `lanes`."""


class AcrossLanes(Primitive):
    """This loop's iterations are neighbouring threads, which add up their sums by shuffles. See `lanes`."""


class WholeWarps(Primitive):
    """The compiler puts this on the `Tasks` around such a sum, as no thread of a warp may stay idle there."""


class Interleaved(Primitive):
    """This loop fills a shared tile, of which each thread reads so many adjacent `rows`. See `banks`."""

    rows: int


# CUDA lowers these too, for warps that multiply matrices. See `warps`.


class Warps(Primitive):
    """Each iteration of this loop is a warp, and its local tiles are spread over the warp's lanes."""


class OwnBarriers(Primitive):
    """These blocks hold `Warps`, whose lowering lays out their shared tiles and places their barriers."""


class Rows(Primitive):
    """This loop goes over the 16 rows of a warp's tile."""


class Columns(Primitive):
    """This loop goes over the columns of a warp's tile. If they are `paired`, global memory moves two at a time."""

    paired: bool = False


class WarpProduct(Primitive):
    """This loop goes over the terms of a matrix product: a warp's tile times a shared one, summed in float32 at least.

    On `tensor_cores`, the shared tile is float16 or bfloat16, and the warp's is rounded to that type.
    """

    tensor_cores: bool


class Steps(Primitive):
    """All of a warp's loops with this mark become one. Its shared tiles are fetched a step ahead."""


class RunningPeak(Primitive):
    """These rows take the greatest of all their `Steps`. Each sum over those is linear in `exp2(score - peak)`, and
    any other number near the peak would give the same results."""


class Skips(Primitive):
    """These rows test whether a step has any terms for them. A warp skips a step that has none."""


class WarpTasks(Primitive):
    """A warp's lanes share the iterations of this loop, and of an unmarked one just inside it. A shared tile that they
    fill, or that `Rows` fill, is the warp's own."""


class Asynchronous(Primitive):
    """This short loop copies from global to shared memory, and the thread does not wait for it."""
