"""A workload as the calls that a program would make."""

import functools
from collections.abc import Callable, Sequence

from ..api.function import FUNCTIONS
from ..frontends import arrays
from ..frontends.base import returned
from ..frontends.libraries import Array
from ..runtime.clock import Call
from ..workloads import arguments
from ..workloads.entries import Entry


def public(entry: Entry, *inputs: Array) -> Call:
    """The entry's call, on the kernel's inputs."""
    if entry.is_a_call:
        function = FUNCTIONS[arguments.planner_of(entry.fields["op"])]
        named = dict(zip(entry.plan.operands, shaped(entry, inputs)))
        return functools.partial(function, named.pop(next(iter(entry.inputs))), **named, **entry.options)

    def kernel() -> Array:
        frontend, _ = arrays.adopt("the input", inputs[0])
        results = frontend.results(entry.plan.results, inputs, None)
        frontend.run(entry.op, inputs, results)
        return returned(results)

    return kernel


def shaped(entry: Entry, inputs: Sequence[Array]) -> list[Array]:
    shapes = (entry.inputs[name].shape for name in entry.plan.operands)
    return [x if x.shape == shape else x.reshape(shape) for shape, x in zip(shapes, inputs)]


def training(
    entry: Entry, rivals: dict[str, Callable[..., Array]], inputs: Sequence[Array], d_out: Array
) -> dict[str, Call]:
    """Forward plus backward, by tvmpatch and by each rival. Each call returns the inputs' gradients."""
    import torch

    def step(forward: Callable[..., Call], inputs: Sequence[Array]) -> Call:
        leaves = [x.detach().requires_grad_() for x in inputs]
        call = forward(*leaves)
        slope = d_out.view(call().shape)
        return lambda: torch.autograd.grad(call(), leaves, slope)

    own = step(functools.partial(public, entry), shaped(entry, inputs))
    return {"tvmpatch": own} | {
        name: step(functools.partial(functools.partial, baseline), inputs) for name, baseline in rivals.items()
    }
