"""Derivatives. Each operator's gradients are operators again, so they can be differentiated in turn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import jit
from ..core.dtypes import real_type
from ..core.geometry import Dim
from ..core.workload import OPS, Workload
from ..runtime import arrays
from . import ops


def run(w: Workload, inputs: Sequence[Tensor], shape: tuple[Dim, ...]) -> Tensor:
    """The inputs may be reshapes of the kernel's buffers, and the result is one, of `shape`."""
    learned = w.weights == "array" and inputs[1].requires_grad
    # The operators' own formula does not work under torch.func, and would drop forward-mode tangents in silence.
    transformed = arrays.TORCH.is_transformed()
    if not (learned or transformed) and arrays.TORCH.is_plain(*inputs):
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        return _Direct.apply(w, shape, *inputs) if tracked else _direct(w, shape, inputs)
    inputs = shaped(w, inputs)
    if learned:
        return _with_learned_weights(w, *inputs).reshape(shape)
    return (_Transformable.apply(w, *inputs) if transformed else ops.call(w, inputs)).reshape(shape)


def shaped(w: Workload, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [arrays.TORCH.intact(x).reshape(buffer.shape) for x, buffer in zip(inputs, w.inputs)]


def _direct(w: Workload, shape: tuple[int, ...], inputs: Sequence[Tensor]) -> Tensor:
    """With nothing watching, a call skips PyTorch's dispatcher, which costs as much as a small kernel."""
    result = arrays.result(arrays.TORCH, shape, w.result_type, inputs, None)
    jit.run(w, arrays.TORCH, inputs, result)
    return result


def _remember(ctx: Any, w: Workload, inputs: Sequence[Tensor]) -> None:
    """A linear operator's gradient does not need its input, which is often the largest array of all."""
    ctx.workload, linear = w, w.op in ("extract", "combine")
    ctx.shapes = [tuple(x.shape) for x in inputs]
    ctx.save_for_backward(None if linear else inputs[0], *inputs[1:])


def _gradients(ctx: Any, d_out: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    known = (d_out, *ctx.saved_tensors)

    def gradient(index: int) -> Tensor:
        w, operands = ctx.workload.gradient(index)
        return run(w, [known[i] for i in operands], ctx.shapes[index])

    return [gradient(index) if wanted else None for index, wanted in enumerate(needed)]


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, w: Workload, shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
        _remember(ctx, w, inputs)
        return _direct(w, shape, inputs)

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, d_out[0], ctx.needs_input_grad[2:])


class _Transformable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(w: Workload, *inputs: Tensor) -> Tensor:
        return ops.call(w, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _remember(ctx, inputs[0], inputs[1:])

    @staticmethod
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, d_out[0], ctx.needs_input_grad[1:])


def _with_learned_weights(w: Workload, patches: Tensor, weights: Tensor) -> Tensor:
    """The weighted `combine` from plain operators, so that autograd reaches the weights."""
    real, mean = real_type(w.dtype), w.reduce == "mean"
    plain = w._replace(weights=None, reduce="sum", pad_mode="zeros" if mean else w.pad_mode)
    single = plain._replace(dtype=real, batch=1, channels=1)
    taps, image = single.inputs[0], single.output.shape

    def at_each_tap(pixels: Tensor) -> Tensor:
        return run(single._replace(op="extract"), [pixels], taps.shape)

    def among_readers(table: Tensor) -> Tensor:
        return at_each_tap(run(single, [table], image))

    table = weights.to(getattr(torch, real)).reshape([n if name[0] == "k" else 1 for name, n in taps.axes.items()])
    read = at_each_tap(table.new_ones(image))
    if mean:
        overlap = among_readers(table.expand(taps.shape))
        alike = overlap == 0
        table = torch.where(alike, read, table) / torch.where(alike, among_readers(read).clamp(min=1), overlap)
    terms = patches.masked_fill(read == 0, 0) * table  # or a NaN in the padding would reach the weights' gradient
    total = run(plain._replace(dtype=arrays.TORCH.dtype(terms)), [terms], w.output.shape)
    result_type = getattr(torch, w.output.dtype)
    return (total if result_type.is_floating_point or result_type.is_complex else total.round()).to(result_type)


for _op in OPS:
    torch.library.register_autograd(
        f"tvmpatch::{_op}",
        lambda ctx, d_out: (_gradients(ctx, d_out, ctx.needs_input_grad[0]), None, None),
        setup_context=lambda ctx, inputs, output: _remember(ctx, ops.unpack(*inputs[1:]), inputs[0]),
    )
