"""Derivatives. Each operator's gradients are operators again, so they can be differentiated in turn.

`_Backward` works out which kernels give an operator's gradients. PyTorch can reach it in three ways:

- `_Direct` serves eager calls, and skips PyTorch's dispatcher.
- `_Transformable` serves `torch.func` and forward mode.
- The formula at the end of this file serves the registered operators, as in a compiled or exported graph.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ... import jit
from ...backends import Backend
from ...core.op import Op
from ...core.plan import REMEMBERED, Plan, Shape, Spec
from .. import warm
from ..base import returned
from ..direct import MEMORY
from . import ops, private
from .tensors import TENSORS, backend_for


def run(op: Op, inputs: Sequence[Tensor], wanted: Sequence[Spec], plain: bool) -> Sequence[Tensor]:
    """The inputs and the `wanted` results may be reshapes of the kernel's buffers. `plain` is `TENSORS.is_plain`."""
    results: Sequence[Tensor]
    if op.through_others and _goes_through_others(op, inputs):
        typed = [x.to(getattr(torch, buffer.dtype)) for x, buffer in zip(shaped(op, inputs), op.inputs)]
        results = [
            x.to(getattr(torch, spec.dtype)) for x, spec in zip(op.through_others(torch, _first, *typed), wanted)
        ]
    elif TENSORS.is_transformed():  # The operators' own formula would fail there, or drop tangents in silence.
        results = _Transformable.apply(op, *shaped(op, inputs))
    elif plain:
        return _recorded(op, wanted, inputs) if is_needed(*inputs) else _direct(op, wanted, inputs)
    else:
        results = ops.call(op, shaped(op, inputs))
    return [x.reshape(spec.shape) for x, spec in zip(results, wanted)]


def _goes_through_others(op: Op, inputs: Sequence[Tensor]) -> bool:
    learned = (x.requires_grad for x, each in zip(inputs, op.inputs) if each.name not in op.gradients)
    return op.through_others is not None and (any(learned) or TENSORS.is_transformed())


