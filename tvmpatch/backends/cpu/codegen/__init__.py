"""Machine code for a CPU, through LLVM."""

from pathlib import Path

import tvm
from tvm import tirx

from tvmpatch.core.op import Op
from tvmpatch.core.targets import Target
from tvmpatch.lowering.entry import Signature
from tvmpatch.lowering.flatten import flatten, run
from tvmpatch.lowering.nests import find_loop, sequence
from tvmpatch.lowering.retrying import retry
from tvmpatch.schedules.cpu import SCHEDULES
from tvmpatch.schedules.primitives import DynamicTiles, Rolls

from ...base import Scheduled
from .overshoot import skip_overshoot
from .powers import with_series
from .rolling import in_runs, wrap_rows
from .simd import streaming, vectorize
from .skewing import skew
from .targets import target_from
from .tasks import as_one, portioned
from .transposing import transpose

__all__ = ["SCHEDULES", "emit", "listing", "target_from"]

SMALL = 400 * 1024  # For a call that moves fewer bytes, waking other threads costs more than it saves.

ENTRY = """#include "support.h"
HIDDEN {body};
EXPORTED {entry} {{
  tvmpatch_threads = {effort} < {small} ? 1 : (int)context;
  return {symbol}_body({arguments}) ? tvmpatch_fail(NO_MEMORY, "no memory for a thread's tile") : OK;
}}
"""


def emit(kernel: Op, target: Target, scheduled: Scheduled, stem: Path) -> list[Path]:
    """Write an object file, and the C source of its entry point, which is named like `stem`."""
    symbol = stem.name
    signature = Signature.of(kernel)
    generate(scheduled(), target, f"{symbol}_body").write_to_file(f"{stem}_body.o")
    source = ENTRY.format(
        body=signature.declare(f"{symbol}_body"),
        entry=signature.entry(symbol),
        effort=signature.op.effort,
        small=SMALL,
        symbol=symbol,
        arguments=signature.arguments,
    )
    stem.with_suffix(".c").write_text(source)
    return [Path(f"{stem}_body.o"), stem.with_suffix(".c")]


def listing(kernel: Op, target: Target, scheduled: Scheduled) -> str:
    return generate(scheduled(), target, "kernel").inspect_source("asm")


def generate(function: tirx.PrimFunc, target: Target, symbol: str) -> tvm.runtime.Module:
    """An LLVM module with `int symbol(pointers..., dynamic sizes...)`, which assumes no alignment beyond an
    element's."""
    llvm = tvm.target.Target(target.tvm)
    dynamic_tiles = find_loop(function.body, DynamicTiles) is not None
    rewrites = retry, with_series, skip_overshoot, wrap_rows, skew, transpose
    function = flatten(function, *rewrites, dynamic_tiles=dynamic_tiles)
    nodes = (each for node in function.body.seq for each in portioned(node, function.params))
    body = sequence(*(streaming.decided(_tasks(node)) for node in nodes))
    body = vectorize(body, target, function.params)
    for key, value in (("device_id", 0), ("device_type", 1)):  # These say where scratch memory comes from.
        body = tirx.AttrStmt("default", key, value, body)
    body = tirx.stmt_seq(body, tirx.Return(tirx.const(0, "int32")))
    attributes = {"global_symbol": symbol, "target": llvm, "tirx.noalias": True}
    function = tirx.PrimFunc(function.params, body, tvm.ir.PrimType("int32")).with_attrs(attributes)
    passes = tirx.transform
    function = run(function, passes.ConvertSSA(), passes.LowerTVMBuiltin(), passes.LowerIntrin())
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule({symbol: function}), llvm)


def _tasks(node: tirx.Stmt) -> tirx.Stmt:
    """A nest of parallel loops as one."""
    if not isinstance(node, tirx.For) or node.kind != tirx.ForKind.PARALLEL:
        return node
    return as_one(node) if find_loop(node, Rolls) is None else in_runs(node)
