"""`sample` as deformable attention and deformable convolution."""

import math
from typing import Any

from ..core.plan import explaining
from ..frontends.base import Array
from . import checks, glue
from .checks import Ints
from .keywords import with_synonyms
from .moving import sample


@with_synonyms
def multi_scale_deformable_attn(
    value: Array, value_spatial_shapes: Any, sampling_locations: Array, attention_weights: Array
) -> Array:
    """Deformable DETR's: `(N, sum(H*W), heads, D)`, read at `(N, Q, heads, L, P, 2)` and summed to `(N, Q, heads*D)`.

    A location is x and then y, from 0 to 1. The `(L, 2)` heights and widths are best a list: a tensor must be read.
    """
    with explaining("multi_scale_deformable_attn"):
        (value,) = glue.of_one_type(value=glue.adopted("value", value, 4))
        (batch, pixels, heads, channels), dtype = value.shape, value.dtype
        sizes, value = _levels(value_spatial_shapes, pixels), glue.precise(value)
        _, queries, _, _, points, _ = (locations := glue.adopted("sampling_locations", sampling_locations, 6)).shape
        shape = batch, queries, heads, len(sizes), points
        locations = glue.precise(glue.shaped("sampling_locations", locations, *shape, 2))
        locations = glue.dense(glue.permuted(locations, 3, 0, 2, 4, 5, 1))
        weights = glue.dense(glue.permuted(glue.shaped("attention_weights", attention_weights, *shape), 3, 0, 2, 4, 1))
        images, total = glue.split(value, [height * width for height, width in sizes], 1), None
        for i, (height, width) in enumerate(sizes):
            image = images[i].reshape(batch, height, width, heads * channels)
            positions = glue.joined([locations[i, ..., 1:, :] * height, locations[i, ..., :1, :] * width], 3) - 0.5
            read = sample(image, positions, weights[i], reduce="sum", channels_last=True)
            total = read if total is None else total + read
        return glue.rounded(total, dtype)


def _levels(shapes: Any, pixels: Any) -> list[Any]:
    """Each level's height and width."""
    in_graph = glue.is_in_graph(shapes)
    listed = shapes.tolist() if hasattr(shapes, "tolist") and not in_graph else shapes
    if not (checks.is_sequence(listed) and len(listed) and all(_is_pair(each) for each in listed)):
        raise ValueError(f"value_spatial_shapes must hold a height and a width for each level, got {listed!r}")
    if in_graph:  # its split of `value` checks their sum in each run
        return glue.sizes_in_graph(shapes)
    if sum(height * width for height, width in listed) != pixels:
        raise ValueError(f"value_spatial_shapes must add up to the {pixels} pixels of value, got {listed!r}")
    return list(listed)


def _is_pair(level: Any) -> bool:
    return checks.is_sequence(level) and len(level) == 2


@with_synonyms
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
        input, weight = glue.of_one_type(
            input=glue.adopted("input", input, 4), weight=glue.adopted("weight", weight, 4)
        )
        batch, channels, *size = input.shape
        filters, inputs, *kernel = [int(extent) for extent in weight.shape]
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
        result = glue.product(weight.reshape(groups, filters // groups, inputs * taps), patches)
        result = result.reshape(batch, filters, *out)
        if bias is None:
            return result
        return result + glue.typed(glue.shaped("bias", bias, filters), result.dtype)[:, None, None]
