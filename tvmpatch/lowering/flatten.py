"""From scheduled loops to flat statements on plain pointers."""

from collections.abc import Callable

import tvm
from tvm import s_tir, tirx

from . import tiles
from .bounding import bounded
from .cascade import cascade
from .in_place import in_place
from .scatter import scatter
from .skipping import skip_missing_terms
from .turns import in_turns

Rewrite = Callable[[tirx.Stmt], tirx.Stmt]


def run(function: tirx.PrimFunc, *passes: tvm.transform.Pass) -> tirx.PrimFunc:
    return tvm.transform.Sequential(list(passes))(tvm.IRModule({"main": function}))["main"]


def flatten(function: tirx.PrimFunc, *rewrites: Rewrite, dynamic_tiles: bool = False) -> tirx.PrimFunc:
    """The part of TVM's pipeline that both targets share. Its packed calling convention is left out: callers
    have checked their arguments, and a library that takes plain pointers needs nothing of TVM to run.

    The `rewrites` see plain loops, and buffers that still have their axes. If `dynamic_tiles`, the tiles are
    sized by `tiles.sized`, not by TVM.
    """
    passes = s_tir.transform
    function = run(
        function,
        passes.CanonicalizeLoop(),
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.LiftThreadBinding(),
        *([] if dynamic_tiles else [passes.CompactBufferAllocation()]),
        passes.UnifyThreadBinding(),
        passes.LowerOpaqueBlock(),
    )
    function = in_place(function)
    if dynamic_tiles:
        function = function.with_body(tiles.sized(function.body))
    for rewrite in (in_turns, scatter, bounded, skip_missing_terms, cascade, *rewrites):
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
