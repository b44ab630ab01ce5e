"""Derivatives. Each operator's gradients are operators again, so they can be differentiated in turn."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...core.op import Op
from ...core.plan import REMEMBERED, Plan, Shape, Spec
from ...runtime import jit
from .. import arrays, warm
from . import ops, private
from .tensors import TORCH


def run(op: Op, inputs: Sequence[Tensor], wanted: Sequence[Spec], plain: bool) -> Sequence[Tensor]:
    """The inputs and the `wanted` results may be reshapes of the kernel's buffers. `plain` is `TORCH.is_plain`."""
    results: Sequence[Tensor]
    if op.through_others and _goes_through_others(op, inputs):
        typed = [x.to(getattr(torch, buffer.dtype)) for x, buffer in zip(shaped(op, inputs), op.inputs)]
        results = [
            x.to(getattr(torch, spec.dtype)) for x, spec in zip(op.through_others(torch, _first, *typed), wanted)
        ]
    elif TORCH.is_transformed():  # the operators' own formula would fail there, or drop tangents in silence
        results = _Transformable.apply(op, *shaped(op, inputs))
    elif plain:
        return _recorded(op, wanted, inputs) if is_needed(*inputs) else _direct(op, wanted, inputs)
    else:
        results = ops.call(op, shaped(op, inputs))
    return [x.reshape(spec.shape) for x, spec in zip(results, wanted)]


def _goes_through_others(op: Op, inputs: Sequence[Tensor]) -> bool:
    learned = (x.requires_grad for x, each in zip(inputs, op.inputs) if each.name not in op.gradients)
    return op.through_others is not None and (any(learned) or TORCH.is_transformed())


