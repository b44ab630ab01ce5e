"""A kernel is lowered up to three times, and each call takes the first variant that suits its arrays.

- `small` has smaller tiles, for a call that would leave multiprocessors idle.
- `fast` has 32-bit indices, and vectors where the schedule asks for them. So has `small`.
- `general` has neither, and serves huge arrays and views at any address.
"""

import functools
import math
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.core.op import Op
from tvmpatch.core.targets import Target
from tvmpatch.lowering.flatten import Rewrite, flatten, run
from tvmpatch.lowering.nests import find_loop, found_in, sequence
from tvmpatch.lowering.tiles import retyped
from tvmpatch.schedules.cuda.hardware import MULTIPROCESSORS, most_shared_bytes
from tvmpatch.schedules.primitives import OwnBarriers

from ...base import Scheduled
from . import lanes, lean, warps, wide
from .banks import lay_out
from .constants import exactly
from .flight import without_branches
from .grid import Launch, into_passes, on_grid
from .spill import pooled, spilled

NARROW = 2**30  # Indices below this fit 32 bits, with room for a tile to overshoot.


class Variant(NamedTuple):
    launches: list[Launch]
    scratch: list[Any]  # These buffers lie between the launches.
    narrow: bool = False  # If so, it needs indices below `NARROW`.
    aligned: bool = False  # If so, it needs arrays at multiples of 16 bytes.
    spare: Any = None  # It is only for calls where this is positive.


def variants(kernel: Op, target: Target, scheduled: Scheduled) -> list[Variant]:
    """A kernel's variants, in the order in which a call tries them."""
    function = scheduled()
    flat = _flat(function)
    general = _lowered(f"{kernel.name}_general", flat, target, False)
    smallest = kernel.with_dims(1 if dim is None else dim for dim in kernel.dims)
    if smallest.reach is None or largest_index(smallest) >= NARROW:
        return [general]
    has_index_tiles = bool(_index_tiles(kernel, flat.body))
    if has_index_tiles:
        flat = _flat(function, functools.partial(_with_narrow_tiles, kernel))
    fast = _lowered(f"{kernel.name}_fast", flat, target, True)
    if general.scratch or has_index_tiles:
        return [fast, general]
    smaller = scheduled(least_tasks=MULTIPROCESSORS)
    if tvm_ffi.structural_equal(smaller, function):
        return [fast, general]
    small = _lowered(f"{kernel.name}_small", _flat(smaller), target, True)
    return [small._replace(spare=MULTIPROCESSORS - fast.launches[0].blocks), fast, general]


def _flat(function: tirx.PrimFunc, *first: Rewrite) -> tirx.PrimFunc:
    return flatten(function, *first, lanes.shuffled, lay_out, warps.lowered, dynamic_tiles=True)


def _index_tiles(kernel: Op, body: tirx.Stmt) -> list[Any]:
    """Where the data are floats, a tile of integers holds indices."""
    tiles = [each.buffer for each in found_in(body, tirx.AllocBuffer) if each.buffer.scope() != "global"]
    return [] if DTYPES[kernel.dtype].integral else [tile for tile in tiles if str(tile.dtype) == "int64"]


def _with_narrow_tiles(kernel: Op, body: tirx.Stmt) -> tirx.Stmt:
    return retyped(body, _index_tiles(kernel, body), "int32")


def largest_index(op: Any) -> Any:
    """A bound on the indices that are used: of the arrays' elements, and of positions in the padding."""
    return sum(math.prod(each.shape) * DTYPES[each.dtype].parts for each in (*op.inputs, *op.results)) + op.reach


def _lowered(name: str, flat: tirx.PrimFunc, target: Target, fast: bool) -> Variant:
    """Run the last passes, which differ between the `fast` variants and the general one."""
    functions, scratch = into_passes(flat)
    passes, launches = tirx.transform, []
    attributes = {"target": tvm.target.Target(target.tvm), "calling_conv": 2, "tirx.is_global_func": True}
    narrowing = [passes.ForceNarrowIndexToInt32()] if fast and not _holds_int64(flat) else []
    for i, function in enumerate(functions):
        has_own_barriers = find_loop(function.body, OwnBarriers) is not None
        body = lean.with_fewer_tests(function.body)
        function = function.with_body(
            wide.stores(lanes.widened(warps.asynchronous(body)) if fast else body, anywhere=fast)
        )
        function = run(function, passes.ConvertSSA(), passes.UnrollLoop(), passes.StmtSimplify())
        launch = on_grid(run(function.with_body(wide.reads(function.body)), passes.VectorizeLoop()))
        function = run(
            launch.function.with_attrs(attributes | {"tirx.noalias": True, "global_symbol": f"{name}{i or ''}"}),
            passes.ConvertSSA(),
        )
        if not has_own_barriers:
            function = run(function.with_body(_with_named_tests(function.body)), s_tir.transform.ThreadSync("shared"))
        launch = launch if fast else launch._replace(resident=1)  # 64-bit indices would spill.
        launch, more_scratch = spilled(launch._replace(function=function), most_shared_bytes(target))
        launch = pooled(launch)
        scratch += more_scratch  # Only one pass has tiles.
        function = run(launch.function, *narrowing, passes.LowerIntrin())
        launches.append(launch._replace(function=function.with_body(exactly(without_branches(function.body)))))
    needs_alignment = fast and (wide.needs_alignment(flat.body) or lanes.has_wide_accesses(flat.body))
    return Variant(launches, scratch, fast, needs_alignment)


def _with_named_tests(body: tirx.Stmt) -> tirx.Stmt:
    """TVM's barriers cannot take a load from shared memory in a test."""

    def named(branch: tirx.IfThenElse) -> tirx.Stmt:
        if not any(wide.is_shared(load.source) for load in found_in(branch.condition, tvm.ir.TensorLoad)):
            return branch
        holds = tirx.Var("holds", "bool")
        return sequence(tirx.Bind(holds, branch.condition), tirx.IfThenElse(holds, branch.then_case, branch.else_case))

    return tvm_ffi.structural_map(body, (tirx.IfThenElse, named))


def _holds_int64(function: tirx.PrimFunc) -> bool:
    """TVM cannot tell such data from indices."""
    return any(str(load.source.dtype) == "int64" for load in found_in(function.body, tvm.ir.TensorLoad))
