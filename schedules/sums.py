"""What every schedule does to its reductions, once their loops are in place."""

import math
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from tvmpatch.core.geometry import kind_of, of_kind

from .primitives import AcrossLanes, Cascade, ForceParallel, Sparse, Warps
from .space import Loop, Space, axis_name

SHORT = 256  # A running sum of so few terms is accurate enough.
BLOCK = 64  # One accumulator of a longer sum takes at most so many terms, or blocks of them.
DYNAMIC = 2**24  # A sum of dynamic length is taken to be this long.


def finish_sums(space: Space) -> None:
    """Make each long sum accurate, and let each search of the padding skip the copies that do not exist."""
    sch = space.sch
    for stage in sch.get_child_blocks(sch.get_sblock("root")):
        block = sch.get(stage)
        named = _reduction_loops(space, stage)
        # A warp's sums fill its registers, which leaves no room for the carries of a long sum.
        is_in_a_warp = any(Warps.marks(sch.get(loop)) for loop in sch.get_loops(stage))
        if is_in_a_warp or "scattered" in block.annotations or "sparse" in block.annotations:
            continue
        axes = [axis for axis, _ in named]
        loops = [loop for _, loop in named]
        _refuse_race(space, block.name_hint, loops)
        searches = "searches_padding" in block.annotations and of_kind(axes, "m", "r")
        is_long = _is_long(space, block, loops)
        if (searches or is_long) and block.init is not None:
            sch.decompose_reduction(stage, loops[0])
        if is_long:
            _cascade(space, loops)
        if searches:
            _skip_missing_copies(space, loops[:-1] if kind_of(axes[-1]) == "j" else loops)


def _refuse_race(space: Space, stage: str, loops: list[Loop]) -> None:
    """Threads or lanes that shared one sum would overwrite each other's terms, and TVM would not notice."""
    for loop in map(space.sch.get, loops):
        if loop.kind not in (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED) or ForceParallel.marks(loop):
            raise ValueError(f"the stage {stage!r} sums over the loop {loop.loop_var}, so that loop must run in order")


def _is_long(space: Space, block: Any, loops: list[Loop]) -> bool:
    terms = math.prod(space.extent(loop) or DYNAMIC for loop in loops)
    adds_floats = isinstance(block.body.value, tirx.Add) and str(block.body.buffer.dtype).startswith("float")
    return terms > SHORT and adds_floats


def _skip_missing_copies(space: Space, loops: list[Loop]) -> None:
    for loop in loops:
        space.mark(loop, Sparse(outermost=loop is loops[0]))


def _reduction_loops(space: Space, stage: Any) -> list[tuple[str, Loop]]:
    """The loops that a stage sums over, outermost first, each with the name of its axis."""
    sch = space.sch
    block = space.sch.get(stage)
    names = {}

    def note(realized: Any) -> None:
        for axis, value in zip(block.iter_vars, realized.iter_values):
            if realized.block.same_as(block) and axis.iter_type == axis.CommReduce:
                names.update(dict.fromkeys(tirx.analysis.undefined_vars(value), axis_name(axis)))

    if any(axis.iter_type == axis.CommReduce for axis in block.iter_vars):
        tvm_ffi.structural_walk(sch.get(sch.get_loops(stage)[-1]), (s_tir.SBlockRealize, note))
    own = [loop for loop in sch.get_loops(stage) if space.extent(loop) != 1 and not AcrossLanes.marks(sch.get(loop))]
    counters = [(sch.get(loop).loop_var, loop) for loop in own]
    return [(names[counter], loop) for counter, loop in counters if counter in names]


def _cascade(space: Space, loops: list[Loop]) -> None:
    """A running sum loses its small terms once it is large, so add up a long one in blocks, and those in blocks:
    see `tvmpatch.lowering.cascade`."""
    terms = 1  # One iteration adds so many terms to the accumulator.
    for loop in reversed(loops):
        extent = space.extent(loop) or DYNAMIC
        periods = [BLOCK // terms]
        if extent <= periods[0]:
            terms *= extent
            continue
        while extent > periods[-1] * BLOCK:
            periods.append(periods[-1] * BLOCK)
        space.mark(loop, Cascade(periods))
        terms = -(-extent // periods[-1])
