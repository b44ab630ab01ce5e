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

MOST_STEPS = 2**48  # elements or multiply-adds, which would take days
REMEMBERED = 4096  # the size of the tables that spare a call its planning

NEEDED = inspect.Parameter.empty

Shape = tuple[Dim, ...]


class Spec(NamedTuple):
    """What a planner sees of an array."""

    shape: Shape
    dtype: str


class Plan(NamedTuple):
    op: Op
    operands: tuple[str, ...]  # the arguments that the kernel reads, in its order; each is a reshape of its buffer
    results: tuple[Spec, ...]  # likewise

    @classmethod
    def of(cls, op: Op, operands: tuple[str, ...], *shapes: Shape) -> "Plan":
        """The results have their buffers' shapes, unless `shapes` gives others."""
        shapes = shapes or tuple(buffer.shape for buffer in op.results)
        return cls(op, operands, tuple(Spec(shape, buffer.dtype) for shape, buffer in zip(shapes, op.results)))

    @property
    def shape(self) -> Shape:
        """Of the first result."""
        return self.results[0].shape

    def gradient(self, index: int, shape: Shape) -> "Plan":
        """For the operand `index`, of that shape. Its arguments are this plan's, and the results and their gradients
        under the names of `Gradient.operands`."""
        if (name := self.op.inputs[index].name) not in (gradients := self.op.gradients):
            raise ValueError(self.op.why_no_gradient(name))
        op, operands, result = gradients[name]
        arguments = {buffer.name: operand for buffer, operand in zip(self.op.inputs, self.operands)}
        shapes = (shape if i == result else buffer.shape for i, buffer in enumerate(op.results))
        return Plan.of(op, tuple(arguments.get(each, each) for each in operands), *shapes)


class Form:
    """How a workload file gives a function's arguments. Unless this is overridden, each array is like the image."""

    implied: tuple[str, ...] = ()  # the arguments that the image's shape supplies
    extra: Mapping[str, Any] = {}  # keys that stand for what the arrays' shapes would tell, with defaults or NEEDED

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        """The arrays of those names, and the other arguments."""
        return dict.fromkeys(names, image), options

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        """The other way round: the keys for a call that was planned as `op`."""
        return {key: value for key, value in options.items() if key not in self.implied}


class Planner(NamedTuple):
    function: Callable[..., Plan]
    label: str  # the function's name in errors
    tables: tuple[str, ...]  # small arguments that may be a word, a list, or an array of any library and type
    form: Form
    listed: bool
    positions: tuple[str, ...]  # the arguments whose type is their own, whatever the others'


PLANNERS: dict[str, Planner] = {}
observers: list[Callable[[str, dict[str, Any], Op], None]] = []  # told of each planned call
_plans: dict[tuple[Any, ...], Plan] = {}


def plan(name: str, specs: dict[str, Spec], options: dict[str, Any]) -> Plan:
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
    for observer in observers:
        observer(name, options, planned.op)
    return planned


def remembered_plan(name: str, specs: dict[str, Any], options: dict[str, Any]) -> Plan:
    """`specs` are (shape, dtype) pairs, with no symbols."""
    key = name, repr(options), *specs.values()  # unlike equality, repr tells 2 from 2.0, and it takes lists
    if (planned := _plans.get(key)) is None:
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
