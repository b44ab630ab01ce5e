"""A matrix product whose large factor is made again in the backward pass, and not kept until then."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Product(torch.autograd.Function):
    """`weight @ make(*inputs)`, where the second factor has a batch and the first has none."""

    @staticmethod
    def forward(ctx: Any, make: Callable[..., Tensor], weight: Tensor, *inputs: Tensor) -> Tensor:
        ctx.make = make
        ctx.save_for_backward(weight, *inputs)
        with torch.autocast(weight.device.type, enabled=False):
            return weight @ make(*inputs)

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = ctx.saved_tensors
        _, needs_weight, *needed = ctx.needs_input_grad
        is_differentiated = torch.is_grad_enabled()
        with torch.autocast(weight.device.type, enabled=False):
            with torch.enable_grad():
                # A gradient must stop at these views, even if one input was computed from another.
                inputs = [x.view_as(x) for x in inputs]
                factor = ctx.make(*inputs)
            d_weight = _summed(d_result @ factor.mT) if needs_weight else None
            learned = [x for x, is_needed in zip(inputs, needed) if is_needed]
            if not learned:
                return None, d_weight, *[None] * len(inputs)
            edge = torch.autograd.graph.get_gradient_edge(factor)
            del factor  # Its gradient can take its memory.
            found = iter(torch.autograd.grad([edge], learned, [weight.mT @ d_result], create_graph=is_differentiated))
        return None, d_weight, *(next(found) if is_needed else None for is_needed in needed)


def _summed(by_image: Tensor) -> Tensor:
    """With no copy where there is one image."""
    return by_image[0] if len(by_image) == 1 else by_image.sum(0)
