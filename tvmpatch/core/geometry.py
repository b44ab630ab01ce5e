"""Window arithmetic along one axis."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

# A size is an int, or a symbol with an int's arithmetic: PyTorch's, TVM's or a `Formula`. In a kernel it may be None,
# which makes it dynamic: the kernel then takes it as an argument.
Dim = Any


class Axis(NamedTuple):
    """Tap `t` of window `o` reads `o*stride - before + t*dilation`; shift `s` adds `first + s*step` to that."""

    size: Dim
    windows: Dim
    before: Dim = 0
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    shifts: int = 1
    first: int = 0
    step: int = 1

    @property
    def extent(self) -> int:
        """The distance that one window spans."""
        return self.dilation * (self.kernel - 1) + 1

    @property
    def span(self) -> Dim:
        """The distance that all the windows span."""
        return (self.windows - 1) * self.stride + self.extent

    @property
    def taps_per_phase(self) -> int:
        """The most taps that can read one position."""
        return -(-self.kernel * math.gcd(self.stride, self.dilation) // self.stride)


def kind_of(axis: str) -> str:
    """An axis's name is a letter for its kind, and a number if it is spatial. `op.Buffer` lists the kinds."""
    return axis.rstrip("012")


def of_kind(axes: Iterable[str], *kinds: str) -> list[str]:
    return [axis for axis in axes if kind_of(axis) in kinds]


def slide(size: Dim, kernel: int, stride: int, dilation: int, padding: str | tuple[int, int]) -> Axis:
    """Lay windows along an axis. `padding` is a (before, after) pair, "same" or "cover"."""
    extent = dilation * (kernel - 1) + 1
    if padding == "same":
        windows = (size - 1) // stride + 1
        total = (windows - 1) * stride + extent - size
        if stride == 1:
            total = extent - 1
        elif extent < stride:
            total = positive(total)
        # The division is exact, as PyTorch's ONNX exporter truncates a symbol's quotient.
        before = (total - total % 2) // 2
    elif padding == "cover":
        windows = (positive(size - extent) + stride - 1) // stride + 1
        before = 0
    else:
        before = int(padding[0])
        windows = (size + (before + int(padding[1]) - extent)) // stride + 1
    return Axis(size, windows, before, kernel, stride, dilation)


def positive(value: Dim) -> Dim:
    """`max(value, 0)` with no comparison, which a symbol could not answer."""
    if type(value).__name__ == "SymInt":  # PyTorch's symbol, whose solver fails on a quotient of the form below.
        return value.__sym_max__(0)
    return (value + abs(value)) // 2
