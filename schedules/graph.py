"""Placing the stages of any operator, by reading which stage needs which. The general strategies are built on this."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi

from .primitives import Once, Scatter
from .space import Loop, Loops, Space


def arrange(
    space: Space,
    spread: Callable[[Loops], object],
    scatter: Callable[[list[Loop], list[Loop], bool], object] = lambda *_: None,
    unroll: Sequence[str] = (),
    most: int = 1,
) -> None:
    """Inline the copies, and do each sum in registers beside the element that needs it.

    Every other stage is a pass of its own, whose spatial loops go to `spread`. A scatter's tasks and terms then go to
    `scatter`, with whether its terms may collide. `unroll` and `most` are for `Space.accumulate`.
    """
    results = [buffer.name for buffer in space.op.results]
    scatters = [stage for stage in space.stages() if space.scattered(stage)]
    own_passes = {*results, *scatters, *(stage for stage in space.stages() if space.attribute(stage, "whole"))}
    for stage in space.stages():
        if stage not in own_passes and not space.summed(stage):
            space.sch.compute_inline(stage)
    for stage, holder in _passes(space, own_passes, scatters).items():
        if holder != stage:
            space.accumulate(stage, _common_loop(space, stage), unroll, most)
        elif stage in scatters:
            _scatter(space, stage, spread, scatter)
        else:
            spread({name: loop for name, loop in space.loops(stage).items() if name not in space.summed(stage)})


def _passes(space: Space, own_passes: set[str], scatters: list[str]) -> dict[str, str]:
    """Name the pass that holds each stage, from the last stage back. A sum joins its readers' pass if they have one."""
    sch = space.sch
    passes: dict[str, str] = {}
    for stage in reversed(space.stages()):
        readers = [sch.get(reader) for reader in sch.get_consumers(stage)]
        holders = {passes[reader.name_hint] for reader in readers}
        can_join = stage not in own_passes and len(holders) == 1 and holders.isdisjoint(scatters)
        passes[stage] = holders.pop() if can_join and all(_reads_one(reader, stage) for reader in readers) else stage
    return passes


def _reads_one(reader: Any, stage: str) -> bool:
    """Whether an element of `reader` needs one element of `stage`, at a place that no data gives."""
    spans = [span for each in reader.reads if each.source.name == stage for span in each.region]
    loads: list[Any] = []
    tvm_ffi.structural_walk([span.min for span in spans], (tvm.ir.TensorLoad, loads.append))
    return not loads and all(getattr(span.extent, "value", None) == 1 for span in spans)


def _common_loop(space: Space, stage: str) -> Loop:
    """The innermost loop that holds all the readers of a stage."""
    sch = space.sch
    nests = zip(*(sch.get_loops(reader) for reader in sch.get_consumers(stage)))
    common = []
    for first, *others in nests:
        if all(sch.get(loop).same_as(sch.get(first)) for loop in others):
            common.append(first)
    return common[-1]


def _scatter(space: Space, stage: str, spread: Callable[[Loops], object], finish: Callable[..., object]) -> None:
    """One pass clears the stage, and another adds the terms. Its tasks are the axes that no term can leave."""
    sch = space.sch
    loops = space.loops(stage)
    places = [loops.pop(name) for name in space.scattered(stage)]
    terms = [loops.pop(name) for name in space.summed(stage)]
    sch.reorder(*loops.values(), *terms, *places)
    tasks = list(loops.values()) or [sch.add_unit_loop(terms[0])]
    cleared = sch.get(sch.decompose_reduction(stage, tasks[0])).name_hint
    spread({str(i): loop for i, loop in enumerate(sch.get_loops(cleared))})
    for loop in places:
        space.mark(loop, Scatter())
    space.force_parallel(tasks)
    is_once = bool(space.attribute(stage, "once"))
    if is_once:
        space.mark(tasks[0], Once())
    finish(tasks, terms, not is_once)
