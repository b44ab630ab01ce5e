"""The stored results of the original frameworks, and checking the public functions against them."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..api.function import FUNCTIONS
from ..core.op import Op
from ..core.plan import Spec, plan
from ..frontends.base import Array
from ..measure import data
from ..workloads import arguments

Step = Callable[..., Sequence[Array]]


class Case(NamedTuple):
    name: str
    planner: str
    options: dict[str, Any]
    inputs: list[np.ndarray]  # with gradients, the result's comes last
    expected: list[np.ndarray]  # the result, and perhaps each input's gradient

    @property
    def has_gradients(self) -> bool:
        return len(self.expected) > 1

    @property
    def ops(self) -> list[Op]:
        """Those that it runs."""
        specs = {name: Spec(x.shape, x.dtype.name) for name, x in zip(arguments.arrays_of(self.planner), self.inputs)}
        op = plan(self.planner, specs, self.options).op
        return [op, *(each.op for each in op.gradients.values() if self.has_gradients)]

    def step(self, *tensors: Array) -> Sequence[Array]:
        """As a training program would."""
        import torch

        if not self.has_gradients:
            return [FUNCTIONS[self.planner](*tensors, **self.options)]
        leaves = [x.detach().requires_grad_() for x in tensors[:-1]]
        result = FUNCTIONS[self.planner](*leaves, **self.options)
        return [result.detach(), *torch.autograd.grad(result, leaves, tensors[-1])]


def read(folder: Path) -> Iterator[Case]:
    """Those that are one kernel."""
    if not (files := sorted(folder.glob("*.npz"))):
        raise ValueError(f"{folder} holds no conformance files")
    for file in files:
        with np.load(file) as stored:
            for case in json.loads(str(stored["cases"])):
                if "real_sizes" not in case["kwargs"]:
                    names = [*case["inputs"], *["dy"] * bool(case["grads"])], [case["outputs"][0], *case["grads"]]
                    inputs, expected = ([stored[f"{case['id']}.{name}"] for name in each] for each in names)
                    planner = arguments.planner_of(file.stem)
                    options = {key: value for key, value in case["kwargs"].items() if key != "out_stride"}
                    yield Case(f"{file.stem}_{case['id']}", planner, options, inputs, expected)


def failures(cases: Sequence[Case], on_gpu: bool) -> Iterator[str]:
    """With no PyTorch, the results on NumPy arrays. On a GPU, every tenth case also runs in the other ways."""
    for i, case in enumerate(cases):
        ways: dict[str, Callable[[], Sequence[Array]]] = {}
        if data.has_torch():
            tensors = [data.to_tensor(x, on_gpu) for x in case.inputs]
            others = (
                {" on a side stream": _on_a_side_stream, " in a graph": _in_a_graph} if on_gpu and i % 10 == 0 else {}
            )
            ways[""] = functools.partial(case.step, *tensors)
            ways |= {name: functools.partial(way, case.step, tensors) for name, way in others.items()}
        else:
            ways[""] = functools.partial(_forwards, case)
        for name, way in ways.items():
            if not all(map(data.agrees, way(), case.expected)):
                yield case.name + name


def _forwards(case: Case) -> Sequence[Array]:
    return [FUNCTIONS[case.planner](*case.inputs[: len(case.inputs) - case.has_gradients], **case.options)]


def _on_a_side_stream(step: Step, tensors: Sequence[Array]) -> Sequence[Array]:
    """The inputs arrive late, so a kernel on another stream would read zeros."""
    import torch

    late, stream = [*map(torch.zeros_like, tensors)], torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)
        results = step(*map(torch.Tensor.copy_, late, tensors))
    stream.synchronize()
    return results


def _in_a_graph(step: Step, tensors: Sequence[Array]) -> Sequence[Array]:
    """It is captured on zeros, so only its replay can give the results."""
    import torch

    static, graph = [*map(torch.zeros_like, tensors)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(*static)
    for each, x in zip(static, tensors):
        each.copy_(x)
    graph.replay()
    return [each.clone() for each in results]
