"""Derivatives. Each operator's gradients are operators again, so they can be differentiated in turn."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.op import Gradient, Op
from ...core.plan import REMEMBERED, Plan, Spec
from ...runtime import jit
from .. import arrays
from . import ops
from .tensors import TORCH


def run(op: Op, inputs: Sequence[Tensor], wanted: Sequence[Spec], plain: bool) -> Sequence[Tensor]:
    """The inputs and the `wanted` results may be reshapes of the kernel's buffers. `plain` is `TORCH.is_plain`."""
    results: Sequence[Tensor]
    if op.through_others and any(
        x.requires_grad for x, each in zip(inputs, op.inputs) if each.name not in op.gradients
    ):
        typed = [x.to(getattr(torch, buffer.dtype)) for x, buffer in zip(shaped(op, inputs), op.inputs)]
        results = [x.to(getattr(torch, spec.dtype)) for x, spec in zip(op.through_others(_first, *typed), wanted)]
    elif TORCH.is_transformed():  # the operators' own formula would fail there, or drop tangents in silence
        results = _Transformable.apply(op, *shaped(op, inputs))
    elif plain:
        return _Direct.apply(op, wanted, *inputs) if is_needed(*inputs) else _direct(op, wanted, inputs)
    else:
        results = ops.call(op, shaped(op, inputs))
    return [x.reshape(spec.shape) for x, spec in zip(results, wanted)]


def is_needed(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def shaped(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [TORCH.intact(x).reshape(buffer.shape) for x, buffer in zip(inputs, op.inputs)]


def _first(op: Op, *inputs: Tensor) -> Tensor:
    return run(op, inputs, Plan.of(op, ()).results, TORCH.is_plain(*inputs))[0]


def _direct(op: Op, wanted: Sequence[Spec], inputs: Sequence[Tensor]) -> list[Tensor]:
    """With nothing watching, a call skips PyTorch's dispatcher, which costs as much as a small kernel."""
    results = arrays.results(TORCH, wanted, inputs, None)
    TORCH.run(op, inputs, results)
    return results


class _Wiring(NamedTuple):
    """How an operator's gradients are computed, for every route through autograd."""

    op: Op
    names: list[str]  # of the inputs, then of the results
    gradients: list[Gradient | None]  # for each input
    results: Sequence[Sequence[Spec]]  # of each gradient's operator

    @classmethod
    def of(cls, op: Op) -> "_Wiring":
        gradients = [*map(op.gradients.get, (buffer.name for buffer in op.inputs))]
        results = [Plan.of(each.op, ()).results if each else () for each in gradients]
        return cls(op, [buffer.name for buffer in (*op.inputs, *op.results)], gradients, results)

    def remember(self, ctx: Any, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Only what a gradient reads is kept, as a linear operator's input is often the largest array of all."""
        read = {name for each in self.gradients if each for name in each.operands}
        ctx.wiring, ctx.shapes = self, [tuple(x.shape) for x in inputs]
        ctx.save_for_backward(*(x if name in read else None for name, x in zip(self.names, (*inputs, *results))))

    def backward(self, ctx: Any, d_results: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
        known = dict(zip(self.names, ctx.saved_tensors))
        known |= {f"d_{name}": x for name, x in zip(self.names[len(needed) :], d_results)}
        found: list[Tensor | None] = [None] * len(needed)
        for i, gradient in enumerate(self.gradients):
            if not needed[i] or found[i] is not None:
                continue
            if gradient is None:
                raise NotImplementedError(self.op.why_no_gradient(self.names[i]))
            served = {each.result: j for j, each in enumerate(self.gradients) if each and each[:2] == gradient[:2]}
            wanted = [Spec(ctx.shapes[served[r]], s.dtype) if r in served else s for r, s in enumerate(self.results[i])]
            operands = [known[name] for name in gradient.operands]
            results = run(gradient.op, operands, wanted, TORCH.is_plain(*operands))
            for r, j in served.items():
                found[j] = results[r] if needed[j] else None
        return found


@functools.lru_cache(REMEMBERED)
def _ready(op: Op, device: int | None, needed: tuple[bool, ...]) -> _Wiring:
    """The gradients' kernels compile beside the forward one."""
    wiring = _Wiring.of(op)
    jit.start([op, *(each.op for each, wanted in zip(wiring.gradients, needed) if each and wanted)], device)
    return wiring


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, wanted: Sequence[Spec], *inputs: Tensor) -> tuple[Tensor, ...]:
        results = arrays.results(TORCH, wanted, inputs, None)
        wiring = _ready(op, TORCH.gpu(inputs[0]), ctx.needs_input_grad[2:])
        TORCH.run(op, inputs, results)
        wiring.remember(ctx, inputs, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.wiring.backward(ctx, d_results, ctx.needs_input_grad[2:])


class _Transformable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(op: Op, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(ops.call(op, inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _Wiring.of(inputs[0]).remember(ctx, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.wiring.backward(ctx, d_results, ctx.needs_input_grad[1:])


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _Wiring.of(ops.unpack(*inputs[1:])).remember(ctx, inputs[0], ops.listed(output))


def _backward(ctx: Any, d_results: Any) -> tuple[Any, None, None]:
    return ctx.wiring.backward(ctx, ops.listed(d_results), ctx.needs_input_grad[0]), None, None


for _name in ops.NAMES:
    torch.library.register_autograd(f"tvmpatch::{_name}", _backward, setup_context=_setup)
