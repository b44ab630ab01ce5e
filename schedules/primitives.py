"""What TVM's schedules cannot say. `Space.mark` puts one of these on a loop, and the compiler lowers it."""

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
        """The loop's own, or else the defaults."""
        return cls(**json.loads(str(loop.annotations.get(cls.__name__, "{}"))))


class Tasks(Primitive):
    """The outermost of a nest of parallel loops. It also keeps TVM from dropping a loop of one iteration."""


class Vectors(Primitive):
    """The outermost of a nest of vectorized loops: `compiler.simd`."""

    count: int


class Aligned(Primitive):
    """Those vectors read whole vectors where they can, and shuffle."""


Distance = list[int | str]  # a product of numbers, and of the kernel's free sizes by name


class Prefetch(Primitive):
    """How many elements past those vectors' stores and loads to prefetch. A load's distance is `otherwise` if it would
    be more than `most`."""

    stores: int | Distance = 0
    loads: int | Distance = 0
    most: int = 0
    otherwise: int = 0


class Portions(Primitive):
    """A loop of one iteration, which becomes as many tasks as suit the call: `compiler.tasks`. There are `others` of
    it, each of so many `elements`, and a task should have at most `room`."""

    others: Distance
    elements: Distance
    room: int


class Portion(Primitive):
    """The loop of free length that they divide."""


class Stream(Primitive):
    """A result of over `mib` MiB bypasses the cache: `compiler.simd.streaming`."""

    LONG_ROW: ClassVar = 1024  # bytes; the ends of a shorter row cost more than streaming its middle saves

    mib: int
    peel: bool  # for a long row that may start anywhere


class Transposed(Primitive):
    """Inside vectors, the outermost of the loops along which their result is dense: `compiler.transposing`."""

    apart: bool = True  # whether there are gaps between what neighbouring lanes store


class Overshoots(Primitive):
    """Vectors, or iterations, that may lie wholly past the result's edge: `compiler.overshoot`."""


class Rolls(Primitive):
    """The loop over tasks that goes down the image by `rows`, and shares a `Ring`: `compiler.rolling`."""

    rows: int


class Ring(Primitive):
    """The loop that fills a tile's rows."""


class Phases(Primitive):
    """A loop that runs once for each set of `Rows` that are `gap` apart: `compiler.skewing`."""

    gap: int


class Skew(Primitive):
    """A loop over shifts to skew against those rows."""

    rising: bool


class Rows(Primitive):
    """A loop over a register tile's rows."""


class Cascade(Primitive):
    """A loop that sums in blocks, with a period for each level: `compiler.cascade`."""

    periods: list[int]


class Sparse(Primitive):
    """A loop that sums, where most iterations have no term: `compiler.skipping`."""

    outermost: bool


class Bounded(Primitive):
    """A loop whose terms end where a stored number says: `compiler.bounding`."""


class Scatter(Primitive):
    """A loop over the places that terms may go to. Each term goes straight to its own: `compiler.scatter`."""


class Apart(Primitive):
    """A loop of a scatter that runs in parallel, which TVM would refuse."""


class Atomic(Primitive):
    """The outermost of those, if their terms may collide."""


class Alone(Primitive):
    """A loop of a GPU thread's scatter into shared memory, where no place gets more than one term."""


class Boxed(Primitive):
    """Tasks whose tiles may have bounds tests on free sizes: `compiler.tiles`."""


class ThreadEach(Primitive):
    """The iterations of these `Tasks` are threads, this many to a block: `compiler.cuda.grid`."""

    threads: int


class BlockEach(Primitive):
    """They are blocks, of this many threads."""

    threads: int


class InFlight(Primitive):
    """They only copy, and a thread starts its loads before it waits for any."""


class GatherLanes(Primitive):
    """A vectorized store on a GPU, whose lanes first collect in registers: `compiler.cuda.wide`."""


class WideReads(Primitive):
    """A loop whose unrolled body reads shared memory 16 bytes at a time."""


class Wide(Primitive):
    """A short loop along which a GPU's thread moves global memory as aligned vectors: `compiler.cuda.lanes`."""


class Interleaved(Primitive):
    """It fills a shared tile, of which each thread reads so many adjacent `rows`: `compiler.cuda.banks`."""

    rows: int


class AcrossLanes(Primitive):
    """The outermost loop of a sum, whose iterations are neighbouring threads: `compiler.cuda.lanes`."""


class WholeWarps(Primitive):
    """The compiler's own mark on the `Tasks` around such a sum, for which no thread of a warp may stay idle."""


class Lean(Primitive):
    """A grid that waits for memory, and so needs many threads at once: `compiler.cuda.lean`. Each may take so many
    `registers`."""

    registers: int
