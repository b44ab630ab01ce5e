"""Making a planner a function of arrays."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.plan import PLANNERS, Form, Plan, Planner, Spec
from ..frontends import calls, warm
from ..frontends.arrays import NUMPY, TORCH
from ..frontends.base import Array
from . import keywords

FUNCTIONS: dict[str, Callable[..., Array]] = {}
SORTERS: dict[str, Callable[..., Any]] = {}  # from a call's arguments to its arrays and its other arguments


def public(
    *names: str,
    tables: tuple[str, ...] = (),
    positions: tuple[str, ...] = (),
    label: str | None = None,
    form: Form | None = None,
    listed: bool = True,
) -> Callable[[Callable[..., Plan]], Callable[..., Array]]:
    """`names` are the arguments that are arrays. The function also takes `out=`. Several results come as a tuple.
    Workload files name it if it is `listed`."""

    def decorate(planner: Callable[..., Plan]) -> Callable[..., Array]:
        name, signature, count = planner.__name__, inspect.signature(planner), len(names)
        positional = tuple(p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD)
        PLANNERS[name] = Planner(planner, label or name, tables, form or Form(), listed, positions)

        def checked(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Array], dict[str, Any]]:
            """The arrays, and the other arguments."""
            kwargs = keywords.translated(name, kwargs) if kwargs else kwargs
            options = {**dict(zip(positional, args)), **kwargs}
            if len(options) != len(args) + len(kwargs) or names[0] not in options:
                raise TypeError(f"{name}: the arguments do not match {name}{parameters}")
            given = {key: options.pop(key) for key in names if key in options}
            for key in tables:
                if options.get(key) is not None and not isinstance(options[key], str):
                    given[key] = options.pop(key)
            return given, options

        def function(*args: Any, out: Array | None = None, **kwargs: Any) -> Array:
            while len(args) < count and names[len(args)] in kwargs:
                args += (kwargs.pop(names[len(args)]),)
            if tables and len(args) == len(positional) and positional[-1] in tables and positional[-1] not in kwargs:
                args, kwargs = args[:-1], {**kwargs, positional[-1]: args[-1]}
            key, arrays, rest = None, args[:count], kwargs
            for table in tables:
                if hasattr(kwargs.get(table), "shape"):
                    arrays, rest = (*arrays, kwargs[table]), {**rest, table: "array"}
            if out is None and len(args) >= count:
                library = NUMPY if type(args[0]) is np.ndarray else TORCH
                if known := library.signature(arrays):
                    key = name, warm.spelling((args[count:], rest)), known
                    if repeat := warm.repeats.get(key):
                        return repeat(*arrays)
            if (node := calls.fx_node(function, args, kwargs if out is None else {**kwargs, "out": out})) is not None:
                return node
            given, options = checked(args, kwargs)
            result = calls.caller(*given.values())(name, given, options, out)
            if key and len(given) == len(arrays) and key not in warm.repeats:
                warm.remember(key, calls.repeat(library, name, given, options, result))
            return result

        shown = [p.replace(annotation=Array) if p.name in names else p for p in signature.parameters.values()]
        shown.append(inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Array))
        parameters = str(inspect.Signature([p.replace(annotation=p.empty) for p in shown]))
        functools.update_wrapper(function, planner, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        vars(function).update(__signature__=inspect.Signature(shown, return_annotation=Array))
        del vars(function)["__wrapped__"]
        # torch.compile keeps its graphs by code object, and allows few for each.
        function.__code__ = function.__code__.replace(co_name=name)
        FUNCTIONS[name], SORTERS[name] = function, checked
        return function

    return decorate


class AdjointOf(Form):
    """The input is the `forward` function's result, and the argument `size` comes from the image's shape."""

    def __init__(self, forward: str, size: str) -> None:
        self.forward, self.implied = forward, (size,)

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        forward: Any = PLANNERS[self.forward].function(image, **{k: v for k, v in options.items() if k != "reduce"})
        size = image.shape if self.implied[0].endswith("shape") else tuple(forward.op.along("x").values())
        return {names[0]: image._replace(shape=forward.shape)}, options | {self.implied[0]: size}
