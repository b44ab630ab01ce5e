"""Paddle's im2sequence: an image's windows as the rows of a sequence. Each real size takes a call."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dtypes import sum_type
from ..core.plan import PLANNERS, Plan, Spec, explaining, plan
from ..frontends import arrays
from ..frontends.base import Array
from . import checks
from .checks import Ints, Padding
from .function import AdjointOf, public
from .keywords import with_synonyms
from .patches import adjoint, flat, windows_of


@public("x", label="im2sequence")
def sequence_rows(x: Spec, kernels: Ints, strides: Ints = 1, paddings: Padding = 0) -> Plan:
    checks.axes("x", x, 4)
    w = windows_of(x, "nock", kernels=kernels, strides=strides, paddings=checks.by_side(paddings), dilation=1)
    return Plan.of(w, ("x",), flat(w, "no", "ck"))


@public("d_rows", label="im2sequence_grad", form=AdjointOf("sequence_rows", "input_shape"))
def sequence_rows_grad(
    d_rows: Spec, input_shape: Sequence[int], kernels: Ints, strides: Ints = 1, paddings: Padding = 0
) -> Plan:
    shape = checks.shape("input_shape", input_shape, 4)
    forward = PLANNERS["sequence_rows"].function(Spec(shape, d_rows.dtype), kernels, strides, paddings)
    return adjoint(forward.op, "d_rows", d_rows, forward.shape, shape)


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
        library, x = arrays.adopt("x", x)
    if real_sizes is None:
        rows, batch = sequence_rows(x, kernels, strides, paddings, out=out), x.shape[0]
        images = x.new_ones(batch + 1, dtype=int).cumsum(0) - 1 if arrays.is_tensor(x) else np.arange(batch + 1)
        return rows, images * (rows.shape[0] // batch if batch else 0)
    with explaining("im2sequence"):
        crops, offsets, width = _ragged(
            Spec(tuple(x.shape), library.dtype(x)), real_sizes, out_stride, kernels, strides, paddings
        )
        rows = arrays.result(library, (offsets[-1], width), library.dtype(x), [x], out)
    for i, crop in enumerate(crops):
        rows[offsets[i] : offsets[i + 1]] = sequence_rows(x[crop], kernels, strides, paddings)
    return rows, x.new_tensor(offsets, dtype=int) if arrays.is_tensor(x) else np.array(offsets, np.int64)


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
        library, d_rows = arrays.adopt("d_rows", d_rows)
        image = Spec(checks.shape("input_shape", input_shape, 4), library.dtype(d_rows))
        crops, offsets, width = _ragged(image, real_sizes, out_stride, kernels, strides, paddings)
        checks.shaped("d_rows", Spec(tuple(d_rows.shape), image.dtype), (offsets[-1], width))
        result = arrays.result(library, image.shape, sum_type(image.dtype), [d_rows], out)
    result[...] = 0
    for i, crop in enumerate(crops):
        part = d_rows[offsets[i] : offsets[i + 1]]
        result[crop] = sequence_rows_grad(part, result[crop].shape, kernels, strides, paddings)
    return result


def _ragged(image: Spec, real_sizes: Any, out_stride: Ints, *window: Any) -> tuple[list[Any], list[int], int]:
    """Each image's crop, the offsets of the rows, and their width."""
    checks.axes("x", image, 4)
    batch, channels, *canvas = image.shape
    sizes = real_sizes.tolist() if hasattr(real_sizes, "tolist") else real_sizes
    if (
        not checks.is_sequence(sizes)
        or len(sizes) != batch
        or not all(checks.is_sequence(s) and len(s) == 2 for s in sizes)
    ):
        raise ValueError(f"real_sizes must hold a (height, width) for each of the {batch} images, got {sizes!r}")
    options, steps = dict(zip(("kernels", "strides", "paddings"), window)), checks.integers("out_stride", out_stride, 2)
    crops, counts = [], []
    for i, size in enumerate(sizes):
        whole = [int(n) if isinstance(n, float) and n.is_integer() else n for n in size]  # Paddle keeps them as floats
        height, width = (-(-n // step) for n, step in zip(checks.integers("real_sizes", whole, 2), steps))
        if height > canvas[0] or width > canvas[1]:
            raise ValueError(
                f"real_sizes[{i}] / out_stride must fit in the size {tuple(canvas)}, got {(height, width)}"
            )
        crops.append((slice(i, i + 1), slice(None), slice(height), slice(width)))
        counts.append(plan("sequence_rows", {"x": Spec((1, channels, height, width), image.dtype)}, options).shape[0])
    return crops, [0, *itertools.accumulate(counts)], plan("sequence_rows", {"x": image}, options).shape[1]