def is_needed(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def shaped(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [TORCH.intact(x).reshape(buffer.shape) for x, buffer in zip(inputs, op.inputs)]


def _first(op: Op, *inputs: Tensor) -> Tensor:
    return run(op, inputs, Plan.of(op, ()).results, TORCH.is_plain(*inputs))[0]


def _direct(op: Op, wanted: Sequence[Spec], inputs: Sequence[Tensor]) -> list[Tensor]:
    """With nothing watching, a call skips PyTorch's dispatcher, which costs as much as a small kernel."""
    results = arrays.results(TORCH, wanted, inputs, None)
    if not all(map(TORCH.is_dense, inputs)):  # a result takes their format, as that of PyTorch's own operators would
        for x, own, theirs in zip(results, op.results, TORCH.fit(op, inputs).op.results):
            if [*own.axes] != [*theirs.axes]:
                permuted = x.view(theirs.shape).permute([[*theirs.axes].index(name) for name in own.axes])
                x.as_strided_(x.shape, permuted.view(x.shape).stride())
    TORCH.run(op, inputs, results)
    return results


def repeat(op: Op, inputs: Sequence[Tensor], result: Tensor) -> warm.Repeat | None:
    """`Repeating.repeat`, with the gradients."""
    if TORCH.is_transformed() or _goes_through_others(op, inputs) or not (forward := TORCH.repeat(op, inputs, result)):
        return None
    if not is_needed(*inputs):
        return forward
    return functools.partial(_apply, forward, _ready(op, inputs))


@dataclasses.dataclass(eq=False)
class _Call:
    """One operator of a backward pass."""

    op: Op
    operands: list[int]  # among the kept tensors, followed by the results' gradients
    wanted: list[Spec]
    served: list[tuple[int, int]]  # each result that is needed, with the input whose gradient it is

    def __call__(self, operands: list[Tensor]) -> Sequence[Tensor]:
        known = not torch.is_grad_enabled() and TORCH.signature(operands)  # or it is differentiated in turn
        if known and (again := warm.repeats.get((self, known))):
            return ops.listed(again(*operands))
        results = run(self.op, operands, self.wanted, TORCH.is_plain(*operands))
        if known and (self, known) not in warm.repeats:
            warm.remember((self, known), repeat(self.op, operands, arrays.returned(results)))
        return results


class _Wiring(NamedTuple):
    """How an operator's gradients are computed, for every route through autograd."""

    kept: list[int]  # of the inputs, then the results: only what a gradient reads, as an input may be vast
    calls: list[_Call]
    inputs: int
    refusal: str | None  # if a needed gradient does not exist
    at_once: _Call | None  # for all the calls, where a kernel can run with nothing watching

    @classmethod
    def of(cls, op: Op, shapes: Sequence[Shape], needed: Sequence[bool], on_gpu: bool) -> "_Wiring":
        names, gradients = [buffer.name for buffer in (*op.inputs, *op.results)], op.gradients
        asked = {i: gradients.get(names[i]) for i, wanted in enumerate(needed) if wanted}
        kept = [name for name in names if any(each and name in each.operands for each in asked.values())]
        known, calls = [*kept, *(f"d_{buffer.name}" for buffer in op.results)], []
        for i, gradient in asked.items():
            served = {each.result: j for j, each in asked.items() if each and gradient and each[:2] == gradient[:2]}
            if gradient and i == min(served.values()):
                results = enumerate(Plan.of(gradient.op, ()).results)
                wanted = [Spec(tuple(shapes[served[r]]), s.dtype) if r in served else s for r, s in results]
                calls.append(_Call(gradient.op, [*map(known.index, gradient.operands)], wanted, [*served.items()]))
        refusal = next((op.why_no_gradient(names[i]) for i, each in asked.items() if not each), None)
        at_once = None
        together = op.all_gradients
        if together and op.all_gradients_pay(on_gpu) and len(asked) == len(together.op.results):
            wanted = [Spec(tuple(shapes[i]), result.dtype) for i, result in zip(asked, together.op.results)]
            at_once = _Call(together.op, [*map(known.index, together.operands)], wanted, [*enumerate(asked)])
        return cls([*map(names.index, kept)], calls, len(needed), refusal, at_once)

    def unwatched_calls(self, like: Tensor) -> list[_Call]:
        """Where terms must be added in order, that is so slow that the other gradients should not wait with it."""
        if self.at_once and TORCH.as_asked(self.at_once.op, like) is self.at_once.op:
            return [self.at_once]
        return self.calls

    def remember(self, ctx: Any, tensors: Sequence[Tensor]) -> None:
        ctx.wiring = self
        if self.kept:
            ctx.save_for_backward(*[tensors[i] for i in self.kept])

    def backward(self, ctx: Any, d_results: Sequence[Tensor]) -> list[Tensor | None]:
        if self.refusal:
            raise NotImplementedError(self.refusal)
        known = (*ctx.saved_tensors, *d_results) if self.kept else d_results
        found: list[Tensor | None] = [None] * self.inputs
        is_watched = self.at_once and (torch.is_grad_enabled() or TORCH.is_watched(*known))
        for call in self.calls if is_watched else self.unwatched_calls(known[0]):
            results = call([known[i] for i in call.operands])
            for result, i in call.served:
                found[i] = results[result]
        return found


def _ready(op: Op, inputs: Sequence[Tensor]) -> _Wiring:
    known = all(type(dim) is int for dims in (op.dims, *(x.shape for x in inputs)) for dim in dims)
    wire = _remembered_wiring if known else _Wiring.of
    return wire(op, tuple(x.shape for x in inputs), tuple(x.requires_grad for x in inputs), inputs[0].is_cuda)


_remembered_wiring = functools.lru_cache(REMEMBERED)(_Wiring.of)


def _recorded(op: Op, wanted: Sequence[Spec], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    wiring = _ready(op, inputs)

    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        if all(map(TORCH.is_dense, inputs)) and op.nbytes <= arrays.MEMORY:  # the gradients' kernels compile beside it
            jit.start([op, *(call.op for call in wiring.unwatched_calls(inputs[0]))], TORCH.gpu(inputs[0]))
        return tuple(_direct(op, wanted, inputs))

    return _Direct.apply(forward, wiring, *inputs)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Any], wiring: _Wiring, *inputs: Tensor) -> Any:
        results = compute(*inputs)
        wiring.remember(ctx, (*inputs, *results) if type(results) is tuple else (*inputs, results))
        return results

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.wiring.backward(ctx, d_results)


_apply = super(torch.autograd.Function, _Direct).apply  # less its care for torch.func


class _Transformable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(op: Op, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(ops.call(op, inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        op, *tensors = inputs
        wiring = _Wiring.of(op, [x.shape for x in tensors], ctx.needs_input_grad[1:], tensors[0].is_cuda)
        wiring.remember(ctx, (*tensors, *output))
        ctx.op = op
        ctx.save_for_forward(*tensors, *output)
        ctx.set_materialize_grads(False)  # a tangent of zeros would turn an infinity into NaN

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor]:
        names = [buffer.name for buffer in (*ctx.op.inputs, *ctx.op.results)]
        known = dict(zip(names, ctx.saved_tensors)) | {f"t_{name}": x for name, x in zip(names, tangents)}
        terms = [ctx.op.tangent(name) for name, x in zip(names, tangents) if x is not None]
        return (functools.reduce(torch.add, (_first(op, *map(known.get, operands)) for op, operands, _ in terms)),)  # type: ignore[arg-type]

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        if (like := next((x for x in d_results if x is not None), None)) is None:
            return (None,) * (1 + ctx.wiring.inputs)
        filled = [
            TORCH.empty(b.shape, b.dtype, like).zero_() if x is None else x for x, b in zip(d_results, ctx.op.results)
        ]
        return None, *ctx.wiring.backward(ctx, filled)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _ready(ops.unpack(*inputs[1:]), inputs[0]).remember(ctx, (*inputs[0], *ops.listed(output)))


def _backward(ctx: Any, d_results: Any) -> tuple[Any, None, None]:
    return ctx.wiring.backward(ctx, ops.listed(d_results)), None, None


def _refuse_tangents(inputs: list[Tensor], *others: Any) -> None:
    """An operator's formula would drop them in silence."""
    if private.in_forward_mode() and any(forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        raise NotImplementedError("forward mode does not pass through an exported operator; use the model itself")


for _name in ops.NAMES:
    private.register_autograd(ops.library, _name, _backward, _setup, _refuse_tangents)
