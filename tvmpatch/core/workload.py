"""`Workload`: the one description of a kernel that calling, tuning, export and the benchmark share."""

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from .dtypes import DTYPES, product_type, real_type, sum_type, wide_type, words
from .geometry import Axis, Dim

OPS = ("extract", "combine", "cost_volume", "aggregate")


class Buffer(NamedTuple):
    """A kernel's argument. Its axes are named: n batch, c channel, g group, and per spatial axis i,
    xi position in the image, oi window, ki tap, si shift."""

    name: str
    dtype: str
    axes: dict[str, Dim]

    @property
    def shape(self) -> tuple[Dim, ...]:
        return tuple(self.axes.values())

    @property
    def nbytes(self) -> Dim:
        return math.prod(self.shape) * DTYPES[self.dtype].size


class Workload(NamedTuple):
    """`extract` and `combine` with equal fields are adjoint. `aggregate` is a gradient of the `cost_volume`
    with equal fields: for its second input if `transposed`, else for its first. `blend` adds weighted windows to an
    image in place; with `reduce="pick"` it copies those whose weight is not 0."""

    op: str
    dtype: str
    batch: Dim
    channels: Dim
    axes: tuple[Axis, ...]
    # extract and combine
    order: str = "ncko"
    channels_last: bool = False
    pad_mode: str = "zeros"  # or for extract "none": the caller keeps the windows inside the image
    pad_value: str = "0"  # numbers are text, so that NaN equals itself and JSON can hold it
    reduce: str = "sum"
    weights: str | None = None  # "array", "hann" or "gaussian"; for blend, "array" or "lines"
    # cost_volume and aggregate
    groups: int = 1
    metric: str = "dot"
    normalize: bool = False
    fill: str | None = None
    transposed: bool = False

    def along(self, letter: str) -> dict[str, Dim]:
        """The extents of one family of spatial axes: "x", "o", "k" or "s"."""
        field = {"x": "size", "o": "windows", "k": "kernel", "s": "shifts"}[letter]
        return {f"{letter}{i}": getattr(axis, field) for i, axis in enumerate(self.axes)}

    def layout(self, letters: str) -> dict[str, Dim]:
        """Named axes in the order of `letters`, such as "ncx" or "nokc"."""
        single = {"n": self.batch, "c": self.channels, "g": self.groups}
        groups = [{letter: single[letter]} if letter in single else self.along(letter) for letter in letters]
        return {name: extent for group in groups for name, extent in group.items()}

    def volume(self, letters: str) -> Dim:
        """The product of those axes' extents."""
        return math.prod(list(self.layout(letters).values()))  # torch.compile cannot follow a dictionary's view

    @property
    def image(self) -> dict[str, Dim]:
        return self.layout("nxc" if self.channels_last else "ncx")

    @property
    def inputs(self) -> list[Buffer]:
        image = Buffer("image", self.dtype, self.image)
        if self.op == "cost_volume":
            return [image._replace(name="a"), image._replace(name="b")]
        if self.op == "aggregate":
            centre = [image._replace(name="centre")] if self.metric == "l1" else []
            return [Buffer("weights", self.dtype, self.layout("ngso")), image._replace(name="values"), *centre]
        if self.op == "blend":  # each window has its own weights: a table, or a line along each axis
            taps = self.layout("ok")
            lines = [{name: taps[name] for name in (f"o{i}", f"k{i}")} for i in range(len(self.axes))]
            tables = [taps] if self.weights == "array" else lines
            shares = [Buffer(f"shares{i}", real_type(self.dtype), axes) for i, axes in enumerate(tables)]
            return [Buffer("patches", self.dtype, self.layout(self.order)), *shares]
        source = image if self.op == "extract" else Buffer("patches", self.dtype, self.layout(self.order))
        weights = [Buffer("weights", real_type(self.dtype), self.along("k"))] if self.weights == "array" else []
        return [source, *weights]

    @property
    def result_type(self) -> str:
        if self.op == "extract" or self.reduce != "sum":
            return self.dtype
        if self.op == "blend":
            return wide_type(self.dtype)
        return sum_type(self.dtype) if self.op == "combine" and not self.weights else product_type(self.dtype)

    @property
    def output(self) -> Buffer:
        letters = {"extract": self.order, "cost_volume": "ngso"}.get(self.op)
        return Buffer("out", self.result_type, self.layout(letters) if letters else self.image)

    @property
    def products(self) -> Dim:
        """How many multiply-adds a `cost_volume` or an `aggregate` stands for."""
        return self.volume("ncsok" if self.op == "cost_volume" else "ncsx")

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The sizes that a kernel may leave free: batch, channels, then each axis's size, windows and padding."""
        return (self.batch, self.channels, *(dim for axis in self.axes for dim in axis[:3]))

    def with_dims(self, dims: Iterable[Dim]) -> "Workload":
        batch, channels, *rest = dims
        axes = tuple(Axis._make((*rest[3 * i : 3 * i + 3], *axis[3:])) for i, axis in enumerate(self.axes))
        return self._replace(batch=batch, channels=channels, axes=axes)

    @property
    def exact(self) -> "Workload":
        """The kernel for these sizes. The batch and the `constants` are its arguments."""
        return self._replace(batch=None, pad_value="0", fill=self.fill and "0")

    @property
    def family(self) -> "Workload":
        """What stays the same when only the shapes and the constants change."""
        return self.exact.with_dims(None for _ in self.dims)

    @property
    def generic(self) -> "Workload":
        """The kernel that serves every batch and image size with this padding before the image."""
        return self.exact._replace(axes=tuple(axis._replace(size=None, windows=None) for axis in self.axes))

    def free_sizes(self, kernel: "Workload") -> tuple[Dim, ...]:
        """Those that `kernel`, a version of this workload, leaves free."""
        return tuple(dim for dim, fixed in zip(self.dims, kernel.dims) if fixed is None)

    @property
    def constants(self) -> tuple[int, ...]:
        """The bits of `pad_value` or `fill`."""
        if self.op == "cost_volume" and self.fill:
            return words(self.fill, real_type(self.dtype))
        copies = self.op == "extract" and self.weights is None and self.reduce == "sum"
        return words(self.pad_value, self.dtype) if copies and self.pad_mode == "zeros" else ()

    def scalars(self, kernel: "Workload") -> tuple[Dim, ...]:
        """What to pass to `kernel` after the arrays."""
        return *self.free_sizes(kernel), *self.constants

    def gradient(self, index: int) -> tuple["Workload", tuple[int, ...]]:
        """The kernel for input `index`'s gradient, and its operands as positions in (d_out, *inputs)."""
        if self.op in ("extract", "combine"):
            adjoint = self._replace(op="combine" if self.op == "extract" else "extract", pad_value="0")
            return adjoint, (0, 2) if self.weights == "array" else (0,)
        unfilled = self._replace(fill=self.fill and "0")  # a filled result is a constant, whatever its value
        if self.op == "cost_volume":
            operands = (0, 2 - index, 1 + index) if self.metric == "l1" else (0, 2 - index)
            return unfilled._replace(op="aggregate", transposed=index == 1), operands
        if self.metric == "l1":
            raise NotImplementedError("the l1 metric has no second derivative")
        if index == 0:
            return unfilled._replace(op="cost_volume", transposed=False), (2, 0) if self.transposed else (0, 2)
        return self._replace(transposed=not self.transposed), (1, 0)

    def to_json(self) -> dict[str, Any]:
        """Fields at their defaults are left out."""
        return {**_changed(self), "axes": [_changed(axis) for axis in self.axes]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Workload":
        return cls(**{**fields, "axes": tuple(Axis(**axis) for axis in fields["axes"])})

    @property
    def key(self) -> str:
        return json.dumps(self.to_json(), sort_keys=True)


def _changed(record: Workload | Axis) -> dict[str, Any]:
    defaults = record._field_defaults
    return {name: value for name, value in record._asdict().items() if name not in defaults or value != defaults[name]}
