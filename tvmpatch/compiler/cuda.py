"""CUDA source: the kernels from TVM, and the few lines that launch them."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..core.dtypes import DTYPES
from ..core.op import Op
from ..core.targets import Target
from .defining import schedule
from .entry import Signature
from .grid import Launch, gather_then_store, into_passes, on_grid
from .lower import flatten, run

NARROW = 2**30  # indices below this fit 32 bits, with room for a tile to overshoot

ENTRY = """
#include "cuda_launch.h"
extern "C" EXPORTED {entry} {{
{launches}
}}
"""


def emit(kernel: Op, target: Target, decisions: Mapping[str, Any] | None, stem: Path) -> list[Path]:
    """Write a source file whose entry point is named like `stem`."""
    stem.with_suffix(".cu").write_text(listing(kernel, target, decisions, stem.name))
    return [stem.with_suffix(".cu")]


def listing(kernel: Op, target: Target, decisions: Mapping[str, Any] | None, symbol: str = "kernel") -> str:
    """One schedule, lowered twice. The fast kernel has 32-bit indices and 16-byte accesses; the general one serves
    huge arrays and views at any address."""
    signature, cuda = Signature.of(kernel), tvm.target.Target(target.tvm)
    scheduled = flatten(schedule(kernel, target, decisions).sch.mod["main"])
    functions, scratch = into_passes(scheduled)
    variants = {"general": [_lower(function, cuda, vectors=False, narrow=False) for function in functions]}
    conditions, smallest = {"general": ""}, kernel.with_dims(1 if dim is None else dim for dim in kernel.dims)
    if smallest.reach is not None and not scratch and _largest_index(smallest) < NARROW:
        narrow = not _holds_int64(scheduled)  # TVM cannot tell such data from indices
        variants["fast"] = [_lower(gather_then_store(each), cuda, vectors=True, narrow=narrow) for each in functions]
        addresses = " | ".join(f"(uintptr_t){name}" for name in signature.pointers)
        conditions["fast"] = f"if (({addresses}) % 16 == 0 && {_largest_index(signature.op)} < {NARROW})\n    "
    lines = [
        f"  Scratch scratch{i}(times({_in_c(buffer.ty.shape[0])}, {buffer.dtype.bits // 8}), (void*)context);\n"
        f"  if (scratch{i}.status) return scratch{i}.status;"
        for i, buffer in enumerate(scratch)
    ]
    arguments = ", ".join([signature.arguments, *(f"scratch{i}.memory" for i in range(len(scratch)))])
    kernels = {}
    for variant, launches in reversed(variants.items()):
        calls = []
        for i, launch in enumerate(launches):
            name = f"{symbol}_{variant}{i or ''}"
            kernels[name] = launch.function.with_attr("global_symbol", name)
            shape = f"{_in_c(launch.blocks)}, dim3({', '.join(map(str, launch.threads))})"
            calls.append(f"launch({name}, {shape}, (void*)context, {len(signature.pointers)}, {arguments})")
        lines.append(f"  {conditions[variant]}return {' ?: '.join(calls)};")
    source = _source_only(tvm.IRModule(kernels), cuda)
    return source + ENTRY.format(entry=signature.entry(symbol), launches="\n".join(lines))


def _source_only(module: tvm.IRModule, cuda: tvm.target.Target) -> str:
    """Where there is a GPU, TVM would go on to compile the source itself, unless this variable is set."""
    variable = "TVM_COMPILE_FORCE_FALLBACK"
    before, os.environ[variable] = os.environ.get(variable), "1"
    try:
        return tvm.get_global_func("target.build.cuda")(module, cuda).inspect_source("cuda")
    finally:
        os.environ.pop(variable, None) if before is None else os.environ.update({variable: before})


def _largest_index(op: Any) -> Any:
    """A bound on the indices that are used: of the arrays' elements, and of positions in the padding."""
    return sum(math.prod(each.shape) * DTYPES[each.dtype].parts for each in (*op.inputs, *op.results)) + op.reach


def _holds_int64(function: tirx.PrimFunc) -> bool:
    types: set[str] = set()
    tvm_ffi.structural_walk(function.body, (tvm.ir.TensorLoad, lambda load: types.add(str(load.source.dtype))))
    return "int64" in types


def _lower(function: tirx.PrimFunc, cuda: tvm.target.Target, vectors: bool, narrow: bool) -> Launch:
    passes = tirx.transform
    loops = [passes.ConvertSSA(), passes.VectorizeLoop(vectors), passes.UnrollLoop(), passes.StmtSimplify()]
    launch = on_grid(run(function, *loops))
    attributes = {"target": cuda, "calling_conv": 2, "tirx.is_global_func": True, "tirx.noalias": True}
    function = run(
        launch.function.with_attrs(attributes),
        passes.ConvertSSA(),
        *([passes.ForceNarrowIndexToInt32()] if narrow else []),
        s_tir.transform.ThreadSync("shared"),
        passes.LowerIntrin(),
    )
    return launch._replace(function=function)


def _in_c(node: Any) -> str:
    if isinstance(node, tirx.IntImm | tirx.Var):
        return str(node.value) if isinstance(node, tirx.IntImm) else node.name
    form = {tirx.Add: "({} + {})", tirx.Sub: "({} - {})", tirx.Mul: "times({}, {})", tirx.FloorDiv: "floor_div({}, {})"}
    return form[type(node)].format(_in_c(node.a), _in_c(node.b))
