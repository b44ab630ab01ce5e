"""Other projects' own kernels for the layers. Each function gives those that are installed, by name."""

import importlib
import importlib.util
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Way = Callable[..., list[Tensor]]


def _installed(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def deformable_convolution() -> dict[str, Way]:
    torchvision = _installed("torchvision")

    def convolve(x: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> list[Tensor]:
        return [torchvision.ops.deform_conv2d(x, offset, weight, padding=1, mask=mask)]

    return {"torchvision": convolve} if torchvision else {}


def correlation(radius: int, step: int) -> dict[str, Way]:
    sampler = _installed("spatial_correlation_sampler")

    def correlate(a: Tensor, b: Tensor) -> list[Tensor]:
        return [sampler.spatial_correlation_sample(a, b, patch_size=2 * radius + 1, dilation_patch=step)]

    return {"the sampler's extension": correlate} if sampler else {}


def deformable_attention(sizes: Sequence[tuple[int, int]]) -> dict[str, Way]:
    """Deformable DETR's extension runs only on a GPU, and in float32."""
    extension = _installed("MultiScaleDeformableAttention")
    levels = torch.tensor(sizes), torch.tensor([0, *itertools.accumulate(map(math.prod, sizes[:-1]))])

    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, value: Tensor, *points: Tensor) -> Tensor:
            ctx.save_for_backward(value, *points)
            return extension.ms_deform_attn_forward(value, *levels, *points, len(value))

        @staticmethod
        def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
            value, *points = ctx.saved_tensors
            return tuple(extension.ms_deform_attn_backward(value, *levels, *points, d_out.contiguous(), len(value)))

    def attend(*inputs: Tensor) -> list[Tensor]:
        return [Attend.apply(*(x.float() for x in inputs)).to(inputs[0].dtype)]

    return {"Deformable DETR's extension": attend} if extension else {}


def neighbourhood_attention(size: Sequence[int], kernel_size: Sequence[int]) -> dict[str, Way]:
    """FlexAttention, and NATTEN from 0.20 on. Both need a GPU to train."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def sees(image: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_seen = query >= 0
        for i, (extent, taps) in enumerate(zip(size, kernel_size)):
            own, other = (number // math.prod(size[i + 1 :]) % extent for number in (query, key))
            first = (own - taps // 2).clamp(0, extent - taps)
            is_seen = is_seen & (other >= first) & (other < first + taps)
        return is_seen

    mask = create_block_mask(sees, None, None, math.prod(size), math.prod(size), str(torch.get_default_device()))
    compiled = torch.compile(flex_attention, dynamic=False)

    def flex(*inputs: Tensor) -> list[Tensor]:
        query, key, value = (x.flatten(1, -3).transpose(1, 2) for x in inputs)
        return [compiled(query, key, value, block_mask=mask).transpose(1, 2).unflatten(1, tuple(size))]

    natten = _installed("natten")
    found: dict[str, Way] = {"FlexAttention": flex}
    if natten:
        found["NATTEN"] = lambda *inputs: [getattr(natten, f"na{len(size)}d")(*inputs, tuple(kernel_size))]
    return found
