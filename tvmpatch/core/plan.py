"""A public function is written as a planner: from its arrays' shapes and its other arguments to a `Plan`.

The same planners serve calls, PyTorch's tracing, workload files and export, so the shapes may be symbols.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .dtypes import known_type
from .geometry import Dim
from .op import Op

MOST_STEPS = 2**48  # More elements or multiply-adds would take days.
REMEMBERED = 4096  # The tables that spare a call its planning hold so many entries.

NEEDED = inspect.Parameter.empty

Shape = tuple[Dim, ...]


class Spec(NamedTuple):
    """What a planner sees of an array."""

    shape: Shape
    dtype: str


class Plan(NamedTuple):
    """What one call does: its operator, and how the caller's arrays are that operator's buffers."""

    op: Op
    operands: tuple[str, ...]  # The kernel reads these arguments, in this order. Each is a reshape of its buffer.
    results: tuple[Spec, ...]  # Each of these is a reshape of its buffer too.

    @classmethod
    def of(cls, op: Op, operands: tuple[str, ...], *shapes: Shape) -> "Plan":
        """The results have their buffers' shapes, unless `shapes` gives others."""
        shapes = shapes or tuple(buffer.shape for buffer in op.results)
        return cls(op, operands, tuple(Spec(shape, buffer.dtype) for shape, buffer in zip(shapes, op.results)))

    @property
    def shape(self) -> Shape:
        """The shape of the first result."""
        return self.results[0].shape

    def gradient(self, index: int, shape: Shape) -> "Plan":
        """The plan of the gradient for the operand `index`, which has that shape. Its arguments are this plan's, and
        the results and their gradients under the names of `Gradient.operands`."""
        name = self.op.inputs[index].name
        gradients = self.op.gradients
        if name not in gradients:
            raise ValueError(self.op.why_no_gradient(name))
        op, operands, result = gradients[name]
        arguments = {buffer.name: operand for buffer, operand in zip(self.op.inputs, self.operands)}
        shapes = (shape if i == result else buffer.shape for i, buffer in enumerate(op.results))
        return Plan.of(op, tuple(arguments.get(each, each) for each in operands), *shapes)


class WorkloadForm:
    """How a workload file gives a function's arguments. Unless this is overridden, each array is like the image."""

    implied: tuple[str, ...] = ()  # The image's shape supplies these arguments.
    # These keys stand for what the arrays' shapes would tell. Each has a default, or is NEEDED.
    extra: Mapping[str, Any] = {}

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        """The arrays of those names, and the other arguments."""
        return dict.fromkeys(names, image), options

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        """The inverse of `arguments`: the keys of a workload for a call that was planned as `op`."""
        return {key: value for key, value in options.items() if key not in self.implied}

    def for_any_size(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A workload's keys, such that none but its shapes holds the image's size."""
        return fields


class Planner(NamedTuple):
    """A public function, as `api.function.public` registers it. Workload files can name it if it is `listed`."""

    function: Callable[..., Plan]
    label: str  # Errors call the function this.
    tables: tuple[str, ...]  # These small arguments may be a word, a list, or an array of any library and type.
    form: WorkloadForm
    listed: bool
    positions: tuple[str, ...]  # These arguments keep their own type, whatever the others have.


PLANNERS: dict[str, Planner] = {}
# Each is told of every planned call: its planner, its arrays, its other arguments and its plan.
observers: list[Callable[[str, dict[str, Spec], dict[str, Any], Plan], None]] = []
_plans: dict[tuple[Any, ...], Plan] = {}


def plan(name: str, specs: dict[str, Spec], options: dict[str, Any]) -> Plan:
    """Plan a call that the program makes."""
    planned = unobserved_plan(name, specs, options)
    for observer in observers:
        observer(name, specs, options, planned)
    return planned


def unobserved_plan(name: str, specs: dict[str, Spec], options: dict[str, Any]) -> Plan:
    for argument, spec in specs.items():
        known_type(argument, spec.dtype)
    planned = PLANNERS[name].function(**specs, **options)
    if all(type(dim) is int for dim in planned.op.dims):
        steps = planned.op.products or math.prod(planned.shape)
        if steps > MOST_STEPS:
            raise ValueError(
                f"a result of shape {planned.shape} takes {steps:.1e} steps; the limit is {MOST_STEPS:.1e}"
            )
        planned.op.check_effort()
    return planned


def remembered_plan(name: str, specs: dict[str, Any], options: dict[str, Any]) -> Plan:
    """`specs` are (shape, dtype) pairs, with no symbols."""
    key = name, repr(options), *specs.values()  # Unlike equality, repr tells 2 from 2.0, and it takes lists.
    planned = _plans.get(key)
    if planned is None:
        if len(_plans) >= REMEMBERED:
            _plans.clear()
        planned = _plans[key] = plan(name, {argument: Spec(*spec) for argument, spec in specs.items()}, options)
    return planned


class explaining:
    """The one place that puts the function's name into the errors of its arguments."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, (TypeError, ValueError)) and error.args:
            error.args = (f"{self.name}: {error.args[0]}", *error.args[1:])
