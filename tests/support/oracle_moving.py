"""The operators whose windows move, from their definitions: on float64 tensors, with PyTorch's gradients."""

import itertools
import math

import torch


def read(image, positions, pad_mode):
    """`(N, G, C, *size)` at `(N, G, rank, Q)`, as `(N, G, C, Q)`. A point at NaN reads 0 here."""
    size, total = image.shape[3:], 0
    flat, lost = image.flatten(3), positions.isnan().any(2, keepdim=True)
    positions = torch.where(lost, 0, positions.clamp(-(2.0**52), 2.0**52))
    for steps in itertools.product((0, 1), repeat=len(size)):
        place, share, inside = 0, 1, True
        for position, step, extent in zip(positions.unbind(2), steps, size):
            fraction = position - position.floor().detach()
            pixel = position.floor().long() + step
            if pad_mode == "reflect":
                period = max(2 * extent - 2, 1)
                pixel = torch.minimum(pixel % period, period - pixel % period)
            place = place * extent + pixel.clamp(0, extent - 1)
            share = share * (fraction if step else 1 - fraction)
            inside = inside & (((pixel >= 0) & (pixel < extent)) | (pad_mode == "replicate"))
        values = flat.gather(3, place[:, :, None].expand(*flat.shape[:3], -1))
        total = total + torch.where(inside[:, :, None], values, 0) * share[:, :, None]
    return torch.where(lost, 0, total)


def nan_where_lost(result, positions, axis):
    """Added, so that the images' gradients get nothing from those points."""
    return result + torch.where(positions.isnan().any(axis), torch.nan, 0)


def lookup(a, b, centres, shifts, groups=1, normalize=False, pad_mode="zeros"):
    own, other = a.unflatten(1, (groups, -1)).flatten(3), b.unflatten(1, (groups, -1))
    around = centres.flatten(2)[:, None].expand(-1, groups, -1, -1)
    costs = [
        (own * read(other, around + torch.tensor(s)[:, None], pad_mode)).sum(2) for s in itertools.product(*shifts)
    ]
    shape = len(a), groups, *map(len, shifts), *a.shape[2:]
    return nan_where_lost(torch.stack(costs, 2), around[:, :, None], 3).reshape(shape) / (
        own.shape[2] if normalize else 1
    )


def sample(image, positions, weights=None, reduce=None, pad_mode="zeros", channels_last=False, reads_nan=True):
    image = image.movedim(-1, 1) if channels_last else image
    batch, groups, taps, rank, *out = positions.shape
    flat = positions.reshape(batch, groups, taps, rank, -1).transpose(2, 3).flatten(3)
    values = read(image.unflatten(1, (groups, -1)), flat, pad_mode).unflatten(3, (taps, *out))
    values = nan_where_lost(values, positions[:, :, None], 4) if reads_nan else values
    values = (values if weights is None else values * weights[:, :, None]).flatten(1, 2)
    values = values.sum(2) if reduce else values
    return values.movedim(1, -1) if channels_last else values


def splat(values, positions, size, weights=None, pad_mode="zeros", channels_last=False):
    shape = (len(values), *size, values.shape[-1]) if channels_last else (*values.shape[:2], *size)
    image = values.new_zeros(shape, requires_grad=True)
    reduce = "sum" if values.ndim == positions.ndim - 2 else None
    with torch.enable_grad():
        read = sample(image, positions, weights, reduce, pad_mode, channels_last, reads_nan=False)
        return torch.autograd.grad(read, image, values, create_graph=True)[0]


