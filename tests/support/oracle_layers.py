"""The layers around the moving windows, in plain PyTorch on float64 tensors."""

import torch
import torch.nn.functional as F


def read(image, x, y, padding_mode="zeros"):
    """`grid_sample` at pixels `(N, A, B)`. A reflection is about the outer pixels' centres."""
    height, width = image.shape[2:]
    if padding_mode == "reflection":
        grid = 2 * x / max(width - 1, 1) - 1, 2 * y / max(height - 1, 1) - 1
    else:
        grid = (2 * x + 1) / width - 1, (2 * y + 1) / height - 1
    grid = torch.stack(torch.broadcast_tensors(*grid), -1)
    return F.grid_sample(image, grid, padding_mode=padding_mode, align_corners=padding_mode == "reflection")


def CorrBlock(fmap1, fmap2, coords, num_levels, radius):
    (batch, channels, *size), steps = fmap1.shape, torch.arange(-radius, radius + 1)
    pairs = torch.einsum("ncp,nchw->nphw", fmap1.flatten(2), fmap2).flatten(0, 1)[:, None] / channels**0.5
    x, y = coords.transpose(0, 1).reshape(2, -1, 1, 1)
    costs = [read(F.avg_pool2d(pairs, 2**i), x / 2**i + steps[:, None], y / 2**i + steps) for i in range(num_levels)]
    return torch.cat(costs, 1).reshape(batch, *size, -1).permute(0, 3, 1, 2)


def CorrBlock1D(fmap1, fmap2, coords, num_levels, radius):
    (batch, channels, *size), steps = fmap1.shape, torch.arange(-radius, radius + 1)
    pairs = torch.einsum("nchw,nchv->nhwv", fmap1, fmap2).flatten(0, 2)[:, None, None] / channels**0.5
    x = coords[:, 0].reshape(-1, 1, 1)
    costs = [read(F.avg_pool2d(pairs, (1, 2**i)), x / 2**i + steps, torch.zeros(())) for i in range(num_levels)]
    return torch.cat(costs, 1).reshape(batch, *size, -1).permute(0, 3, 1, 2)


def local_correlation_with_flow(feature0, feature1, flow, local_radius, padding_mode="zeros", dilation=1):
    (_, channels, height, width), steps = feature0.shape, range(-local_radius, local_radius + 1)
    x, y = flow[:, 0] + torch.arange(width), flow[:, 1] + torch.arange(height)[:, None]
    reads = (read(feature1, x + dx * dilation, y + dy * dilation, padding_mode) for dy in steps for dx in steps)
    return torch.stack([(feature0 * each).sum(1) for each in reads], 1) / channels**0.5


def multi_scale_deformable_attn(value, sampling_locations, attention_weights, value_spatial_shapes):
    images = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in value_spatial_shapes], 2)
    locations, weights = (each.transpose(1, 2).flatten(0, 1) for each in (sampling_locations, attention_weights))
    total = 0
    for level, (image, size) in enumerate(zip(images, value_spatial_shapes)):
        taps = F.grid_sample(image.unflatten(2, size), 2 * locations[:, :, level] - 1, align_corners=False)
        total = total + (taps * weights[:, None, :, level]).sum(3)
    return total.reshape(len(value), -1, total.shape[-1]).mT


def deform_conv2d(input, offset, weight, bias, mask, stride, padding, dilation):
    (batch, _, *out), (filters, inputs, rows, columns) = offset.shape, weight.shape
    moves, mask = offset.reshape(-1, rows, columns, 2, *out), mask.reshape(-1, 1, rows, columns, *out)
    images, result = input.reshape(len(moves), -1, *input.shape[2:]), bias[:, None, None]
    for i in range(rows):
        for j in range(columns):
            y = moves[:, i, j, 0] + (torch.arange(out[0]) * stride - padding + i * dilation)[:, None]
            x = moves[:, i, j, 1] + torch.arange(out[1]) * stride - padding + j * dilation
            tap = (read(images, x, y) * mask[:, :, i, j]).reshape(batch, -1, *out)
            result = result + F.conv2d(tap, weight[:, :, i : i + 1, j : j + 1], groups=input.shape[1] // inputs)
    return result.expand(batch, filters, *out)
