"""The operators, each defined once as `te.compute` stages. Nothing here knows a target."""

from collections.abc import Callable

from tvm import te, tirx

from ..core.workload import Workload
from .aggregate import aggregate
from .blend import blend
from .combine import combine
from .cost_volume import cost_volume
from .extract import extract
from .stages import Array

DEFINITIONS: dict[str, Callable[..., list[Array]]] = {
    "extract": extract,
    "combine": combine,
    "cost_volume": cost_volume,
    "aggregate": aggregate,
    "blend": blend,
}


def define(workload: Workload) -> tirx.PrimFunc:
    """The unscheduled kernel. Its parameters are the inputs, the result, then the workload's scalars."""
    symbolic = workload.with_dims(
        te.var(f"size{i}", "int64") if dim is None else dim for i, dim in enumerate(workload.dims)
    )
    constants = [te.var(f"constant{i}", "uint64") for i in range(len(workload.constants))]
    arrays = DEFINITIONS[workload.op](symbolic, *constants)
    parameters = [*(array.tensor for array in arrays), *symbolic.free_sizes(workload), *constants]
    return te.create_prim_func(parameters, "int64")
