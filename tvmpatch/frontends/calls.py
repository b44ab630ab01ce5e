"""A public function's call."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.plan import PLANNERS, Spec, explaining, remembered_plan
from ..runtime.shelter import imported
from . import arrays, warm
from .base import Array


def is_jax(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("jax"), "Array", ()))


def fx_node(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Under `torch.fx.symbolic_trace`, the whole call as one node; else None."""
    kind = getattr(sys.modules.get("torch.fx"), "Proxy", ())
    for each in (*args, *kwargs.values()):
        if isinstance(each, kind):
            return each.tracer.create_proxy("call_function", function, args, kwargs)
    return None


def caller(first: Array, *others: Array) -> Callable[..., Any]:
    """`call`, or the version of the arguments' library."""
    if any(map(is_jax, (first, *others))):
        return imported("tvmpatch.frontends.jax.dispatch").call
    if type(first) is not np.ndarray:
        for library in arrays.FRONTENDS[:-1]:  # the last takes anything
            if library.adopt("", first) is not None:
                return library.caller() or call
    return call


def call(name: str, given: dict[str, Array], options: dict[str, Any], out: Any) -> Any:
    with explaining(PLANNERS[name].label):
        library, inputs = arrays.adopt_all(with_tables(name, given))
        by_name = dict(zip(given, inputs))
        specs = {key: (x.shape, library.dtype(x)) for key, x in by_name.items()}
        op, operands, wanted = remembered_plan(name, specs, options)
        results = arrays.results(library, wanted, inputs, out)
        library.run(op, [by_name[operand] for operand in operands], results)
    return arrays.returned(results, out)


def repeat(
    library: warm.Repeating, name: str, given: dict[str, Array], options: dict[str, Any], result: Any
) -> warm.Repeat | None:
    """For a call that has just given `result`, as a function of its arrays."""
    specs = {key: Spec(tuple(x.shape), library.dtype(x)) for key, x in given.items()}
    if not warm.is_plain([*options.values()]):
        return None
    try:
        op, operands, _ = remembered_plan(name, specs, options)
    except TypeError:  # autocast has brought their types together
        return None
    call = library.repeat_call(op, [given[operand] for operand in operands], result)
    if call is None or operands == tuple(given):
        return call
    read = [[*given].index(operand) for operand in operands]
    return lambda *arrays: call(*(arrays[i] for i in read))


def with_tables(name: str, given: dict[str, Array]) -> dict[str, Array]:
    for key in PLANNERS[name].tables:
        if key in given:
            library, first = arrays.adopt(*next(iter(given.items())))
            given = given | {key: library.table(given[key], first)}
    return given
