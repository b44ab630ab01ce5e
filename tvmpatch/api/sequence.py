"""Paddle's im2sequence: an image's windows as the rows of a sequence."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.geometry import positive, slide
from ..core.plan import PLANNERS, Plan, Shape, Spec, explaining
from ..frontends import arrays
from ..frontends.libraries import Array, is_jax, is_tensor
from ..ops.ragged import Crop
from . import array_ops, checks
from .checks import Ints, Padding
from .function import AdjointOf, public
from .keywords import with_synonyms
from .patches import adjoint, flat, windows_of


@public("x", label="im2sequence")
def sequence_rows(x: Spec, kernels: Ints, strides: Ints = 1, paddings: Padding = 0) -> Plan:
    checks.axes("x", x, 4)
    op = windows_of(x, "nock", kernels=kernels, strides=strides, paddings=checks.by_side(paddings), dilation=1)
    return Plan.of(op, ("x",), flat(op, "no", "ck"))


@public("d_rows", label="im2sequence_grad", form=AdjointOf("sequence_rows", "input_shape"))
def sequence_rows_grad(
    d_rows: Spec, input_shape: Sequence[int], kernels: Ints, strides: Ints = 1, paddings: Padding = 0
) -> Plan:
    shape = checks.shape("input_shape", input_shape, 4)
    forward = PLANNERS["sequence_rows"].function(Spec(shape, d_rows.dtype), kernels, strides, paddings)
    return adjoint(forward.op, "d_rows", d_rows, forward.shape, shape)


@public("x", "crops", "owners", label="im2sequence", listed=False)
def ragged_rows(x: Spec, crops: Spec, owners: Spec, kernels: Ints, strides: Ints, paddings: Padding) -> Plan:
    canvas = PLANNERS["sequence_rows"].function(x, kernels, strides, paddings)
    steady = not isinstance(paddings, str) or paddings.lower() != "same"
    op = canvas.op.become("ragged_extract", rows=owners.shape[0], steady=steady)
    return Plan.of(op, ("x", "crops", "owners"), (op.rows, canvas.shape[1]))


@public("d_rows", "crops", "owners", label="im2sequence_grad", listed=False)
def ragged_rows_grad(
    d_rows: Spec, crops: Spec, owners: Spec, input_shape: Shape, kernels: Ints, strides: Ints, paddings: Padding
) -> Plan:
    forward = PLANNERS["ragged_rows"].function(
        Spec(input_shape, d_rows.dtype), crops, owners, kernels, strides, paddings
    )
    checks.shaped("d_rows", d_rows, forward.shape)
    return Plan.of(forward.op.become("ragged_combine"), ("d_rows", "crops", "owners"))


@with_synonyms
def im2sequence(
    x: Array,
    kernels: Ints,
    strides: Ints = 1,
    paddings: Padding = 0,
    *,
    real_sizes: Any = None,
    out_stride: Ints = 1,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """`(N, C, H, W)` to rows `(N*OH*OW, C*KH*KW)`, and the `N + 1` offsets at which each image's rows start.

    With `real_sizes`, image `i` is first cropped to `ceil(real_sizes[i] / out_stride)`.
    """
    with explaining("im2sequence"):
        x, spec = _adopted("x", x)
    if real_sizes is None:
        rows = sequence_rows(x, kernels, strides, paddings, out=out)
        batch = x.shape[0]
        images = x.new_ones(batch + 1, dtype=int).cumsum(0) - 1 if is_tensor(x) else np.arange(batch + 1)
        return rows, _beside(images, rows) * (rows.shape[0] // (positive(batch - 1) + 1))
    with explaining("im2sequence"):
        *tables, offsets = ragged_tables(spec, x, real_sizes, out_stride, kernels, strides, paddings)
    return ragged_rows(x, *tables, kernels, strides, paddings, out=out), offsets


@with_synonyms
def im2sequence_grad(
    d_rows: Array,
    input_shape: Sequence[int],
    kernels: Ints,
    strides: Ints = 1,
    paddings: Padding = 0,
    *,
    real_sizes: Any = None,
    out_stride: Ints = 1,
    out: Array | None = None,
) -> Array:
    """The adjoint of `im2sequence`, of shape `input_shape`."""
    if real_sizes is None:
        return sequence_rows_grad(d_rows, input_shape, kernels, strides, paddings, out=out)
    with explaining("im2sequence_grad"):
        d_rows, spec = _adopted("d_rows", d_rows)
        image = Spec(checks.shape("input_shape", input_shape, 4), spec.dtype)
        *tables, _ = ragged_tables(image, d_rows, real_sizes, out_stride, kernels, strides, paddings)
    return ragged_rows_grad(d_rows, *tables, image.shape, kernels, strides, paddings, out=out)


def _adopted(name: str, x: Array) -> tuple[Array, Spec]:
    if is_jax(x):
        return x, Spec(x.shape, x.dtype.name)
    frontend, x = arrays.adopt(name, x)
    return x, Spec(tuple(x.shape), frontend.dtype(x))


def _beside(offsets: Array, rows: Array) -> Array:
    return sys.modules["jax"].numpy.asarray(offsets) if is_jax(rows) else offsets


def ragged_tables(
    image: Spec, like: Array, real_sizes: Any, out_stride: Ints, kernels: Ints, strides: Ints, paddings: Padding
) -> list[Array]:
    """The ragged operators' tables, on the device of `like`, and then the offset of each image's rows."""
    if is_tensor(like) and not arrays.torch_frontend().follows_python(real_sizes):
        raise TypeError("real_sizes would be frozen by this trace or export; give a list, for fixed sizes")
    image = Spec(tuple(int(dim) if is_tensor(dim) else dim for dim in image.shape), image.dtype)
    canvas: Any = PLANNERS["sequence_rows"].function(image, kernels, strides, paddings).op
    sizes = real_sizes.tolist() if hasattr(real_sizes, "tolist") else real_sizes
    if (
        not checks.is_sequence(sizes)
        or len(sizes) != canvas.batch
        or not all(checks.is_sequence(s) and len(s) == 2 for s in sizes)
    ):
        raise ValueError(f"real_sizes must hold a (height, width) for each of the {canvas.batch} images, got {sizes!r}")
    steps = checks.integers("out_stride", out_stride, 2)
    pads = checks.paddings("paddings", checks.by_side(paddings), 2)
    crops, offsets = [], [0]
    for i, size in enumerate(sizes):
        whole = [int(n) if isinstance(n, float) and n.is_integer() else n for n in size]  # Paddle keeps them as floats.
        size = tuple(-(-n // step) for n, step in zip(checks.integers("real_sizes", whole, 2), steps))
        if size[0] > image.shape[2] or size[1] > image.shape[3]:
            raise ValueError(f"real_sizes[{i}] / out_stride must fit in the size {image.shape[2:]}, got {size}")
        down, across = (slide(n, axis.kernel, axis.stride, 1, pad) for n, axis, pad in zip(size, canvas.axes, pads))
        if down.windows < 1 or across.windows < 1:  # The planner says why.
            PLANNERS["sequence_rows"].function(Spec((1, 1, *size), image.dtype), kernels, strides, paddings)
        crops.append(
            Crop(offsets[-1], down.size, across.size, down.windows, across.windows, down.before, across.before)
        )
        offsets.append(offsets[-1] + down.windows * across.windows)
    if is_tensor(like):
        table, starts = (arrays.torch_frontend().constant(each, "int64", like) for each in (crops, offsets))
        owners = starts.new_zeros(offsets[-1]).index_fill(0, starts[1:-1], 1).cumsum(0)
        return [table.view(-1, len(Crop._fields)), owners, starts]
    table = np.array(crops, np.int64).reshape(-1, len(Crop._fields))
    starts = np.array(offsets, np.int64)
    tables = table, np.arange(len(crops)).repeat(np.diff(starts))
    if array_ops.backend_of(like).has_streams:
        return [*(arrays.frontend_of(like).uploaded(each, like) for each in tables), starts]
    return [*tables, _beside(starts, like)]
