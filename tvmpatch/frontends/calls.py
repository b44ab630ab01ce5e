"""Where a public function hands a call to its front end, and caches a launcher for the next call like it."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..core.plan import PLANNERS
from . import arrays, warm
from .base import Arrays
from .libraries import Array, is_tensor
from .numpy import NUMPY


def warm_key(name: str, given: Sequence[Array], options: Any) -> Hashable | None:
    """The key of a call's launcher in `warm.launchers`, or None if it can have none."""
    first = given[0]
    if type(first) is np.ndarray:
        signature = NUMPY.signature(given)
    elif is_tensor(first):
        signature = arrays.torch_frontend().signature(given)
    else:
        return None
    return signature and (name, warm.spelling(options), signature)


def call(name: str, given: Arrays, options: dict[str, Any], out: Any, key: Hashable | None) -> Any:
    """Check, plan and run a call. With a `key`, later calls can skip the first two."""
    frontend: Any = arrays.frontend_of_call(list(given.values()))
    result = frontend.call(name, given, options, out)
    if key is not None and key not in warm.launchers:
        warm.remember(key, _launcher(frontend, name, given, options, result, into_out=out is not None))
    return result


def _launcher(
    frontend: warm.CachingFrontend, name: str, given: Arrays, options: dict[str, Any], result: Any, into_out: bool
) -> warm.Launcher | None:
    """The launcher takes the arrays in the function's order, which may not be the kernel's."""
    if not warm.is_plain(list(options.values())):
        return None
    try:
        op, operands, _ = frontend.plan(name, given, options)
    except TypeError:  # Their types only agreed after autocast.
        return None
    inputs = [given[operand] for operand in operands]
    order = [list(given).index(operand) for operand in operands]
    if into_out:
        launcher = frontend.launcher_into(PLANNERS[name].label, op, inputs, result)
        order.append(len(given))
    else:
        launcher = frontend.launcher(op, inputs, result)
    if launcher is None or operands == tuple(given):
        return launcher
    return lambda *arrays: launcher(*[arrays[i] for i in order])


def fx_node(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Under `torch.fx.symbolic_trace`, the whole call as one node. Otherwise None."""
    proxy = getattr(sys.modules.get("torch.fx"), "Proxy", ())
    for each in (*args, *kwargs.values()):
        if isinstance(each, proxy):
            return each.tracer.create_proxy("call_function", function, args, kwargs)
    return None
