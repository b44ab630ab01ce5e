"""A kernel is lowered up to three times, and each call takes the first variant that suits its arrays.

- `small` has smaller tiles, for a call that would leave multiprocessors idle.
- `fast` has 32-bit indices, and vectors where the schedule asks for them. So has `small`.
- `general` has neither, and serves huge arrays and views at any address.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tvmpatch.schedules.cuda.common import MULTIPROCESSORS

from ...core.dtypes import DTYPES
from ...core.op import Op
from ...core.targets import Target
from ..defining import schedule
from ..lower import flatten, run
from ..nests import found_in
from . import wide
from .banks import lay_out
from .constants import exactly
from .flight import without_branches
from .grid import Launch, into_passes, on_grid
from .spill import spilled

NARROW = 2**30  # indices below this fit 32 bits, with room for a tile to overshoot


class Variant(NamedTuple):
    launches: list[Launch]
    scratch: list[Any]  # the buffers between them
    narrow: bool = False  # whether it needs indices below `NARROW`
    aligned: bool = False  # whether it needs arrays at multiples of 16 bytes
    spare: Any = None  # it is only for calls where this is positive


def variants(kernel: Op, target: Target, decisions: Mapping[str, Any] | None) -> list[Variant]:
    scheduled = schedule(kernel, target, decisions).sch.mod["main"]
    flat = flatten(scheduled, lay_out, boxed=True)
    general = _lowered(f"{kernel.name}_general", flat, target, False)
    smallest = kernel.with_dims(1 if dim is None else dim for dim in kernel.dims)
    if smallest.reach is None or general.scratch or largest_index(smallest) >= NARROW:
        return [general]
    fast = _lowered(f"{kernel.name}_fast", flat, target, True)
    smaller = schedule(kernel, target, decisions, least_tasks=MULTIPROCESSORS).sch.mod["main"]
    if tvm_ffi.structural_equal(smaller, scheduled):
        return [fast, general]
    small = _lowered(f"{kernel.name}_small", flatten(smaller, lay_out, boxed=True), target, True)
    return [small._replace(spare=MULTIPROCESSORS - fast.launches[0].blocks), fast, general]


def largest_index(op: Any) -> Any:
    """A bound on the indices that are used: of the arrays' elements, and of positions in the padding."""
    return sum(math.prod(each.shape) * DTYPES[each.dtype].parts for each in (*op.inputs, *op.results)) + op.reach


def _lowered(name: str, flat: tirx.PrimFunc, target: Target, fast: bool) -> Variant:
    functions, scratch = into_passes(flat)
    passes, launches = tirx.transform, []
    attributes = {"target": tvm.target.Target(target.tvm), "calling_conv": 2, "tirx.is_global_func": True}
    for i, function in enumerate(functions):
        function = function.with_body(wide.stores(function.body, anywhere=fast))
        function = run(function, passes.ConvertSSA(), passes.UnrollLoop(), passes.StmtSimplify())
        launch = on_grid(run(function.with_body(wide.reads(function.body)), passes.VectorizeLoop()))
        function = run(
            launch.function.with_attrs(attributes | {"tirx.noalias": True, "global_symbol": f"{name}{i or ''}"}),
            passes.ConvertSSA(),
            *([passes.ForceNarrowIndexToInt32()] if fast and not _holds_int64(flat) else []),
            s_tir.transform.ThreadSync("shared"),
        )
        launch, more_scratch = spilled(launch._replace(function=function))
        scratch += more_scratch  # only one pass has tiles
        function = run(launch.function, passes.LowerIntrin())
        launches.append(launch._replace(function=function.with_body(exactly(without_branches(function.body)))))
    return Variant(launches, scratch, fast, fast and wide.needs_alignment(flat.body))


def _holds_int64(function: tirx.PrimFunc) -> bool:
    """TVM cannot tell such data from indices."""
    return any(str(load.source.dtype) == "int64" for load in found_in(function.body, tvm.ir.TensorLoad))
