"""The three steps that every call takes, whichever library its arrays belong to."""

import abc
from collections.abc import Sequence
from typing import Any

from ..core.plan import PLANNERS, Plan, Planner, explaining, remembered_plan
from .libraries import Array, dtype_name

Arrays = dict[str, Array]  # A call's array arguments go by their names.


class Frontend(abc.ABC):
    """One array library's way through a call."""

    def call(self, name: str, given: Arrays, options: dict[str, Any], out: Any) -> Any:
        """Run the public function of that name. Its arguments that are no arrays are the `options`."""
        planner = PLANNERS[name]
        with explaining(planner.label):
            arrays = self.arguments(planner, given)
            plan = self.plan(name, arrays, options)
            return self.execute(plan, arrays, out)

    @abc.abstractmethod
    def arguments(self, planner: Planner, given: Arrays) -> Arrays:
        """Check the arguments, and give them as this library's own arrays."""

    def plan(self, name: str, arrays: Arrays, options: dict[str, Any]) -> Plan:
        """Have the function's planner choose an operator for these shapes and types."""
        specs = {key: (tuple(x.shape), self.dtype(x)) for key, x in arrays.items()}
        return remembered_plan(name, specs, options)

    @abc.abstractmethod
    def execute(self, plan: Plan, arrays: Arrays, out: Any) -> Any:
        """Run the plan's operator, and give what the function returns."""

    def dtype(self, x: Array) -> str:
        return dtype_name(x)


def outs(out: Any, count: int) -> Sequence[Array]:
    """`out` as an array for each of so many results."""
    if count == 1:
        return [out]
    if not (isinstance(out, tuple | list) and len(out) == count):
        raise TypeError(f"out must be a tuple of {count} arrays")
    return out


def returned(results: Sequence[Array], out: Any = None) -> Any:
    """A function returns its `out`, its one result, or a tuple of several."""
    if out is not None:
        return out
    return results[0] if len(results) == 1 else tuple(results)
