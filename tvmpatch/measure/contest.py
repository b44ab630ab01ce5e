"""Checking kernels before they are timed, on this machine or on another.

A `Problem` has inputs and the results that the plain schedule gives for them. Each kernel to compare is an entrant, and
qualifies by giving the same results.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .. import jit
from ..backends import CPU, Backend
from ..core.op import Op
from ..frontends import arrays
from ..frontends.libraries import Array
from ..jit.launch import bind
from ..runtime.clock import Call
from ..runtime.library import Function
from . import data

REPORT_FORMAT = 1  # This is the format of a kit's report.

Key = TypeVar("Key")
# Makes a call that fills the results from the inputs.
Entrant = Callable[[Sequence[Array], Sequence[Array]], Call]


class Machine:
    """Where kernels are checked and timed: this machine's first device of a backend."""

    def __init__(self, backend: Backend = CPU) -> None:
        self.backend = backend
        self.clock = next(iter(backend.clocks.values()))

    @property
    def needs_torch(self) -> bool:
        """Whether its arrays are tensors. NumPy cannot reach a device's own memory, or time it."""
        return self.backend is not CPU

    def put(self, array: np.ndarray) -> Array:
        return data.to_tensor(array, self.backend) if self.needs_torch else array

    def fill(self, placed: Array, array: np.ndarray) -> None:
        placed[...] = self.put(array)

    def get(self, placed: Array) -> np.ndarray:
        return arrays.as_numpy(placed)


class Problem(NamedTuple):
    inputs: Sequence[np.ndarray]
    expected: Sequence[np.ndarray]
    in_place: bool = False

    def blanks(self) -> list[np.ndarray]:
        return [_blank(each.shape, each.dtype.name, self.in_place) for each in self.expected]


def _blank(shape: Sequence[int], dtype: str, in_place: bool) -> np.ndarray:
    return np.zeros(shape, dtype) if in_place else data.poisoned(shape, dtype)


def solved(inputs: Sequence[np.ndarray], op: Op, shapes: Sequence[Any], plain: Entrant, machine: Machine) -> Problem:
    """The expected results, of these shapes, are those of the kernel with the plain schedule."""
    results = [machine.put(_blank(shape, each.dtype, op.in_place)) for shape, each in zip(shapes, op.results)]
    plain(list(map(machine.put, inputs)), results)()
    return Problem(inputs, list(map(machine.get, results)), op.in_place)


@functools.lru_cache(1)
def problem(op: Op) -> Problem:
    plain = entrant(jit.load(op.exact, CPU.target(), plain=True), op, op.exact)
    return solved(data.inputs_of(op), op, [each.shape for each in op.results], plain, Machine())


def entrant(function: Function, op: Op, kernel: Op) -> Entrant:
    """A compiled kernel, launched as a program would launch it."""

    def bound(inputs: Sequence[Array], results: Sequence[Array]) -> Call:
        like = results[0]
        frontend = arrays.frontend_of(like)
        run = frontend.runner(bind(function, kernel, op, frontend.device(like)), like)
        held = *inputs, *results
        words = frontend.context(like), *map(frontend.address, held)
        return lambda held=held: run(*words)  # type: ignore[misc]  # Holding the arrays keeps them alive.

    return bound


def qualify(entrants: Mapping[Key, Entrant], posed: Problem, machine: Machine) -> tuple[dict[Key, Call], list[Key]]:
    """The calls that fill poisoned results rightly, all on the same arrays; and the entrants that do not."""
    inputs = list(map(machine.put, posed.inputs))
    results = list(map(machine.put, posed.blanks()))
    calls = {}
    blanks = posed.blanks()
    for key, each in entrants.items():
        for result, blank in zip(results, blanks):
            machine.fill(result, blank)
        call = each(inputs, results)
        call()
        if all(data.agrees(machine.get(result), expected) for result, expected in zip(results, posed.expected)):
            calls[key] = call
    return calls, [key for key in entrants if key not in calls]
