"""From an operator to its scheduled loops."""

import random
from collections.abc import Mapping
from typing import Any

from tvm import s_tir, te, tirx

from tvmpatch.schedules.margins import Margins

from .. import schedules
from ..backends import backend_of
from ..core.op import Op
from ..core.targets import Target
from ..lowering.nests import nest, sequence
from ..ops.parts.stages import MARGINS


class Schedule(s_tir.Schedule):
    """TVM checks the arguments of these in Python, which is slow, and a schedule calls them hundreds of times."""

    get, get_loops, get_sblock = (
        getattr(s_tir.Schedule, each).__wrapped__ for each in ("get", "get_loops", "get_sblock")
    )


def define(op: Op, algorithm: str | None = None, margins: Margins | None = None, **parameters: Any) -> tirx.PrimFunc:
    """The kernel as written. Its parameters are the inputs, the results, then the operator's scalars."""
    symbolic = op.with_dims(te.var(f"size{i}", "int64") if dim is None else dim for i, dim in enumerate(op.dims))
    words = [te.var(f"constant{i}", "uint64") for i in range(len(op.words))]
    token = MARGINS.set(margins or {})
    try:
        arrays = (symbolic.algorithms[algorithm] if algorithm else symbolic.define)(*words, **parameters)
    finally:
        MARGINS.reset(token)
    function = te.create_prim_func([*(array.tensor for array in arrays), *symbolic.dynamic_sizes(op), *words], "int64")
    function = _with_results_in_order(function, op) if len(op.results) > 1 else function
    return function.with_attr("in_place", True) if op.in_place else function


def _with_results_in_order(function: tirx.PrimFunc, op: Op) -> tirx.PrimFunc:
    """A definition lists its results in the order in which they are computed, which need not be that of its buffers."""
    parameters = list(function.params)
    first = len(op.inputs)
    count = len(op.results)
    by_name = {parameter.name: parameter for parameter in parameters[first : first + count]}
    parameters[first : first + count] = [by_name[result.name] for result in op.results]
    return tirx.PrimFunc(parameters, function.body, attrs=function.attrs)


def schedule(
    op: Op,
    target: Target,
    decisions: Mapping[str, Any] | None,
    sample: random.Random | None = None,
    least_tasks: int = 1,
) -> schedules.Space:
    """Choices that `decisions` leaves open take their defaults, or are drawn. None asks for the plain schedule."""

    def unscheduled(algorithm: str | None, margins: Margins, **parameters: Any) -> s_tir.Schedule:
        function = _without_unread_stages(define(op, algorithm, margins, **parameters), op)
        # TVM's checks refuse two things that are right: clearing a sum that overlapping windows read, and vectors that
        # hold a moving window's stages. `schedules.sums` refuses the race that those checks would have caught.
        return Schedule(function, error_render_level="fast", enable_check=False)

    space = schedules.Space(op, target, decisions or {}, sample, least_tasks)
    schedules.apply(space, backend_of(target).codegen.SCHEDULES, unscheduled, plain=decisions is None)
    return space


def _without_unread_stages(function: tirx.PrimFunc, op: Op) -> tirx.PrimFunc:
    """Where all the windows lie in the padding, TVM may prove that a stage is never read, and then cannot place it."""
    kept: list[tirx.Stmt] = []
    root = function.body.block
    needed = {buffer.name for buffer in op.results}
    stages = tirx.stmt_list(root.body)
    for stage in reversed(stages):
        block = nest(stage)[1].block
        if block.name_hint in needed:
            kept.insert(0, stage)
            needed |= {region.source.name for region in block.reads}
    if len(kept) == len(stages):
        return function
    buffers = [buffer for buffer in root.alloc_buffers if buffer.name in needed]
    body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", sequence(*kept), alloc_buffers=buffers))
    return function.with_body(body).with_attr("degenerate", True)