def is_needed(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def shaped(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [TENSORS.intact(x).reshape(buffer.shape) for x, buffer in zip(inputs, op.inputs)]


def _first(op: Op, *inputs: Tensor) -> Tensor:
    return run(op, inputs, Plan.of(op, ()).results, TENSORS.is_plain(*inputs))[0]


def _direct(op: Op, wanted: Sequence[Spec], inputs: Sequence[Tensor]) -> list[Tensor]:
    """With nothing watching, a call skips PyTorch's dispatcher, which costs as much as a small kernel."""
    results = TENSORS.results(wanted, inputs, None)
    if not all(map(TENSORS.is_dense, inputs)):  # A result takes their format, as that of PyTorch's own operators would.
        for x, own, theirs in zip(results, op.results, TENSORS.fit(op, inputs).op.results):
            if list(own.axes) != list(theirs.axes):
                permuted = x.view(theirs.shape).permute([list(theirs.axes).index(name) for name in own.axes])
                x.as_strided_(x.shape, permuted.view(x.shape).stride())
    TENSORS.run(op, inputs, results)
    return results


def launcher(op: Op, inputs: Sequence[Tensor], result: Tensor) -> warm.Launcher | None:
    """A warm call's launcher, which also records the call for autograd."""
    if TENSORS.is_transformed() or _goes_through_others(op, inputs):
        return None
    forward = TENSORS.launcher(op, inputs, result)
    if forward is None or not is_needed(*inputs):
        return forward
    return functools.partial(_apply, forward, _backward_of(op, inputs))


@dataclasses.dataclass(eq=False)
class _Step:
    """One operator of a backward pass."""

    op: Op
    operands: list[int]  # These index the kept tensors, followed by the results' gradients.
    wanted: list[Spec]
    served: list[tuple[int, int]]  # Each pair is one of its results, and the input whose gradient that is.

    def __call__(self, operands: list[Tensor]) -> Sequence[Tensor]:
        # With gradients enabled, this step is being differentiated in turn, and so is never cached.
        signature = not torch.is_grad_enabled() and TENSORS.signature(operands)
        key = self, signature
        cached = warm.launchers.get(key) if signature else None
        if cached:
            return ops.listed(cached(*operands))
        results = run(self.op, operands, self.wanted, TENSORS.is_plain(*operands))
        if signature and key not in warm.launchers:
            warm.remember(key, launcher(self.op, operands, returned(results)))
        return results


class _Backward(NamedTuple):
    """The kernels that give an operator's gradients, and the tensors that they need."""

    kept: list[int]  # These index the inputs, then the results. Only what a step reads is kept, as one may be vast.
    steps: list[_Step]
    inputs: int
    refusal: str | None  # It says why, if a needed gradient does not exist.
    fused: _Step | None  # It does the work of all the steps, but cannot be differentiated.

    @classmethod
    def of(cls, op: Op, shapes: Sequence[Shape], needed: Sequence[bool], backend: Backend) -> "_Backward":
        """Plan the gradients that are `needed`, for inputs of these `shapes`."""
        names = [buffer.name for buffer in (*op.inputs, *op.results)]
        gradients = op.gradients
        asked = [i for i, is_needed in enumerate(needed) if is_needed]
        found = {i: gradients[names[i]] for i in asked if names[i] in gradients}
        refusal = next((op.why_no_gradient(names[i]) for i in asked if i not in found), None)
        kept = [name for name in names if any(name in gradient.operands for gradient in found.values())]
        known = [*kept, *(f"d_{buffer.name}" for buffer in op.results)]

        def step(operator: Op, operands: Sequence[str], served: dict[int, int]) -> _Step:
            wanted = [
                Spec(tuple(shapes[served[r]]) if r in served else buffer.shape, buffer.dtype)
                for r, buffer in enumerate(operator.results)
            ]
            return _Step(operator, list(map(known.index, operands)), wanted, list(served.items()))

        steps = []
        for i, gradient in found.items():
            # Inputs whose gradients are results of one call share a step, which the first of them makes.
            served = {other.result: j for j, other in found.items() if other[:2] == gradient[:2]}
            if i == min(served.values()):
                steps.append(step(gradient.op, gradient.operands, served))
        together, fused = op.all_gradients, None
        if together and backend.fuses_gradients(op) and len(asked) == len(together.op.results):
            fused = step(together.op, together.operands, dict(enumerate(asked)))
        return cls(list(map(names.index, kept)), steps, len(needed), refusal, fused)

    def first_order_steps(self, like: Tensor) -> list[_Step]:
        """Adding terms in order is so slow that, in deterministic mode, the other gradients do not join that kernel."""
        if self.fused and TENSORS.as_asked(self.fused.op, like) is self.fused.op:
            return [self.fused]
        return self.steps

    def remember(self, ctx: Any, tensors: Sequence[Tensor]) -> None:
        ctx.backward_plan = self
        if self.kept:
            ctx.save_for_backward(*[tensors[i] for i in self.kept])

    def backward(self, ctx: Any, d_results: Sequence[Tensor]) -> list[Tensor | None]:
        if self.refusal:
            raise NotImplementedError(self.refusal)
        known = (*ctx.saved_tensors, *d_results) if self.kept else d_results
        found: list[Tensor | None] = [None] * self.inputs
        is_differentiated = self.fused and (torch.is_grad_enabled() or TENSORS.is_transformed())
        for step in self.steps if is_differentiated else self.first_order_steps(known[0]):
            results = step([known[i] for i in step.operands])
            for result, i in step.served:
                found[i] = results[result]
        return found


def _backward_of(op: Op, inputs: Sequence[Tensor]) -> _Backward:
    shapes = tuple(x.shape for x in inputs)
    has_symbols = any(type(dim) is not int for dim in itertools.chain(op.dims, *shapes))
    make = _Backward.of if has_symbols else _remembered_backward
    return make(op, shapes, tuple(x.requires_grad for x in inputs), backend_for(inputs[0]))


_remembered_backward = functools.lru_cache(REMEMBERED)(_Backward.of)


def _recorded(op: Op, wanted: Sequence[Spec], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    backward_plan = _backward_of(op, inputs)

    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        if all(map(TENSORS.is_dense, inputs)) and op.nbytes <= MEMORY:  # The gradients' kernels compile beside it.
            jit.start(
                [op, *(step.op for step in backward_plan.first_order_steps(inputs[0]))],
                TENSORS.device(inputs[0]).target,
            )
        return tuple(_direct(op, wanted, inputs))

    return _Direct.apply(forward, backward_plan, *inputs)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Any], backward_plan: _Backward, *inputs: Tensor) -> Any:
        results = compute(*inputs)
        backward_plan.remember(ctx, (*inputs, *results) if type(results) is tuple else (*inputs, results))
        return results

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.backward_plan.backward(ctx, d_results)


_apply = private.bare_apply(_Direct)


class _Transformable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(op: Op, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(ops.call(op, inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        op, *tensors = inputs
        backward_plan = _Backward.of(op, [x.shape for x in tensors], ctx.needs_input_grad[1:], backend_for(tensors[0]))
        backward_plan.remember(ctx, (*tensors, *output))
        ctx.op = op
        ctx.save_for_forward(*tensors, *output)
        ctx.set_materialize_grads(False)  # A tangent of zeros would turn an infinity into NaN.

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor]:
        names = [buffer.name for buffer in (*ctx.op.inputs, *ctx.op.results)]
        known = dict(zip(names, ctx.saved_tensors)) | {f"t_{name}": x for name, x in zip(names, tangents)}
        terms = [ctx.op.tangent(name) for name, x in zip(names, tangents) if x is not None]
        return (functools.reduce(torch.add, (_first(op, *map(known.get, operands)) for op, operands, _ in terms)),)  # type: ignore[arg-type]

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        like = next((x for x in d_results if x is not None), None)
        if like is None:
            return (None,) * (1 + ctx.backward_plan.inputs)
        filled = [
            TENSORS.empty(b.shape, b.dtype, like).zero_() if x is None else x for x, b in zip(d_results, ctx.op.results)
        ]
        return None, *ctx.backward_plan.backward(ctx, filled)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _backward_of(ops.unpack(*inputs[1:]), inputs[0]).remember(ctx, (*inputs[0], *ops.listed(output)))


def _backward(ctx: Any, d_results: Any) -> tuple[Any, None, None]:
    return ctx.backward_plan.backward(ctx, ops.listed(d_results)), None, None


def _refuse_tangents(inputs: list[Tensor], *others: Any) -> None:
    """An operator's formula would drop them in silence."""
    if private.in_forward_mode() and any(forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        raise NotImplementedError("forward mode does not pass through an exported operator; use the model itself")


for _name in ops.NAMES:
    private.register_autograd(ops.library, _name, _backward, _setup, _refuse_tangents)
