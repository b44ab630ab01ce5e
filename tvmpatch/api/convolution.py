"""Deformable convolution: in one kernel, or as columns and a matrix product."""

import functools
import math
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from ..core.plan import NEEDED, PLANNERS, Plan, Spec, explaining, remembered_plan
from ..frontends.libraries import Array
from . import array_ops, checks, products
from .checks import Ints
from .columns import ColumnsForm, columns_of_rows, deformable_unfold
from .function import public
from .keywords import with_synonyms

SMALL_COLUMNS = 2**26  # Fewer bytes are not worth the calls that more pieces would take.


class _ConvolutionForm(ColumnsForm):
    extra = MappingProxyType(
        {**ColumnsForm.extra, "kernel_size": NEEDED, "out_channels": NEEDED, "groups": 1, "biased": False}
    )

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        inputs, options = ColumnsForm().arguments(names, image, options)
        filters = checks.integer("out_channels", options.pop("out_channels"))
        kernel = options.pop("kernel_size")
        depth = checks.per_group(image.shape[1], checks.integer("groups", options.pop("groups", 1)))
        inputs["weight"] = Spec((filters, depth, *checks.integers("kernel_size", kernel, 2)), image.dtype)
        if checks.flag("biased", options.pop("biased", False)):
            inputs["bias"] = Spec((filters,), image.dtype)
        return inputs, options

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        filters = {"out_channels": op.filter_groups * op.filters, "groups": op.filter_groups, "biased": op.biased}
        return super().fields(options, op) | {"kernel_size": [kernel for kernel, *_ in op.window]} | filters


@public(
    "input",
    "offset",
    "weight",
    tables=("bias", "mask"),
    positions=("offset",),
    label="deform_conv2d",
    form=_ConvolutionForm(),
)
def convolution_at_once(
    input: Spec,
    offset: Spec,
    weight: Spec,
    *,
    bias: Any = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Any = None,
) -> Plan:
    """torchvision's deformable convolution. Each tap moves by its `offset` in pixels, and is scaled by its `mask`."""
    checks.floats(input=input, weight=weight)
    checks.axes("weight", weight, 4)
    filters, _, *kernel = (checks.fixed("the weight's size", extent) for extent in weight.shape)
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    columns = PLANNERS["deformable_unfold"].function(input, offset, kernel, mask=mask, **window)
    groups = _groups(input.shape[1], weight.shape)
    if bias is not None and not isinstance(bias, Spec):
        raise TypeError(f"bias must be an array, got {bias!r}")
    if bias is not None:
        checks.shaped("bias", bias, (filters,), "for the other arguments")
    op = columns.op.become(
        "deformable_convolution", filter_groups=groups, filters=filters // groups, biased=bias is not None
    )
    operands = *columns.operands, "weight", *(["bias"] if op.biased else [])
    return Plan.of(op, operands, (op.batch, filters, *offset.shape[2:]))


