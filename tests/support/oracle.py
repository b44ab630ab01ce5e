"""The definitions in docs/api.md in plain NumPy. Nothing here uses tvmpatch."""

import functools
import itertools
import math

import numpy as np

NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def each(value, rank):
    return list(value) if isinstance(value, list | tuple) else [value] * rank


def geometry(size, kernel, stride, padding, dilation):
    """Per axis: kernel, stride, dilation, (before, after), and the number of windows."""
    rank = len(size)
    kernel, stride, dilation = each(kernel, rank), each(stride, rank), each(dilation, rank)
    pads, counts = [], []
    for n, k, s, d, p in zip(size, kernel, stride, dilation, each(padding, rank)):
        extent = d * (k - 1) + 1
        if p == "same":
            total = max((math.ceil(n / s) - 1) * s + extent - n, 0)
            p = total // 2, total - total // 2
        elif p == "cover":
            p = 0, max(math.ceil((n - extent) / s), 0) * s + extent - n
        elif p == "valid":
            p = 0
        pads.append(tuple(each(p, 2)))
        counts.append((n + sum(pads[-1]) - extent) // s + 1)
    return kernel, stride, dilation, pads, counts


def permutation(order, rank):
    """The axes of "ncko" in `order`."""
    groups = {"n": [0], "c": [1], "k": range(2, 2 + rank), "o": range(2 + rank, 2 + 2 * rank)}
    return [axis for letter in order for axis in groups[letter]]


def extract(
    x, kernel_size, stride=1, padding=0, dilation=1, pad_mode="zeros", pad_value=0, channels_last=False, order="ncko"
):
    x = np.moveaxis(x, -1, 1) if channels_last else x
    kernel, stride, dilation, pads, counts = geometry(x.shape[2:], kernel_size, stride, padding, dilation)
    if pad_mode == "zeros":
        padded = np.full((*x.shape[:2], *(n + sum(p) for n, p in zip(x.shape[2:], pads))), pad_value, x.dtype)
        padded[(..., *(slice(p[0], p[0] + n) for n, p in zip(x.shape[2:], pads)))] = x
    else:
        padded = np.pad(x, [(0, 0), (0, 0), *pads], NUMPY_MODES[pad_mode])
    out = padded[..., *taps_of_windows(kernel, stride, dilation, counts)]
    return np.ascontiguousarray(out.transpose(permutation(order, len(kernel))))


def taps_of_windows(kernel, stride, dilation, counts):
    """Per axis, the position of each (*tap, *window), counted from the start of the padding."""
    grids, rank = np.ix_(*map(np.arange, (*kernel, *counts))), len(kernel)
    return [grids[i] * dilation[i] + grids[rank + i] * stride[i] for i in range(rank)]


def window_weights(weights, kernel):
    if not isinstance(weights, str):
        return np.ones(kernel) if weights is None else np.asarray(weights, float)
    table = np.ones(())
    for k in kernel:
        t = np.arange(k)
        line = (
            np.sin(np.pi * (t + 0.5) / k) ** 2
            if weights == "hann"
            else np.exp(-0.5 * ((t - (k - 1) / 2) / (k / 8)) ** 2)
        )
        table = np.multiply.outer(table, line)
    return table


def combine(
    patches,
    size,
    stride=1,
    padding=0,
    dilation=1,
    reduce="sum",
    weights=None,
    pad_mode="zeros",
    channels_last=False,
    order="ncko",
):
    """In extended precision, or for unweighted integers in Python's own."""
    rank = patches.ndim // 2 - 1
    patches = patches.transpose(np.argsort(permutation(order, rank)))
    kernel, pixels = list(patches.shape[2 : 2 + rank]), math.prod(size)
    where, table = _readings(size, kernel, stride, padding, dilation, reduce, weights, pad_mode)
    where, table = where.ravel(), table.ravel()
    exact = patches.dtype.kind in "biu" and weights is None
    terms = patches.reshape(*patches.shape[:2], table.size)
    terms = terms.astype(object) * 1 if exact else np.where(table == 0, 0, wide(terms)) * table
    total = _sum_at(where, terms, pixels + 1)
    if reduce == "mean" and exact:
        count = np.maximum(np.bincount(where, None, pixels + 1), 1).astype(object)
        floor, twice = total // count, total % count * 2
        total = floor + ((twice > count) | ((twice == count) & (floor % 2 == 1)))
    total = total[..., :pixels].reshape(*patches.shape[:2], *size)
    return np.moveaxis(total, 1, -1) if channels_last else total


def combine_grad(
    dy,
    kernel,
    stride=1,
    padding=0,
    dilation=1,
    reduce="sum",
    weights=None,
    pad_mode="zeros",
    channels_last=False,
    order="ncko",
):
    dy = np.moveaxis(dy, -1, 1) if channels_last else dy
    where, table = _readings(dy.shape[2:], kernel, stride, padding, dilation, reduce, weights, pad_mode)
    return (np.where(table == 0, 0, _grouped(dy, 1)[:, 0][..., where]) * table).transpose(
        permutation(order, len(kernel))
    )


def _readings(size, kernel, stride, padding, dilation, reduce, weights, pad_mode):
    """For each (*tap, *window): the flat pixel that it adds to, or one past the end; and the factor that it takes."""
    pixels, mode = math.prod(size), "zeros" if reduce == "mean" else pad_mode
    where = extract(np.arange(pixels).reshape(1, 1, *size), kernel, stride, padding, dilation, mode, pixels)[0, 0]
    table = np.broadcast_to(window_weights(weights, kernel).reshape([*kernel] + [1] * len(size)), where.shape)
    if reduce == "mean":
        table = np.where(_sum_at(where.ravel(), table.ravel(), pixels + 1)[where] == 0, 1, table)
        table = table / _sum_at(where.ravel(), table.ravel(), pixels + 1)[where]
    return where, table


def wide(x):
    return x.astype(complex if x.dtype.kind == "c" else float)


def _sum_at(where, terms, length):
    """Along the last axis, add up the terms that have one place."""
    order = np.argsort(where, kind="stable")
    places, starts = np.unique(where[order], return_index=True)
    extended = {"f": np.longdouble, "c": np.clongdouble}.get(terms.dtype.kind, object)
    total = np.zeros((*terms.shape[:-1], length), terms.dtype)
    total[..., places] = np.add.reduceat(terms[..., order], starts, -1, extended)
    return total


def _terms(shape, shifts, kernel_size, stride, padding, dilation):
    """For each shift: its index, and for each (tap, *window) the flat positions in a and in b. Outside is one past the
    end."""
    size = shape[2:]
    kernel, stride, dilation, pads, counts = geometry(size, kernel_size, stride, padding, dilation)
    taps = taps_of_windows(kernel, stride, dilation, counts)

    def positions(shift):
        grids = np.broadcast_arrays(*(line - p[0] + h for line, p, h in zip(taps, pads, shift)))
        inside = np.all([(grid >= 0) & (grid < n) for grid, n in zip(grids, size)], axis=0)
        return np.where(inside, np.ravel_multi_index(grids, size, mode="clip"), math.prod(size)).reshape(-1, *counts)

    unshifted = positions([0] * len(size))
    for index, shift in zip(np.ndindex(*map(len, shifts)), itertools.product(*shifts)):
        yield index, unshifted, positions(shift)


def _grouped(x, groups):
    """(N, G, C/G, pixels + 1), where the last pixel is the zero outside."""
    flat = wide(x).reshape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    return np.pad(flat, [(0, 0)] * 3 + [(0, 1)])


def cost_volume(
    a, b, shifts, kernel_size=1, stride=1, padding=0, dilation=1, groups=1, metric="dot", normalize=False, fill=None
):
    first, second, planes = _grouped(a, groups), _grouped(b, groups), []
    for _, p, q in _terms(a.shape, shifts, kernel_size, stride, padding, dilation):
        u, v = first[..., p], second[..., q]
        plane = (u * v if metric == "dot" else abs(u - v)).sum((2, 3), np.longdouble).astype(float)
        plane = plane / (len(p) * first.shape[2]) if normalize else plane
        planes.append(plane if fill is None else np.where(np.all(q == first.shape[-1] - 1, 0), fill, plane))
    return np.stack(planes, 2).reshape(a.shape[0], groups, *map(len, shifts), *planes[0].shape[2:])


def cost_volume_grad(
    dy, a, b, shifts, kernel_size=1, stride=1, padding=0, dilation=1, groups=1, metric="dot", normalize=False, fill=None
):
    first, second = _grouped(a, groups), _grouped(b, groups)
    da, db = np.zeros_like(first), np.zeros_like(second)
    for index, p, q in _terms(a.shape, shifts, kernel_size, stride, padding, dilation):
        g = wide(dy[:, :, None, None, *index]) / (len(p) * first.shape[2] if normalize else 1)
        if fill is not None:
            g = np.where(np.all(q == first.shape[-1] - 1, 0), 0, g)
        u, v = first[..., p], second[..., q]
        slope = np.where(u > v, g, np.where(u < v, -g, 0))
        for total, where, terms in (
            (da, p, g * v if metric == "dot" else slope),
            (db, q, g * u if metric == "dot" else -slope),
        ):
            total += _sum_at(where.ravel(), terms.reshape(*total.shape[:3], where.size), total.shape[3])
    return da[..., :-1].reshape(a.shape), db[..., :-1].reshape(a.shape)


def aggregate(weights, values, shifts):
    return cost_volume_grad(weights, values, values, shifts, groups=weights.shape[1])[0]


def blend(canvas, tiles, shares, origin, stride, channels_last, reduce):
    """`tiles` are one row, and `shares` a table for each, or else a line along each axis."""
    rank = len(origin)
    canvas, tiles = canvas[0].copy() if reduce == "pick" else wide(canvas[0]), tiles.reshape(tiles.shape[rank:])
    target, tiles = (np.moveaxis(canvas, -1, 0), np.moveaxis(tiles, -1, 1)) if channels_last else (canvas, tiles)
    for i, tile in enumerate(tiles):
        factors = [wide(each) for each in (*shares[:-1], shares[-1].reshape(len(tiles), -1)[i])]
        share = functools.reduce(np.multiply.outer, factors).reshape(tile.shape[1:])
        starts = [*origin[:-1], origin[-1] + i * stride]
        place = target[:, *(slice(at, at + n) for at, n in zip(starts, share.shape))]
        place[...] = (
            np.where(share > 0, tile, place)
            if reduce == "pick"
            else place + np.where(share == 0, 0, wide(tile)) * share
        )
    return canvas[None]
