"""`Space`: a TVM schedule under construction, with helpers that speak of stages and named axes."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import tvm
from tvm import s_tir, tirx

from tvmpatch.core.geometry import Dim
from tvmpatch.core.targets import Target
from tvmpatch.ops.parts.roles import Role

from .primitives import Distance, ForceParallel, Primitive, Tasks, TileRows

Loop = Any
Loops = dict[str, Loop]
Option = TypeVar("Option", int, str)


class Space:
    """A schedule whose choices have names, defaults and alternatives, and so also form the tuner's search space.

    The choices missing from `decisions` are drawn from `sample`, or with none are the defaults. A decision that is not
    among a choice's options is passed over, so a record can guide a nearby shape. A schedule may shrink its tiles until
    one image gives `least_tasks`.
    """

    sch: s_tir.Schedule
    algorithm: str | None = None  # With None, the operator's `define` is scheduled.

    def __init__(
        self,
        op: Any,
        target: Target,
        decisions: Mapping[str, Any],
        sample: random.Random | None = None,
        least_tasks: int = 1,
    ) -> None:
        self.op = op
        self.target = target
        self._given = decisions
        self._sample = sample
        self.least_tasks = least_tasks
        self.decisions: dict[str, Any] = {}

    def start(self, sch: s_tir.Schedule) -> None:
        """Take a definition to schedule."""
        self.sch = sch
        self._attributes = {stage: dict(self.block(stage).annotations.items()) for stage in self.stages()}

    def choose(self, name: str, default: Option, others: Iterable[Option]) -> Option:
        """Offer the tuner a choice. Every combination of choices must give the right result."""
        options = list(dict.fromkeys([default, *others]))
        if self._given.get(name) in options:
            self.decisions[name] = options[options.index(self._given[name])]
        elif not self._sample:
            self.decisions[name] = default
        elif self.decisions.get(name) not in options:  # A choice that is asked for twice is drawn once.
            self.decisions[name] = self._sample.choice(options)
        return self.decisions[name]

    # Looking at stages

    def stages(self) -> list[str]:
        """The stages that have not been inlined, in their order."""
        return [self.sch.get(block).name_hint for block in self.sch.get_child_blocks(self.sch.get_sblock("root"))]

    def with_role(self, *roles: Role) -> list[str]:
        """The stages that have one of those roles, in the order of the roles."""
        stages = self.stages()
        return [stage for role in roles for stage in stages if self.role(stage) == role]

    def role(self, stage: str) -> str | None:
        return self.attribute(stage, "role")

    def attribute(self, stage: str, name: str) -> Any:
        """What the definition says of a stage, or None: see `tvmpatch.ops.parts.stages.stage`."""
        return self._attributes.get(stage, {}).get(name)

    def parts_of(self, stage: str) -> list[str]:
        """The stages that the definition made for this one."""
        return [part for part in self._attributes if self.attribute(part, "of") == stage]

    def sources(self, stage: str) -> list[str]:
        """The inputs and stages that a stage reads."""
        return [region.source.name for region in self.block(stage).reads]

    def block(self, stage: str) -> Any:
        return self.sch.get(self.sch.get_sblock(stage))

    def summed(self, stage: str) -> list[str]:
        """The axes that a stage sums over."""
        axes = self.block(stage).iter_vars
        return [axis_name(axis) for axis in axes if axis.iter_type == axis.CommReduce]

    def scattered(self, stage: str) -> list[str]:
        """The axes along which a scatter's terms name their places."""
        return str(self.block(stage).annotations.get("scattered", "")).split()

    def dtype(self, stage: str) -> str:
        return str(self.block(stage).body.buffer.dtype)

    def loops(self, stage: str) -> Loops:
        """A stage's own loops by axis name, before any of them is split."""
        block = self.sch.get_sblock(stage)
        names = [axis_name(axis) for axis in self.sch.get(block).iter_vars]
        return dict(zip(names, self.sch.get_loops(block)[-len(names) :]))

    def extent(self, loop: Loop) -> int | None:
        """A loop's length, or None if that is dynamic."""
        return getattr(self.sch.get(loop).extent, "value", None)

    def step(self, array: int, axis: str, times: int = 1) -> Distance | int:
        """The distance of that many steps along an axis of the kernel's array of that number."""
        names = list([*self.op.inputs, *self.op.results][array].axes)
        shape = self.sch.mod["main"].params[array].ty.shape[names.index(axis) + 1 :]
        return times and [times, *(each.value if isinstance(each, tirx.IntImm) else each.name for each in shape)]

    # Changing the loops

    def mark(self, loop: Loop, primitive: Primitive) -> None:
        self.sch.annotate(loop, *primitive.annotation)

    def place(self, stage: str, loop: Loop, scope: str | None = None) -> Loops:
        """Compute only what one iteration of `loop` needs of `stage`."""
        if scope:  # This comes first, as a shared tile must serve all of a block's threads.
            self.sch.set_scope(stage, 0, scope)
        self.sch.compute_at(stage, loop, preserve_unit_loops=True)
        return self.loops(stage)

    def hold(self, stage: str, loop: Loop, scope: str | None = None) -> Loops:
        """As `place`, but a reduction's tile is a copy of it, so that the sums themselves can stay in registers."""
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
        block = self.block(stage)
        (index,) = (i for i, region in enumerate(block.reads) if region.source.name == source)
        named = {axis_name(axis): axis.var for axis in block.iter_vars}
        ranges = [end for span in spans(named, block.reads[index].source.shape) for end in span]
        regions = tirx.IndexMap(list(named.values()), ranges, None)
        tvm.get_global_func("s_tir.schedule.ScheduleAnnotateBufferAccess")(
            self.sch, self.sch.get_sblock(stage), index, 0, regions
        )

    def accumulate(
        self, stage: str, loop: Loop, unroll: Sequence[str] = (), most: int = 64, rows: str | None = None
    ) -> Loops:
        """Compute a reduction at `loop` in registers. The reduction axes in `unroll` go innermost, and are unrolled
        from the last one back while they hold at most `most` terms. The tile's axis `rows` is marked as its `TileRows`.
        """
        loops = self.place(stage, loop, "local")
        summed = self.summed(stage)
        tile = [loops[name] for name in loops if name not in summed]
        inner = [loops[name] for name in unroll if name in summed]
        outer = [loops[name] for name in summed if name not in unroll]
        self.sch.reorder(*outer, *inner, *tile)
        for each in reversed(inner):
            extent = self.extent(each)
            if extent is None or extent > most:
                break
            most //= extent
            self.unroll(each)
        self.unroll(*tile)
        if rows:
            self.mark(loops[rows], TileRows())
        self.sch.decompose_reduction(stage, [*outer, *inner][0])
        return loops

    def parallel(self, *loops: Loop) -> None:
        for loop in loops:
            self.sch.parallel(loop)
        self.mark(loops[0], Tasks())

    def force_parallel(self, loops: Sequence[Loop], outermost: bool = True) -> None:
        """As `parallel`, for loops that TVM cannot prove to be independent, such as those of a scatter."""
        for loop in loops:
            self.mark(loop, ForceParallel())
        if outermost:
            self.mark(loops[0], Tasks())

    def unroll(self, *loops: Loop) -> None:
        for loop in loops:
            if self.extent(loop) != 1:
                self.sch.unroll(loop)


def axis_name(axis: Any) -> str:
    """TVM puts a prefix before the names of a stage's axes."""
    return axis.var.name.removeprefix("v_")


def sized(dim: Dim, typical: int = 128) -> int:
    """A size to plan with when the real one is dynamic."""
    return typical if dim is None else dim


def ceil_div(a: Any, b: int) -> Any:
    """`a / b`, rounded up. A dynamic size, which is None, stays so."""
    return None if a is None else -(-a // b)


def divisor(extent: int, most: int) -> int:
    """The largest divisor of `extent` that is at most `most`."""
    return max((n for n in range(1, min(most, extent) + 1) if extent % n == 0), default=1)


def even_tile(extent: Dim, most: int) -> int:
    """The smallest tile that covers `extent` in as few tiles as `most` does."""
    most = max(most, 1)
    return most if extent is None else ceil_div(extent, ceil_div(extent, most))
