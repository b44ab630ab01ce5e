"""`extract` and `combine` under the names, and in the layouts, that the frameworks give them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.geometry import Dim
from ..core.op import Op
from ..core.plan import Plan, Spec
from ..frontends.libraries import Array
from ..ops import Extract
from . import checks
from .checks import Ints, Padding
from .function import AdjointOf, public


def windows_of(x: Spec, order: str, channels_last: bool = False, **window: Any) -> Extract:
    batch, channels, size = checks.image("the image", x, channels_last)
    return Extract(x.dtype, batch, channels, checks.windows(size, **window), order, channels_last=channels_last)


def flat(op: Extract, *groups: str) -> tuple[Dim, ...]:
    """The patches' shape with each group of letters as one axis."""
    return tuple(op.volume(letters) for letters in groups)


def adjoint(forward: Op, name: str, patches: Spec, expected: Sequence[Dim], shape: Sequence[Dim]) -> Plan:
    checks.shaped(name, patches, expected)
    return Plan.of(forward.become("combine"), (name,), tuple(shape))


@public("inp")
def sliding_window(inp: Spec, kernel_size: Ints, padding: Padding = 0, stride: Ints = 1, dilation: Ints = 1) -> Plan:
    """MegEngine's: `(N, C, H, W)` to `(N, C, OH, OW, KH, KW)`."""
    op = windows_of(inp, "ncok", kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    return Plan.of(op, ("inp",))


@public("inp", form=AdjointOf("sliding_window", "output_size"))
def sliding_window_transpose(
    inp: Spec, output_size: Ints, kernel_size: Ints, padding: Padding = 0, stride: Ints = 1, dilation: Ints = 1
) -> Plan:
    """MegEngine's adjoint of `sliding_window`."""
    checks.axes("inp", inp, 4, 6, 8)
    image = Spec((*inp.shape[:2], *checks.sizes("output_size", output_size, len(inp.shape) // 2 - 1)), inp.dtype)
    op = windows_of(image, "ncok", kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    return adjoint(op, "inp", inp, op.output.shape, image.shape)


@dataclass
class SlidingWindow:
    """`sliding_window` with its parameters held."""

    kernel_size: Ints
    padding: Padding = 0
    stride: Ints = 1
    dilation: Ints = 1

    def __call__(self, inp: Array, *, out: Array | None = None) -> Array:
        return sliding_window(inp, self.kernel_size, self.padding, self.stride, self.dilation, out=out)


def _columns(name: str, image: Spec, patch_size: Ints, stride: Ints, dilation: Ints) -> Extract:
    if len(image.shape) < 3:
        raise ValueError(f"{name} must be (..., C, H, W), got {image.shape}")
    batched = image._replace(shape=(math.prod(image.shape[:-3]), *image.shape[-3:]))
    return windows_of(batched, "ckno", patch_size=patch_size, stride=stride, padding=0, dilation=dilation)


@public("image")
def unpack_patch2col(image: Spec, patch_size: Ints, stride: Ints = 1, dilation: Ints = 1) -> Plan:
    """mshadow's: `(..., C, H, W)` to `(C*KH*KW, N*OH*OW)`, where the leading axes form N."""
    op = _columns("image", image, patch_size, stride, dilation)
    return Plan.of(op, ("image",), flat(op, "ck", "no"))


@public("columns", form=AdjointOf("unpack_patch2col", "image_shape"))
def pack_col2patch(
    columns: Spec, image_shape: Sequence[int], patch_size: Ints, stride: Ints = 1, dilation: Ints = 1
) -> Plan:
    """mshadow's adjoint of `unpack_patch2col`, of shape `image_shape`."""
    shape = checks.shape("image_shape", image_shape)
    op = _columns("image_shape", Spec(shape, columns.dtype), patch_size, stride, dilation)
    return adjoint(op, "columns", columns, flat(op, "ck", "no"), shape)


@public("images")
def extract_image_patches(
    images: Spec, ksizes: Ints, strides: Ints = 1, rates: Ints = 1, padding: Padding = "VALID"
) -> Plan:
    """TensorFlow's: `(N, H, W, C)` to `(N, OH, OW, KH*KW*C)`, and likewise for volumes."""

    def spatial(name: str, value: Any) -> Any:
        if not checks.is_sequence(value) or len(value) != len(images.shape):
            return value
        if value[0] != 1 or value[-1] != 1:
            raise ValueError(f"{name} must be 1 on the batch and channel axes, got {value!r}")
        return value[1:-1]

    ksizes = spatial("ksizes", ksizes)
    strides = spatial("strides", strides)
    rates = spatial("rates", rates)
    op = windows_of(images, "nokc", True, ksizes=ksizes, strides=strides, padding=padding, rates=rates)
    return Plan.of(op, ("images",), (*op.layout("no").values(), *flat(op, "kc")))


@public("input")
def unfold(
    input: Spec,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Padding = 0,
    stride: Ints = 1,
    *,
    pad_mode: str = "zeros",
) -> Plan:
    """PyTorch's, for 1 to 3 spatial axes: `(N, C, *size)` to `(N, C*prod(kernel), L)`. N may be left out."""
    if checks.is_sequence(kernel_size):
        rank = len(kernel_size)  # type: ignore[arg-type]
    else:
        rank = 3 if len(input.shape) == 5 else 2
    checks.axes("input", input, rank + 1, rank + 2)
    unbatched = len(input.shape) == rank + 1
    image = input._replace(shape=(1, *input.shape)) if unbatched else input
    op = windows_of(image, "ncko", kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    op = op.replace(pad_mode=checks.mode_for(padding, rank, pad_mode))
    shape = flat(op, "n", "ck", "o")
    return Plan.of(op, ("input",), shape[1:] if unbatched else shape)


@public("input", form=AdjointOf("unfold", "output_size"))
def fold(
    input: Spec,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Padding = 0,
    stride: Ints = 1,
    *,
    reduce: str = "sum",
) -> Plan:
    """PyTorch's adjoint of `unfold`; with `reduce="mean"`, its inverse."""
    given: list[Any] = [value for value in (output_size, kernel_size) if checks.is_sequence(value)]
    rank = len(given[0]) if given else 2
    checks.axes("input", input, 2, 3)
    unbatched = len(input.shape) == 2
    taps = math.prod(checks.integers("kernel_size", kernel_size, rank))
    if input.shape[-2] % taps:
        raise ValueError(
            f"input must have a multiple of kernel_size's {taps} taps on axis -2, got the shape {input.shape}"
        )
    shape = (
        1 if unbatched else input.shape[0],
        input.shape[-2] // taps,
        *checks.sizes("output_size", output_size, rank),
    )
    op = windows_of(
        Spec(shape, input.dtype), "ncko", kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation
    )
    op = op.replace(reduce=checks.word("reduce", reduce, ("sum", "mean")))
    return adjoint(op, "input", input, flat(op, "n", "ck", "o")[unbatched:], shape[unbatched:])
