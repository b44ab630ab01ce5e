"""The fields of the operators that lay windows over one image."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable
from typing import ClassVar, Self

import numpy as np

from ...core.geometry import Axis, Dim, kind_of
from ...core.op import Buffer, Op

SIZE_HINTS = 32, 64


def _made_dynamic(axis: Axis) -> Axis:
    few = axis.kernel >= 32 and axis.windows <= 4  # Then their number shapes the kernel, and seldom changes.
    return axis._replace(size=None, windows=axis.windows if few else None)


class Windowed(Op):
    sizes: ClassVar[tuple[str, ...]] = "batch", "channels", "axes"
    fixed = ("channels",)

    channels: Dim
    axes: tuple[Axis, ...]
    channels_last: bool = dataclasses.field(default=False, kw_only=True)
    # In a kernel with dynamic sizes: the side of a square that held the first few images, if that is small.
    size_hint: int | None = dataclasses.field(default=None, kw_only=True)

    def along(self, letter: str) -> dict[str, Dim]:
        """The extents of one family of spatial axes: "x", "o", "k" or "s"."""
        field = {"x": "size", "o": "windows", "k": "kernel", "s": "shifts"}[letter]
        return {f"{letter}{i}": getattr(axis, field) for i, axis in enumerate(self.axes)}

    def layout(self, letters: str) -> dict[str, Dim]:
        """Named axes in the order of `letters`, such as "ncx" or "nokc"."""
        single = {"n": "batch", "c": "channels", "g": "groups"}
        groups = [{each: getattr(self, single[each])} if each in single else self.along(each) for each in letters]
        return {name: extent for group in groups for name, extent in group.items()}

    def volume(self, letters: str) -> Dim:
        """The product of those axes' extents."""
        return math.prod(list(self.layout(letters).values()))  # torch.compile cannot follow a dictionary's view.

    @property
    def image(self) -> dict[str, Dim]:
        return self.layout("nxc" if self.channels_last else "ncx")

    @property
    def layouts(self) -> Iterable[Self]:
        return [self.replace(channels_last=not self.channels_last)]

    @property
    def extents(self) -> tuple[Dim, ...]:
        return tuple(self.layout("cx").values())

    @property
    def reach(self) -> Dim:
        # This leaves room for a tile that overshoots.
        strides = 1024 * max(axis.stride * axis.dilation for axis in self.axes)
        return sum(abs(a.before) + a.span + abs(a.first) + abs(a.step) * a.shifts for a in self.axes) + strides

    @property
    def generic(self) -> Self:
        """The padding before the image stays fixed."""
        return self.exact.replace(axes=tuple(axis._replace(size=None, windows=None) for axis in self.axes))

    def generalised(self, others: Collection[Self]) -> Self:
        axes = []
        for i, axis in enumerate(self.axes):
            if any(other.axes[i] != axis for other in others):
                steady = all(other.axes[i].before == axis.before for other in others)
                axis = _made_dynamic(axis) if steady else _made_dynamic(axis)._replace(before=None)
            axes.append(axis)
        side = max(size for other in others for size in other.along("x").values()) ** (1 if len(axes) > 1 else 0.5)
        return self.exact.replace(axes=tuple(axes), size_hint=next((n for n in SIZE_HINTS if side <= 0.75 * n), None))

    @property
    def generalisations(self) -> list[Self]:
        choices = [(axis, _made_dynamic(axis), _made_dynamic(axis)._replace(before=None)) for axis in self.axes]
        freed = [axes for axes in itertools.product(*choices) if axes != self.axes]
        return [
            self.exact.replace(axes=axes, size_hint=size_hint) for axes in freed for size_hint in (None, *SIZE_HINTS)
        ]

    def check_fields(self) -> None:
        super().check_fields()
        whole = all(type(value) is int and abs(value) <= 2**48 for axis in self.axes for value in axis)
        if not (whole and 1 <= len(self.axes) <= 3 and all(min(*axis[:2], *axis[3:7]) >= 1 for axis in self.axes)):
            raise ValueError(f"axes must be 1 to 3, of integers, and with positive sizes and steps; got {self.axes}")

    @property
    def has_few_windows(self) -> bool:
        """A generic adjoint tries every tap, which is in vain where a few windows nearly fill the image."""
        return math.prod(max(axis.taps_per_phase / axis.windows, 1) for axis in self.axes) > 64


class Patches(Windowed):
    """An operator between an image and the patches that its windows hold."""

    options: ClassVar = {
        "order": tuple(map("".join, itertools.permutations("ncko"))),
        "channels_last": (False, True),
        "pad_mode": ("zeros", "reflect", "replicate", "circular"),
        "reduce": ("sum", "mean"),
        "weights": (None, "array", "hann", "gaussian"),
    }

    order: str = "ncko"
    pad_mode: str = "zeros"
    reduce: str = "sum"
    weights: str | None = None

    @property
    def fastest(self) -> str:
        """The axis along which the patches are dense. Axes of length 1 do not count, but the batch always does."""
        axes = self.layout(self.order).items()
        return [name for name, extent in axes if name == "n" or type(extent) is not int or extent > 1][-1]

    @property
    def fastest_kind(self) -> str:
        """Whether the patches are dense along "n", "c", "k" or "o"."""
        return kind_of(self.fastest)

    def is_outer(self, kind: str, other: str) -> bool:
        """Whether the patches' axes of one kind come before those of another."""
        return self.order.index(kind) < self.order.index(other)

    def example_input(self, buffer: Buffer, generator: np.random.Generator) -> np.ndarray:
        values = super().example_input(buffer, generator)
        return abs(values) + 1 if buffer.name == "weights" else values


class Shifts(Windowed):
    """An operator between two images and their comparison at each shift."""

    options: ClassVar = {"channels_last": (False, True), "metric": ("dot", "l1"), "normalize": (False, True)}

    groups: int = 1
    metric: str = "dot"
    normalize: bool = False
    fill: str | None = None

    def check_fields(self) -> None:
        super().check_fields()
        if type(self.groups) is not int or self.groups < 1 or self.channels % self.groups:
            raise ValueError(f"groups must divide the {self.channels} channels, got {self.groups!r}")
