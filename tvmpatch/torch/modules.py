"""The functions as `nn.Module`s, with the constructor arguments of the upstream modules."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..api import checks, convolution, correlation, operators, patches, sequence
from ..api.checks import Ints, Padding


class Unfold(nn.Unfold):
    """`torch.nn.Unfold`."""

    def forward(self, input: Tensor) -> Tensor:
        return patches.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(nn.Fold):
    """`torch.nn.Fold`."""

    def forward(self, input: Tensor) -> Tensor:
        return patches.fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)


class _Layer(nn.Module):
    _shown: tuple[str, ...]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)


class SlidingWindow(_Layer):
    """MegEngine's `SlidingWindow`."""

    _shown = "kernel_size", "padding", "stride", "dilation"

    def __init__(self, kernel_size: Ints, padding: Padding = 0, stride: Ints = 1, dilation: Ints = 1) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.padding = padding
        self.stride = stride
        self.dilation = dilation

    def forward(self, inp: Tensor) -> Tensor:
        return patches.sliding_window(inp, self.kernel_size, self.padding, self.stride, self.dilation)


class SlidingWindowTranspose(_Layer):
    """MegEngine's `SlidingWindowTranspose`."""

    _shown = "output_size", "kernel_size", "padding", "stride", "dilation"

    def __init__(
        self, output_size: Ints, kernel_size: Ints, padding: Padding = 0, stride: Ints = 1, dilation: Ints = 1
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.kernel_size = kernel_size
        self.padding = padding
        self.stride = stride
        self.dilation = dilation

    def forward(self, inp: Tensor) -> Tensor:
        window = self.kernel_size, self.padding, self.stride, self.dilation
        return patches.sliding_window_transpose(inp, self.output_size, *window)


class Im2Sequence(_Layer):
    """Paddle's `im2sequence`. It returns `(rows, lod)`, and takes the images' real sizes as a second input."""

    _shown = "kernels", "strides", "paddings", "out_stride"

    def __init__(self, kernels: Ints, strides: Ints = 1, paddings: Padding = 0, out_stride: Ints = 1) -> None:
        super().__init__()
        self.kernels = kernels
        self.strides = strides
        self.paddings = paddings
        self.out_stride = out_stride

    def forward(self, x: Tensor, real_sizes: Any = None) -> tuple[Tensor, Tensor]:
        window = self.kernels, self.strides, self.paddings
        return sequence.im2sequence(x, *window, real_sizes=real_sizes, out_stride=self.out_stride)


class Correlation(_Layer):
    """`tvmpatch.correlation`, with its defaults: the layer of Caffe's FlowNet, of MXNet and of PWC-Net.
    `padding` and `is_multiply` are other names for two arguments."""

    _shown = (
        "pad_size",
        "kernel_size",
        "max_displacement",
        "stride1",
        "stride2",
        "corr_multiply",
        "padding",
        "is_multiply",
    )

    def __init__(
        self,
        pad_size: Ints = 0,
        kernel_size: int = 1,
        max_displacement: int = 1,
        stride1: int = 1,
        stride2: int = 1,
        corr_multiply: bool = True,
        *,
        padding: Ints | None = None,
        is_multiply: bool | None = None,
    ) -> None:
        super().__init__()
        self.pad_size = pad_size
        self.kernel_size = kernel_size
        self.max_displacement = max_displacement
        self.stride1 = stride1
        self.stride2 = stride2
        self.corr_multiply = corr_multiply
        self.padding = padding
        self.is_multiply = is_multiply

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        padding = self.pad_size if self.padding is None else self.padding
        multiply = self.corr_multiply if self.is_multiply is None else self.is_multiply
        window = self.kernel_size, self.max_displacement, self.stride1, self.stride2
        return correlation.correlation(input1, input2, *window, padding, multiply)


class FlowNet2Correlation(_Layer):
    """The `Correlation` of flownet2-pytorch. Its `stride2` is 2 by default, it multiplies whatever `corr_multiply`
    says, and it centres a larger kernel on the pixel where `Correlation`'s starts."""

    _shown = "pad_size", "kernel_size", "max_displacement", "stride1", "stride2", "corr_multiply"

    def __init__(
        self,
        pad_size: int = 0,
        kernel_size: int = 1,
        max_displacement: int = 0,
        stride1: int = 1,
        stride2: int = 2,
        corr_multiply: int = 1,
    ) -> None:
        super().__init__()
        self.pad_size = pad_size
        self.kernel_size = kernel_size
        self.max_displacement = max_displacement
        self.stride1 = stride1
        self.stride2 = stride2
        self.corr_multiply = corr_multiply

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        if self.kernel_size % 2 == 0:
            raise ValueError(f"FlowNet2Correlation: kernel_size must be odd, got {self.kernel_size}")
        margin = self.pad_size - self.max_displacement
        radius = self.kernel_size // 2
        reach = self.max_displacement // self.stride2 * self.stride2
        window = {
            "kernel_size": self.kernel_size,
            "stride": self.stride1,
            "padding": [(margin + radius, margin - radius)] * 2,
        }
        shifts = [range(-reach, reach + 1, self.stride2)] * 2
        return operators.cost_volume(input1, input2, shifts, normalize=True, **window).flatten(1, 3)


class SpatialCorrelationSampler(_Layer):
    """The spatial correlation sampler's module."""

    _shown = "kernel_size", "patch_size", "stride", "padding", "dilation", "dilation_patch"

    def __init__(
        self,
        kernel_size: Ints = 1,
        patch_size: Ints = 1,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        dilation_patch: Ints = 1,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.patch_size = patch_size
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.dilation_patch = dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        window = self.kernel_size, self.patch_size, self.stride, self.padding, self.dilation, self.dilation_patch
        return correlation.spatial_correlation_sample(input1, input2, *window)


class DeformConv2d(_Layer):
    """torchvision's, with the same state dict."""

    _shown = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if in_channels % checks.integer("groups", groups) or out_channels % groups:
            raise ValueError(f"groups must divide {in_channels} and {out_channels} channels, got {groups}")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.kernel_size = tuple(checks.integers("kernel_size", kernel_size, 2))
        self.stride = tuple(checks.integers("stride", stride, 2))
        self.padding = tuple(checks.integers("padding", padding, 2, 0))
        self.dilation = tuple(checks.integers("dilation", dilation, 2))
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return convolution.deform_conv2d(input, offset, self.weight, self.bias, *window, mask)
