"""From a workload to scheduled loops, and from those to flat statements on plain pointers."""

from collections.abc import Callable, Mapping
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvmpatch import schedules

from ..core.targets import Target
from ..core.workload import Workload
from ..ops import define
from .cascade import cascade
from .in_place import in_place
from .nests import nest, sequence
from .skipping import skip_missing_terms


def new_schedule(workload: Workload, seed: int | None = None) -> s_tir.Schedule:
    return s_tir.Schedule(_without_unread_stages(define(workload)), seed=seed, error_render_level="fast")


def _without_unread_stages(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Where all the windows lie in the padding, TVM may prove that a stage is never read, and then cannot place it."""
    root, kept, needed = function.body.block, [], {"out"}
    for stage in reversed(stages := tirx.stmt_list(root.body)):
        block = nest(stage)[1].block
        if block.name_hint in needed:
            kept.insert(0, stage)
            needed |= {region.source.name for region in block.reads}
    if len(kept) == len(stages):
        return function
    buffers = [buffer for buffer in root.alloc_buffers if buffer.name in needed]
    body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", sequence(*kept), alloc_buffers=buffers))
    return function.with_body(body).with_attr("degenerate", True)


def schedule(workload: Workload, target: Target, decisions: Mapping[str, Any] | None) -> schedules.Space:
    """Choices that `decisions` leaves open take their defaults. None asks for the plain schedule."""
    space = schedules.Space(new_schedule(workload), workload, target, decisions or {})
    schedules.apply(space, plain=decisions is None)
    return space


def run(function: tirx.PrimFunc, *passes: tvm.transform.Pass) -> tirx.PrimFunc:
    return tvm.transform.Sequential(list(passes))(tvm.IRModule({"main": function}))["main"]


def flatten(function: tirx.PrimFunc, *rewrites: Callable[[tirx.Stmt], tirx.Stmt]) -> tirx.PrimFunc:
    """The part of TVM's pipeline that both targets share. Its packed calling convention is left out: callers
    have checked their arguments, and a library that takes plain pointers needs nothing of TVM to run.

    The `rewrites` see plain loops, and buffers that still have their axes.
    """
    passes = s_tir.transform
    function = run(
        function,
        passes.CanonicalizeLoop(),
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.LiftThreadBinding(),
        passes.CompactBufferAllocation(),
        passes.UnifyThreadBinding(),
        passes.LowerOpaqueBlock(),
    )
    function = in_place(function)
    for rewrite in (skip_missing_terms, cascade, *rewrites):
        function = function.with_body(rewrite(function.body))
    function = run(function, tirx.transform.ConvertSSA(), tirx.transform.FlattenBuffer(), tirx.transform.StmtSimplify())
    pointers = {
        param: tirx.Var(param.name, tirx.buffer_data_pointer_type(param))
        for param in function.params
        if tirx.is_buffer_var(param)
    }
    body = [
        tirx.DeclBuffer(node.buffer, data=pointers[node.data.args[0]]) if isinstance(node, tirx.DeclBuffer) else node
        for node in function.body.seq
    ]
    return tirx.PrimFunc([pointers.get(param, param) for param in function.params], tirx.SeqStmt(body))
