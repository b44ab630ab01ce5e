"""`sample` as deformable attention and deformable convolution."""

import math
from typing import Any

from ..core.plan import explaining
from ..frontends.base import Array
from . import checks, glue
from .checks import Ints
from .moving import sample


def multi_scale_deformable_attn(
    value: Array, value_spatial_shapes: Any, sampling_locations: Array, attention_weights: Array
) -> Array:
    """Deformable DETR's: `(N, sum(H*W), heads, D)`, read at `(N, Q, heads, L, P, 2)` and summed to `(N, Q, heads*D)`.

    A location is x and then y, from 0 to 1. The `(L, 2)` heights and widths are best a list: a tensor must be read.
    """
    with explaining("multi_scale_deformable_attn"):
        batch, pixels, heads, channels = (value := glue.adopted("value", value, 4)).shape
        sizes = _levels(value_spatial_shapes, pixels)
        _, queries, _, _, points, _ = (locations := glue.adopted("sampling_locations", sampling_locations, 6)).shape
        shape = batch, queries, heads, len(sizes), points
        locations = glue.permuted(
            glue.precise(glue.shaped("sampling_locations", locations, *shape, 2)), 3, 0, 2, 4, 5, 1
        )
        weights = glue.permuted(glue.shaped("attention_weights", attention_weights, *shape), 3, 0, 2, 4, 1)
        locations, weights, start, total = glue.dense(locations), glue.dense(weights), 0, None
        for i, (height, width) in enumerate(sizes):
            image = value[:, start : start + height * width].reshape(batch, height, width, heads * channels)
            positions = glue.joined([locations[i, ..., 1:, :] * height, locations[i, ..., :1, :] * width], 3) - 0.5
            read = sample(image, positions, weights[i], reduce="sum", channels_last=True)
            start, total = start + height * width, read if total is None else total + read
        return total


def _levels(shapes: Any, pixels: Any) -> list[Any]:
    listed = shapes.tolist() if hasattr(shapes, "tolist") else shapes
    if not (
        checks.is_sequence(listed) and listed and all(checks.is_sequence(each) and len(each) == 2 for each in listed)
    ):
        raise ValueError(f"value_spatial_shapes must hold a height and a width for each level, got {listed!r}")
    if sum(height * width for height, width in listed) != pixels:
        raise ValueError(f"value_spatial_shapes must add up to the {pixels} pixels of value, got {listed!r}")
    return list(listed)


def deform_conv2d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    mask: Array | None = None,
) -> Array:
    """torchvision's: a convolution whose taps move by `offset` `(N, G*KH*KW*2, OH, OW)`, y before x, and are multiplied
    by `mask` `(N, G*KH*KW, OH, OW)`. The weight's shape gives the convolution's groups."""
    with explaining("deform_conv2d"):
        batch, channels, *size = (input := glue.adopted("input", input, 4)).shape
        filters, inputs, *kernel = map(int, (weight := glue.adopted("weight", weight, 4)).shape)
        if not inputs or channels % inputs or filters % (groups := int(channels) // inputs):
            raise ValueError(
                f"weight, of shape {tuple(weight.shape)}, does not divide the {channels} channels in groups"
            )
        pads, taps = checks.integers("padding", padding, 2, 0), math.prod(kernel)
        down, across = checks.windows(size, kernel_size=kernel, stride=stride, padding=pads, dilation=dilation)
        out, moving = (
            (down.windows, across.windows),
            max(int(glue.adopted("offset", offset, 4).shape[1]) // (2 * taps), 1),
        )
        offset = glue.precise(glue.shaped("offset", offset, batch, moving * taps * 2, *out))
        rows, columns = (
            glue.counting(axis.kernel, offset)[:, None] * axis.dilation
            + (glue.counting(axis.windows, offset) * axis.stride - axis.before)
            for axis in (down, across)
        )
        offset = offset.reshape(batch, moving, *kernel, 2, *out)
        both = offset[..., :1, :, :] + rows[:, None, None, :, None], offset[..., 1:, :, :] + columns[:, None, None, :]
        positions = glue.joined(both, 4).reshape(batch, moving, taps, 2, *out)
        if mask is not None:
            mask = glue.shaped("mask", mask, batch, moving * taps, *out).reshape(batch, moving, taps, *out)
        patches = sample(input, positions, mask).reshape(batch, groups, inputs * taps, out[0] * out[1])
        result = (weight.reshape(groups, filters // groups, inputs * taps) @ patches).reshape(batch, filters, *out)
        return (
            result
            if bias is None
            else result + glue.typed(glue.shaped("bias", bias, filters), result.dtype)[:, None, None]
        )
