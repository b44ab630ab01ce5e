"""A public function is written as a planner: from its arrays' shapes and its other arguments to a `Plan`.

The same planners serve calls, PyTorch's tracing, workload files and export, so the shapes may be symbols.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import jit
from ..core.dtypes import known_type
from ..core.geometry import Dim
from ..core.workload import Workload
from ..runtime import arrays
from ..runtime.arrays import Array
from ..runtime.shelter import imported
from . import keywords

MOST_ELEMENTS = 2**48  # also of multiply-adds, which would take days
BRIEF = 2**32  # multiply-adds that take a second or two on any schedule


class Spec(NamedTuple):
    """What a planner sees of an array."""

    shape: tuple[Dim, ...]
    dtype: str


class Plan(NamedTuple):
    workload: Workload
    operands: tuple[str, ...]  # the arguments that the kernel reads, in its order; each is a reshape of its buffer
    shape: tuple[Dim, ...]  # of the result, a reshape of the kernel's


Planner = Callable[..., Plan]

PLANNERS: dict[str, Planner] = {}
FUNCTIONS: dict[str, Callable[..., Array]] = {}
observers: list[Callable[[str, dict[str, Any], Workload], None]] = []  # told of each planned call
_plans: dict[tuple[Any, ...], Plan] = {}


def plan(name: str, specs: dict[str, Spec], options: dict[str, Any]) -> Plan:
    for argument, spec in specs.items():
        known_type(argument, spec.dtype)
    planned = PLANNERS[name](**specs, **options)
    w = planned.workload
    work = w.products if w.op in ("cost_volume", "aggregate") else math.prod(w.output.shape)
    if type(work) is int and work > MOST_ELEMENTS:
        raise ValueError(f"a result of shape {planned.shape} takes {work:.1e} steps; the limit is {MOST_ELEMENTS:.1e}")
    if w.op == "cost_volume" and type(work) is int and work > BRIEF and _taps_for_each_pixel(w) > 64:
        window, size = (tuple(w.along(letter).values()) for letter in "kx")
        raise ValueError(
            f"windows of {window} taps dwarf the size {size}: nearly all of {work:.1e} steps would compare padding"
        )
    for observer in observers:
        observer(name, options, w)
    return planned


def _taps_for_each_pixel(w: Workload) -> float:
    """A window's taps, over the most that can fall in the image."""
    return math.prod(max(axis.kernel * axis.dilation / (axis.size + axis.dilation - 1), 1) for axis in w.axes)


def remembered_plan(name: str, specs: dict[str, Any], options: dict[str, Any]) -> Plan:
    """`specs` are (shape, dtype) pairs, with no symbols."""
    key = name, repr(options), *specs.values()  # unlike equality, repr tells 2 from 2.0, and it takes lists
    if (planned := _plans.get(key)) is None:
        if len(_plans) >= jit.REMEMBERED:
            _plans.clear()
        planned = _plans[key] = plan(name, {argument: Spec(*spec) for argument, spec in specs.items()}, options)
    return planned


class explaining(NamedTuple):
    """The one place that puts the function's name into the errors of its arguments."""

    name: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, TypeError | ValueError) and error.args:
            error.args = (f"{self.name}: {error.args[0]}", *error.args[1:])


def public(*names: str, label: str | None = None) -> Callable[[Planner], Callable[..., Array]]:
    """Turn a planner into a function of arrays that also takes `out=`. `names` are the arguments that may be arrays."""

    def decorate(planner: Planner) -> Callable[..., Array]:
        name, signature = planner.__name__, inspect.signature(planner)
        positional = tuple(p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD)
        PLANNERS[name], errors = planner, explaining(label or name)

        def function(*args: Any, out: Array | None = None, **kwargs: Any) -> Array:
            kwargs = keywords.translated(name, kwargs) if kwargs else kwargs
            options = {**dict(zip(positional, args)), **kwargs}
            if len(options) != len(args) + len(kwargs) or names[0] not in options:
                raise TypeError(f"{name}: the arguments do not match {name}{parameters}")
            given = {key: options.pop(key) for key in names if key == names[0] or _is_array(key, options)}
            if arrays.is_tensor(given[names[0]]):
                return _for_tensors().call_with_tensors(name, label or name, given, options, out)
            with errors:
                return _call(name, given, options, out)

        shown = [p.replace(annotation=Array) if p.name in names else p for p in signature.parameters.values()]
        shown.append(inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Array))
        parameters = str(inspect.Signature([p.replace(annotation=p.empty) for p in shown]))
        functools.update_wrapper(function, planner, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        vars(function).update(__signature__=inspect.Signature(shown, return_annotation=Array))
        del vars(function)["__wrapped__"]
        # torch.compile keeps its graphs by code object, and allows few for each.
        function.__code__ = function.__code__.replace(co_name=name)
        FUNCTIONS[name] = function
        return function

    return decorate


def _for_tensors() -> Any:
    if sys.modules["torch"].compiler.is_dynamo_compiling():
        from ..torch import traced

        return traced
    return imported("tvmpatch.torch.dispatch")


def _is_array(key: str, options: dict[str, Any]) -> bool:
    return key in options and not (key == "weights" and (options[key] is None or isinstance(options[key], str)))


def with_table(name: str, given: dict[str, Array]) -> dict[str, Array]:
    """`combine`'s weights are a small table, which may be a list or an array of another library."""
    if name == "combine" and "weights" in given:
        return given | {"weights": arrays.alike(given["weights"], given["patches"])}
    return given


def _call(name: str, given: dict[str, Array], options: dict[str, Any], out: Array | None) -> Array:
    library, inputs = arrays.adopt_all(with_table(name, given))
    by_name = dict(zip(given, inputs))
    w, operands, shape = remembered_plan(
        name, {key: (x.shape, library.dtype(x)) for key, x in by_name.items()}, options
    )
    result = arrays.result(library, shape, w.result_type, inputs, out)
    jit.run(w, library, [by_name[operand] for operand in operands], result)
    return result if out is None else out
