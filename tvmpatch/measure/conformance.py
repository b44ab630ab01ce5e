"""The stored results of the upstream functions, and checking the public functions against them."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..api.function import FUNCTIONS
from ..backends import Backend
from ..core.op import Op
from ..core.plan import Spec, plan
from ..frontends.libraries import Array
from ..workloads import arguments
from . import data

Step = Callable[..., Sequence[Array]]


class Case(NamedTuple):
    """One call, with the result that its upstream function gave."""

    name: str
    planner: str
    options: dict[str, Any]
    inputs: list[np.ndarray]  # With gradients, the result's gradient comes last.
    expected: list[np.ndarray]  # This is the result, and perhaps each input's gradient.

    @property
    def has_gradients(self) -> bool:
        return len(self.expected) > 1

    @property
    def ops(self) -> list[Op]:
        """The operators that the case runs."""
        specs = {name: Spec(x.shape, x.dtype.name) for name, x in zip(arguments.arrays_of(self.planner), self.inputs)}
        op = plan(self.planner, specs, self.options).op
        return [op, *(each.op for each in op.gradients.values() if self.has_gradients)]

    def step(self, *tensors: Array) -> Sequence[Array]:
        """Run the case as a training program would."""
        import torch

        if not self.has_gradients:
            return [FUNCTIONS[self.planner](*tensors, **self.options)]
        leaves = [x.detach().requires_grad_() for x in tensors[:-1]]
        result = FUNCTIONS[self.planner](*leaves, **self.options)
        return [result.detach(), *torch.autograd.grad(result, leaves, tensors[-1])]


def read(folder: Path) -> Iterator[Case]:
    """The stored cases that are one kernel each."""
    files = sorted(folder.glob("*.npz"))
    if not files:
        raise ValueError(f"{folder} holds no conformance files")
    for file in files:
        with np.load(file) as stored:
            for case in json.loads(str(stored["cases"])):
                if "real_sizes" not in case["kwargs"]:
                    names = [*case["inputs"], *(["dy"] if case["grads"] else [])], [case["outputs"][0], *case["grads"]]
                    inputs, expected = ([stored[f"{case['id']}.{name}"] for name in each] for each in names)
                    planner = arguments.planner_of(file.stem)
                    options = {key: value for key, value in case["kwargs"].items() if key != "out_stride"}
                    yield Case(f"{file.stem}_{case['id']}", planner, options, inputs, expected)


def failures(cases: Sequence[Case], backend: Backend) -> Iterator[str]:
    """Name the cases that give wrong results. Where there are streams, every tenth also runs in two harder ways."""
    for i, case in enumerate(cases):
        ways: dict[str, Callable[[], Sequence[Array]]] = {"": functools.partial(_forwards, case)}
        if data.has_torch():
            tensors = [data.to_tensor(x, backend) for x in case.inputs]
            ways[""] = functools.partial(case.step, *tensors)
            if backend.has_streams and i % 10 == 0:
                ways[" on a side stream"] = functools.partial(_on_a_side_stream, case.step, tensors)
                ways[" in a graph"] = functools.partial(_in_a_graph, case.step, tensors)
        for name, way in ways.items():
            if not all(map(data.agrees, way(), case.expected)):
                yield case.name + name


def _forwards(case: Case) -> Sequence[Array]:
    return [FUNCTIONS[case.planner](*case.inputs[: len(case.inputs) - case.has_gradients], **case.options)]


def _on_a_side_stream(step: Step, tensors: Sequence[Array]) -> Sequence[Array]:
    """The inputs arrive late, so a kernel on another stream would read zeros."""
    import torch

    from ..frontends.torch import private

    late = list(map(torch.zeros_like, tensors))
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        private.keep_stream_busy(10**7)
        results = step(*map(torch.Tensor.copy_, late, tensors))
    stream.synchronize()
    return results


def _in_a_graph(step: Step, tensors: Sequence[Array]) -> Sequence[Array]:
    """It is captured on zeros, so only its replay can give the results."""
    import torch

    static = list(map(torch.zeros_like, tensors))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(*static)
    for each, x in zip(static, tensors):
        each.copy_(x)
    graph.replay()
    return [each.clone() for each in results]
