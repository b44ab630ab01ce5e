"""`@public`, which makes a function of arrays out of a planner, a function of shapes."""

import functools
from collections.abc import Callable
from typing import Any

from ..core.plan import PLANNERS, Plan, Planner, Spec, WorkloadForm
from ..frontends import calls, warm
from ..frontends.libraries import Array
from .parameters import Parameters

FUNCTIONS: dict[str, Callable[..., Array]] = {}
PARAMETERS: dict[str, Parameters] = {}


def public(
    *arrays: str,
    tables: tuple[str, ...] = (),
    positions: tuple[str, ...] = (),
    label: str | None = None,
    form: WorkloadForm | None = None,
    listed: bool = True,
) -> Callable[[Callable[..., Plan]], Callable[..., Array]]:
    """`arrays` names the arguments that are arrays, and `Planner` explains the others.

    The function also takes `out=`. Several results come as a tuple.
    """

    def decorate(planner: Callable[..., Plan]) -> Callable[..., Array]:
        name = planner.__name__
        PLANNERS[name] = Planner(planner, label or name, tables, form or WorkloadForm(), listed, positions)
        PARAMETERS[name] = Parameters(planner, arrays, tables)
        FUNCTIONS[name] = _function(name, PARAMETERS[name])
        _dress_as(planner, FUNCTIONS[name], PARAMETERS[name])
        return FUNCTIONS[name]

    return decorate


def _function(name: str, parameters: Parameters) -> Callable[..., Array]:
    """The function that users call. A warm call finds its launcher by a key, and skips everything else."""
    count = len(parameters.arrays)
    has_tables = bool(parameters.tables)
    name_with_out = f"{name} with out"

    def function(*args: Any, out: Array | None = None, **kwargs: Any) -> Array:
        if has_tables or len(args) < count:
            arrays, rest = parameters.split(args, kwargs)
        else:
            arrays, rest = args[:count], (args[count:], kwargs)
        key = None
        if arrays and out is None:
            key = calls.warm_key(name, arrays, rest)
        elif arrays:
            key = calls.warm_key(name_with_out, (*arrays, out), rest)
        launcher = None if key is None else warm.launchers.get(key)
        if launcher:
            return launcher(*arrays) if out is None else launcher(*arrays, out)

        node = calls.fx_node(function, args, kwargs if out is None else {**kwargs, "out": out})
        if node is not None:
            return node
        given, options = parameters.sort(args, kwargs)
        # A table that came as a list is among the given arrays, but a launcher would not be handed it.
        return calls.call(name, given, options, out, key if len(given) == len(arrays) else None)

    return function


def _dress_as(planner: Callable[..., Plan], function: Any, parameters: Parameters) -> None:
    """Give the function the planner's name and docstring, and its own signature."""
    functools.update_wrapper(function, planner, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    function.__signature__ = parameters.signature
    del function.__wrapped__
    # torch.compile keeps its graphs by code object, and allows few for each.
    function.__code__ = function.__code__.replace(co_name=planner.__name__)


class AdjointOf(WorkloadForm):
    """The input is the `forward` function's result, and the argument `size` comes from the image's shape."""

    def __init__(self, forward: str, size: str) -> None:
        self.forward = forward
        self.implied = (size,)

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        forward: Any = PLANNERS[self.forward].function(image, **{k: v for k, v in options.items() if k != "reduce"})
        size = image.shape if self.implied[0].endswith("shape") else tuple(forward.op.along("x").values())
        return {names[0]: image._replace(shape=forward.shape)}, options | {self.implied[0]: size}
