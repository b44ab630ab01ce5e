"""A schedule under construction, whose choices have names, defaults and alternatives."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import tvm
from tvm import s_tir, tirx

from tvmpatch.core.geometry import Dim
from tvmpatch.core.targets import Target

from .margins import Margins
from .primitives import Distance, Primitive, Rows, Tasks

Loop = Any
Loops = dict[str, Loop]
Option = TypeVar("Option", int, str)


class Rule(NamedTuple):
    schedule: Callable[["Space"], None]
    margins: Callable[[Any], Margins]
    applies: Callable[[Any], bool] = lambda _: True


class Space:
    """The choices missing from `decisions` are drawn from `sample`, or with none are the defaults.

    A decision that is not among a choice's options is passed over, so a record can guide a nearby shape.
    A schedule may shrink its tiles until one image gives `least_tasks`.
    """

    sch: s_tir.Schedule
    algorithm: str | None

    def __init__(
        self,
        op: Any,
        target: Target,
        decisions: Mapping[str, Any],
        sample: random.Random | None = None,
        least_tasks: int = 1,
    ) -> None:
        self.op, self.target, self._given, self._sample = op, target, decisions, sample
        self.least_tasks = least_tasks
        self.decisions: dict[str, Any] = {}

    def choose(self, name: str, default: Option, others: Iterable[Option]) -> Option:
        options = list(dict.fromkeys([default, *others]))
        if self._given.get(name) in options:
            self.decisions[name] = options[options.index(self._given[name])]
        else:
            self.decisions[name] = self._sample.choice(options) if self._sample else default
        return self.decisions[name]

    def mark(self, loop: Loop, primitive: Primitive) -> None:
        self.sch.annotate(loop, *primitive.annotation)

    def stages(self, *names: str) -> list[str]:
        """Those of `names` that this operator has; or all, in their order."""
        present = [self.sch.get(block).name_hint for block in self.sch.get_child_blocks(self.sch.get_sblock("root"))]
        return [name for name in names or present if name in present]

    def summed(self, stage: str) -> list[str]:
        """The axes that a stage sums over."""
        axes = self.sch.get(self.sch.get_sblock(stage)).iter_vars
        return [axis.var.name.removeprefix("v_") for axis in axes if axis.iter_type == axis.CommReduce]

    def scattered(self, stage: str) -> list[str]:
        """The axes along which its terms name their places."""
        return str(self.sch.get(self.sch.get_sblock(stage)).annotations.get("scattered", "")).split()

    def dtype(self, stage: str) -> str:
        return str(self.sch.get(self.sch.get_sblock(stage)).body.buffer.dtype)

    def loops(self, stage: str) -> Loops:
        """A stage's own loops by axis name, before any of them is split."""
        block = self.sch.get_sblock(stage)
        names = [axis.var.name.removeprefix("v_") for axis in self.sch.get(block).iter_vars]
        return dict(zip(names, self.sch.get_loops(block)[-len(names) :]))

    def extent(self, loop: Loop) -> int | None:
        return getattr(self.sch.get(loop).extent, "value", None)

    def step(self, array: int, axis: str, times: int = 1) -> Distance | int:
        """The distance of that many steps along an axis of the kernel's array of that number."""
        names = [*[*self.op.inputs, *self.op.results][array].axes]
        shape = self.sch.mod["main"].params[array].ty.shape[names.index(axis) + 1 :]
        return times and [times, *(each.value if isinstance(each, tirx.IntImm) else each.name for each in shape)]

    def place(self, stage: str, loop: Loop, scope: str | None = None) -> Loops:
        """Compute only what one iteration of `loop` needs of `stage`."""
        if scope:  # first, as a shared tile must serve all of a block's threads
            self.sch.set_scope(stage, 0, scope)
        self.sch.compute_at(stage, loop, preserve_unit_loops=True)
        return self.loops(stage)

    def hold(self, stage: str, loop: Loop, scope: str | None = None) -> Loops:
        """Likewise, but the tile of a reduction is a copy, so that the sums can be in registers."""
        names = [name for name in self.loops(stage) if name not in self.summed(stage)]
        if self.summed(stage):
            stage = self.sch.get(self.sch.cache_write(stage, 0, "local")).name_hint
        return dict(zip(names, self.place(stage, loop, scope).values()))

    def read_whole(self, stage: str, source: str, axes: Sequence[str]) -> None:
        """Say that an element of `stage` may read `source` anywhere along those axes, and at its own place along the
        others."""

        def spans(index: Loops, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
            return [(n * 0, n) if name in axes else (at, at + 1) for (name, at), n in zip(index.items(), shape)]

        self.reads(stage, source, spans)

    def reads(self, stage: str, source: str, spans: Callable[[Loops, Sequence[Any]], list[tuple[Any, Any]]]) -> None:
        """Say what an element of `stage` may read of `source`: from its indices and the source's shape, a start and a
        stop for each axis. TVM would work out a worse bound."""
        block = self.sch.get(self.sch.get_sblock(stage))
        (index,) = (i for i, region in enumerate(block.reads) if region.source.name == source)
        named = {axis.var.name.removeprefix("v_"): axis.var for axis in block.iter_vars}
        ranges = [end for span in spans(named, block.reads[index].source.shape) for end in span]
        regions = tirx.IndexMap([*named.values()], ranges, None)
        tvm.get_global_func("s_tir.schedule.ScheduleAnnotateBufferAccess")(
            self.sch, self.sch.get_sblock(stage), index, 0, regions
        )

    def accumulate(
        self, stage: str, loop: Loop, unroll: Sequence[str] = (), most: int = 64, rows: str | None = None
    ) -> Loops:
        """Compute a reduction at `loop` in registers. The reduction axes in `unroll` go innermost, and are unrolled
        from the last one back while they hold at most `most` terms. The tile's axis `rows` is marked as its `Rows`."""
        loops, summed = self.place(stage, loop, "local"), self.summed(stage)
        tile = [loops[name] for name in loops if name not in summed]
        inner = [loops[name] for name in unroll if name in summed]
        outer = [loops[name] for name in summed if name not in unroll]
        self.sch.reorder(*outer, *inner, *tile)
        for each in reversed(inner):
            if (extent := self.extent(each)) is None or extent > most:
                break
            most //= extent
            self.unroll(each)
        self.unroll(*tile)
        if rows:
            self.mark(loops[rows], Rows())
        self.sch.decompose_reduction(stage, [*outer, *inner][0])
        return loops

    def parallel(self, *loops: Loop) -> None:
        for loop in loops:
            self.sch.parallel(loop)
        self.mark(loops[0], Tasks())

    def unroll(self, *loops: Loop) -> None:
        for loop in loops:
            if self.extent(loop) != 1:
                self.sch.unroll(loop)


def sized(dim: Dim, typical: int = 128) -> int:
    """A size to plan with when the real one is free."""
    return typical if dim is None else dim


def divisor(extent: int, most: int) -> int:
    """The largest that is at most `most`."""
    return max((n for n in range(1, min(most, extent) + 1) if extent % n == 0), default=1)


def even_tile(extent: Dim, most: int) -> int:
    """The smallest tile that covers `extent` in as few tiles as `most` does."""
    most = max(most, 1)
    return most if extent is None else -(-extent // -(-extent // most))