def _groups(channels: Any, weight: tuple[Any, ...]) -> int:
    filters, depth = int(weight[0]), int(weight[1])
    if not depth or channels % depth or filters % (int(channels) // depth):
        raise ValueError(f"weight, of shape {tuple(weight)}, does not divide the {channels} channels in groups")
    return int(channels) // depth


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
    *,
    out: Array | None = None,
) -> Array:
    """torchvision's: a convolution whose taps move by `offset` `(N, G*KH*KW*2, OH, OW)`, y before x, and are multiplied
    by `mask` `(N, G*KH*KW, OH, OW)`. The weight's shape gives the convolution's groups."""
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    given = [each for each in (input, offset, weight, bias, mask) if each is not None]
    is_one_operator = array_ops.need_only_a_cpu_kernel(*given) or array_ops.goes_to_onnx(input)
    if is_one_operator and 0 not in weight.shape:
        return convolution_at_once(input, offset, weight, bias=bias, mask=mask, **window, out=out)

    with explaining("deform_conv2d"):
        input, weight = array_ops.of_one_type(
            input=array_ops.adopted("input", input, 4), weight=array_ops.adopted("weight", weight, 4)
        )
        moved = [
            input,
            array_ops.adopted("offset", offset, 4),
            *([] if mask is None else [array_ops.adopted("mask", mask, 4)]),
        ]
        filters, depth, *kernel = [int(extent) for extent in weight.shape]
        groups = _groups(input.shape[1], tuple(weight.shape))
        matrices = weight.reshape(groups, filters // groups, depth * math.prod(kernel))
        result = _in_pieces(matrices, moved, {"kernel_size": kernel, **window})
        result = result.reshape(input.shape[0], filters, *moved[1].shape[2:])
        if bias is not None:
            result = result + array_ops.typed(array_ops.shaped("bias", bias, filters), result.dtype)[:, None, None]
        return result if out is None else array_ops.copied_into(out, result, given)


def _in_pieces(matrices: Array, moved: list[Array], window: dict[str, Any]) -> Array:
    """The product of the weight's `matrices` with the columns of the input, its offsets and perhaps its mask.

    Large columns are made in pieces, each no larger than half the arguments and the result together. In a graph, that
    is left to its compiler."""
    input, offset, *_ = moved
    groups, filters, terms = matrices.shape

    def whole(input: Array, offset: Array, mask: Array) -> Array:
        return deformable_unfold(input, offset, mask=mask, **window)

    if not array_ops.are_plain(matrices, *moved):
        return _product(matrices, whole, moved, recomputes=False)
    batch, _, height, width = offset.shape
    row_bytes = groups * terms * width * input.dtype.itemsize
    result_bytes = batch * groups * filters * height * width * input.dtype.itemsize
    room = max((sum(each.nbytes for each in (matrices, *moved)) + result_bytes) // 2, SMALL_COLUMNS)
    if batch * height * row_bytes <= room:
        return _product(matrices, whole, moved, recomputes=False)

    # The pieces take the shapes for granted, so this checks them.
    remembered_plan("deformable_unfold", dict(zip(("input", "offset", "mask"), map(array_ops.spec, moved))), window)
    images = _even(batch, room // (height * row_bytes))
    rows = _even(height, room // row_bytes)
    results = []
    for input, *by_row in zip(*(array_ops.split(each, images, 0) for each in moved)):
        pieces = []
        for number, piece in enumerate(zip(*(array_ops.split(each, rows, 2) for each in by_row))):
            part = functools.partial(columns_of_rows, first_row=number * rows, window=list(window.values()))
            pieces.append(_product(matrices, part, [input, *piece], recomputes=True))
        results.append(array_ops.joined(pieces, 3))
    return array_ops.joined(results, 0)


def _product(matrices: Array, unfold: Callable[..., Array], moved: list[Array], recomputes: bool) -> Array:
    """The weight's matrices times the columns, as `(N, groups, filters, windows)`."""
    groups, filters, terms = matrices.shape
    batch, _, height, width = moved[1].shape
    # A library may copy the weight, or its gradient, for each image. Where the columns are smaller, they are copied
    # instead, into those of one wide image.
    is_one_image = array_ops.are_fixed(matrices, batch, height, width) and batch > 1 and filters > height * width

    def columns(input: Array, offset: Array, mask: Array = None) -> Array:
        found = unfold(input, offset, mask=mask).reshape(batch, groups, terms, height * width)
        return array_ops.permuted(found, 1, 2, 0, 3).reshape(1, groups, terms, -1) if is_one_image else found

    if recomputes:
        result = array_ops.recomputed_product(matrices, columns, *moved)
    else:
        result = products.by_filters(matrices, columns(*moved))
    if is_one_image:
        return array_ops.dense(array_ops.permuted(result.reshape(groups, filters, batch, height * width), 2, 0, 1, 3))
    return result


def _even(count: int, most: int) -> int:
    """The size of as few pieces of at most that size as can be, all nearly alike."""
    return -(-count // -(-count // max(most, 1)))
