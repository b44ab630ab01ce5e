"""Letting kernels show that they are right before they are timed, on this machine or on another."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..core import targets
from ..core.op import Op
from ..frontends import arrays
from ..frontends.base import Array
from ..runtime import jit
from ..runtime.library import scratch_bytes
from . import data, timing
from .timing import Call

REPORT_FORMAT = 1  # of a kit's report

Key = TypeVar("Key")
# Makes a call that fills the results from the inputs.
Entrant = Callable[[Sequence[Array], Sequence[Array]], Call]


class Machine:
    """This one: its CPU, or through PyTorch its GPU."""

    def __init__(self, on_gpu: bool = False) -> None:
        self.on_gpu, self.clock = on_gpu, timing.gpu_turn if on_gpu else timing.cpu_turn

    def put(self, array: np.ndarray) -> Array:
        return data.to_tensor(array, True) if self.on_gpu else array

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
    plain([*map(machine.put, inputs)], results)()
    return Problem(inputs, [*map(machine.get, results)], op.in_place)


@functools.lru_cache(1)
def problem(op: Op) -> Problem:
    plain = entrant(jit.load(op.exact, targets.host(), plain=True), op, op.exact)
    return solved(data.inputs_of(op), op, [each.shape for each in op.results], plain, Machine())


def entrant(function: jit.Kernel, op: Op, kernel: Op) -> Entrant:
    """A compiled kernel, called as a program would call it."""

    def bound(inputs: Sequence[Array], results: Sequence[Array]) -> Call:
        library, held = arrays.adopt("out", results[0])[0], (*inputs, *results)
        device, scalars = library.gpu(results[0]), op.scalars(kernel)
        words = *map(library.address, held), *scalars, library.context(results[0])
        nbytes = scratch_bytes(function, scalars)
        if nbytes:
            scratch = library.scratch(nbytes, results[0])
            held += (scratch,)
            words += device, library.address(scratch)
        elif device is not None:
            words += device, 0
        return lambda held=held: function(*words)  # type: ignore[misc]  # holding the arrays keeps them alive

    return bound


def qualify(entrants: Mapping[Key, Entrant], posed: Problem, machine: Machine) -> tuple[dict[Key, Call], list[Key]]:
    """The calls that fill poisoned results rightly, all on the same arrays; and the entrants that do not."""
    inputs, results = [*map(machine.put, posed.inputs)], [*map(machine.put, posed.blanks())]
    calls, blanks = {}, posed.blanks()
    for key, each in entrants.items():
        for result, blank in zip(results, blanks):
            machine.fill(result, blank)
        (call := each(inputs, results))()
        if all(data.agrees(machine.get(result), expected) for result, expected in zip(results, posed.expected)):
            calls[key] = call
    return calls, [key for key in entrants if key not in calls]
