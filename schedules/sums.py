"""What every schedule does to its reductions, once their loops are in place."""

import math
import re
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from .primitives import AcrossLanes, Cascade, Sparse
from .space import Loop, Space

SHORT = 256  # terms; a running sum of so few is accurate enough
BLOCK = 64  # the most terms, or blocks of them, that one accumulator of a longer sum takes
FREE = 2**24  # the length to plan for when it is free


def finish_sums(space: Space) -> None:
    sch = space.sch
    for stage in sch.get_child_blocks(sch.get_sblock("root")):
        block, named = sch.get(stage), _reduction_loops(space, stage)
        if "scattered" in block.annotations or "sparse" in block.annotations:  # the second has few terms that are not 0
            continue
        loops, sparse = [loop for _, loop in named], any(re.fullmatch(r"[mr]\d", name) for name, _ in named)
        terms = math.prod(space.extent(loop) or FREE for loop in loops)
        adds = isinstance(block.body.value, tirx.Add)
        long = terms > SHORT and adds and str(block.body.buffer.dtype).startswith("float")
        if (sparse or long) and block.init is not None:
            sch.decompose_reduction(stage, loops[0])
        if long:
            _cascade(space, loops)
        if sparse:  # few of an element's copies in the padding exist: see `tvmpatch.compiler.skipping`
            for loop in loops[:-1] if named[-1][0][0] == "j" else loops:
                space.mark(loop, Sparse(loop is loops[0]))


def _reduction_loops(space: Space, stage: Any) -> list[tuple[str, Loop]]:
    """Outermost first, each with the name of its axis."""
    sch, block, names = space.sch, space.sch.get(stage), {}

    def note(realized: Any) -> None:
        for axis, value in zip(block.iter_vars, realized.iter_values):
            if realized.block.same_as(block) and axis.iter_type == axis.CommReduce:
                names.update(dict.fromkeys(tirx.analysis.undefined_vars(value), axis.var.name.removeprefix("v_")))

    if any(axis.iter_type == axis.CommReduce for axis in block.iter_vars):
        tvm_ffi.structural_walk(sch.get(sch.get_loops(stage)[-1]), (s_tir.SBlockRealize, note))
    own = [loop for loop in sch.get_loops(stage) if space.extent(loop) != 1 and not AcrossLanes.marks(sch.get(loop))]
    counters = [(sch.get(loop).loop_var, loop) for loop in own]
    return [(names[counter], loop) for counter, loop in counters if counter in names]


def _cascade(space: Space, loops: list[Loop]) -> None:
    """A running sum loses its small terms once it is large, so add up a long one in blocks, and those in blocks:
    see `tvmpatch.compiler.cascade`."""
    terms = 1  # that one iteration adds to the accumulator
    for loop in reversed(loops):
        extent, periods = space.extent(loop) or FREE, [BLOCK // terms]
        if extent <= periods[0]:
            terms *= extent
            continue
        while extent > periods[-1] * BLOCK:
            periods.append(periods[-1] * BLOCK)
        space.mark(loop, Cascade(periods))
        terms = -(-extent // periods[-1])