def seen(size, kernel, stride, dilation, causal):
    """Along one axis, which keys each query sees."""
    mask = torch.zeros(size, size, dtype=torch.bool)
    for phase in range(dilation):
        line = range(phase, size, dilation)
        for j, query in enumerate(line):
            if causal:
                end = min(j // stride * stride + stride - 1, len(line) - 1)
                keys = [i for i in range(end - kernel + 1, end + 1) if 0 <= i <= j]
            else:
                centre = min(j // stride * stride + stride // 2, len(line) - 1)
                keys = range(start := min(max(centre - kernel // 2, 0), len(line) - kernel), start + kernel)
            mask[query, [line[i] for i in keys]] = True
    return mask


def attention(query, key, value, kernel_size, stride, dilation, is_causal, scale=None, return_lse=False, **more):
    """Dense attention under a mask."""
    size, heads = query.shape[1:-2], query.shape[-2]
    mask, steps = torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.long)
    for along in zip(size, kernel_size, stride, dilation, is_causal):
        extent, kernel, _, gap, _ = along
        mask = torch.kron(mask, seen(*along).float())
        step = ((torch.arange(extent) - torch.arange(extent)[:, None]) // gap + kernel - 1).clamp(0, 2 * kernel - 2)
        steps = (steps[:, None, :, None] * (2 * kernel - 1) + step[:, None]).flatten(0, 1).flatten(1)
    bias = torch.where(mask > 0, more["rpb"].flatten(1)[:, steps] if "rpb" in more else 0.0, -torch.inf)
    q, k, v = (x.flatten(1, -3) for x in (query, key, value))
    if "additional_keys" in more:
        k, v = torch.cat([k, more["additional_keys"]], 1), torch.cat([v, more["additional_values"]], 1)
        bias = torch.nn.functional.pad(bias, (0, more["additional_keys"].shape[1]))
    q, k, v = (x.repeat_interleave(heads // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * (query.shape[-1] ** -0.5 if scale is None else scale) + bias
    mixed = (scores.softmax(-1) @ v).transpose(1, 2).unflatten(1, size)
    return (mixed, scores.logsumexp(-1).mT.unflatten(1, size)) if return_lse else mixed


na1d = na2d = na3d = attention


def attention_in_levels(value, sampling_locations, attention_weights, value_spatial_shapes, num_points_list):
    locations, weights = sampling_locations.flatten(3, -2), attention_weights.flatten(3)
    counts, total = num_points_list or attention_weights.shape[-1], 0
    images = value.flatten(2).split([height * width for height, width in value_spatial_shapes], 1)
    for image, shape, at, by in zip(images, value_spatial_shapes, locations.split(counts, 3), weights.split(counts, 3)):
        positions = (at.flip(-1) * torch.tensor(shape) - 0.5).movedim(1, -1)
        total = total + sample(image.unflatten(1, shape), positions, by.movedim(1, -1), "sum", channels_last=True)
    return total


def deformable_unfold(input, offset, kernel_size, stride, padding, dilation, mask=None):
    batch, _, *out = offset.shape
    taps = torch.cartesian_prod(*map(torch.arange, kernel_size)) * torch.tensor(dilation)
    windows = torch.cartesian_prod(*map(torch.arange, out)) * torch.tensor(stride) - torch.tensor(padding)
    positions = offset.reshape(batch, -1, len(taps), 2, len(windows)) + taps[..., None] + windows.T
    mask = None if mask is None else mask.reshape(batch, -1, len(taps), len(windows))
    return sample(input, positions, mask).flatten(1, 2)


def convolution_at_once(input, offset, weight, bias=None, **options):
    groups = input.shape[1] // weight.shape[1]
    columns = deformable_unfold(input, offset, weight.shape[2:], **options).unflatten(1, (groups, -1))
    result = (weight.flatten(1).unflatten(0, (groups, -1)) @ columns).flatten(1, 2)
    return result if bias is None else result + bias[:, None]


def pyramid(features, levels, rank, scaled, channels_last):
    blocks = [(2 ** (level * (rank - 1)), 2**level) for level in range(levels)]
    means = [torch.nn.functional.avg_pool2d(features, block) for block in blocks]
    joined = torch.cat([each.flatten(2)[:, :, None] if rank == 2 else each for each in means], 3).transpose(1, 2)
    return (joined.mT if channels_last else joined) / (features.shape[1] ** 0.5 if scaled else 1)


def pairs_lookup(pairs, coords, size, levels, radius, dtype):
    sizes, rank = [[extent >> level for extent in size] for level in range(levels)], len(size)
    centres = coords[:, :rank].flip(1).movedim(1, -1).reshape(-1, rank, *[1] * rank)
    images, costs = pairs.flatten(0, 1).split([math.prod(each) for each in sizes], 1), []
    for level, (image, shape) in enumerate(zip(images, sizes)):
        shifts, ones = [range(-radius, radius + 1)] * rank, torch.ones_like(centres[:, :1])
        around = lookup(ones, image.reshape(-1, 1, *shape), centres / 2**level, shifts)
        costs.append(around.transpose(2, 1 + rank).flatten(1))
    return torch.cat(costs, 1).reshape(len(coords), *coords.shape[2:], -1).movedim(-1, 1)


def pyramid_lookup(a, b, coords, **options):
    return pairs_lookup((a.reshape(*b.shape[:2], -1, a.shape[-1]) @ b.mT).flatten(1, 2), coords, **options)


def grid_sample(input, grid, padding_mode, align_corners):
    """Its first derivatives are PyTorch's own, and a test compares the two."""
    extents = torch.tensor(input.shape[2:])
    span, edge = (extents - 1, 0) if align_corners else (extents, -0.5)
    distances = (grid.flip(-1).clamp(-1e9, 1e9) + 1) / 2 * span
    if padding_mode == "reflection":
        phases = distances.abs() % (2 * span).clamp(min=1)
        distances = torch.where(phases > span, 2 * span - phases, phases)
    positions = distances + edge
    if padding_mode != "zeros":
        positions = torch.where(positions <= 0, 0, torch.where(positions >= extents - 1, extents - 1, positions))
    return sample(input, positions.movedim(-1, 1)[:, None, None], reduce="sum")


def softsplat(input, flow, mode, metric=None):
    kind, _, guard = mode.partition("-")
    size = input.shape[2:]
    pixels = torch.stack(torch.meshgrid(*map(torch.arange, size), indexing="ij"))
    positions = (flow.flip(1) + pixels)[:, None, None]
    if kind == "sum":
        return splat(input, positions, size)
    weights = torch.ones_like(input[:, :1]) if kind == "avg" else metric.exp() if kind == "soft" else metric
    totals = splat(weights, positions, size)
    divisors = {"zeroeps": torch.where(totals == 0, 1, totals), "clipeps": totals.clamp(min=1e-7)}
    return splat(input * weights, positions, size) / divisors.get(guard, totals + 1e-7)


def _neighbours(size, kernel_size, dilation):
    """For each query and tap: the key's number, and the number of the step to it."""
    keys, steps = torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, 1, dtype=torch.long)
    for extent, kernel, gap in zip(size, kernel_size, dilation):
        line = seen(extent, kernel, 1, gap, False).nonzero()[:, 1].view(extent, kernel)
        step = (line - torch.arange(extent)[:, None]) // gap + kernel - 1
        keys, steps = (
            (old[:, None, :, None] * count + new[:, None]).flatten(0, 1).flatten(1)
            for old, count, new in ((keys, extent, line), (steps, 2 * kernel - 1, step))
        )
    return keys, steps


def scores(query, key, kernel_size, dilation, rpb=None):
    keys, steps = _neighbours(query.shape[2:-1], kernel_size, dilation)
    products = (query.flatten(2, -2)[:, :, :, None] * key.flatten(2, -2)[:, :, keys]).sum(-1)
    return (products if rpb is None else products + rpb.flatten(1)[:, steps]).unflatten(2, query.shape[2:-1])


def mixed(attn, value, kernel_size, dilation):
    keys, _ = _neighbours(value.shape[2:-1], kernel_size, dilation)
    return (attn.flatten(2, -2)[..., None] * value.flatten(2, -2)[:, :, keys]).sum(3).view(value.shape)


na1d_qk = na2d_qk = na3d_qk = scores
na1d_av = na2d_av = na3d_av = mixed


def matrix_product(a, b, order):
    return torch.einsum(f"{order},ngkj->ngij", a, b)
