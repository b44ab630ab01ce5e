"""`cost_volume`: compare one image with shifted copies of another."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..core.dtypes import product_type, real_type
from ..core.geometry import Dim
from ..core.op import Buffer, Gradient
from .algorithms import Algorithm
from .onnx import shifts
from .parts import bands, window_sums
from .parts.lazy_tvm import tirx
from .parts.numerics import bits_type, narrow
from .parts.roles import Role
from .parts.shifts import compared, meets_image, normalized
from .parts.stages import Array, Expr, Index, held, placeholder, stage, summed
from .parts.windowed import Shifts

BRIEF = 2**32  # So many multiply-adds take a second or two on any schedule.


class CostVolume(Shifts, name="cost_volume"):
    @property
    def inputs(self) -> list[Buffer]:
        return [Buffer(name, self.dtype, self.image) for name in "ab"]

    @property
    def results(self) -> list[Buffer]:
        return [Buffer("out", product_type(self.dtype), self.layout("ngso"))]

    @property
    def constants(self) -> dict[str, str]:
        return {"fill": real_type(self.dtype)} if self.fill else {}

    @property
    def gradients(self) -> dict[str, Gradient]:
        """A filled result is a constant, whatever its value."""
        adjoint = self.without_constants.become("aggregate")
        count = 3 if self.metric == "l1" else 2
        return {
            "a": Gradient(adjoint, ("d_out", "b", "a")[:count]),
            "b": Gradient(adjoint.replace(transposed=True), ("d_out", "a", "b")[:count]),
        }

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Array]]]:
        found: dict[str, Callable[..., list[Array]]] = {Algorithm.DIRECT: self.define}
        if self.volume("k") > 1 and window_sums.are_modest(self.axes):
            found[Algorithm.SEPARABLE] = functools.partial(_stages, self, True)
        if bands.has_bands(self):
            found[Algorithm.BANDS] = functools.partial(bands.costs, self)
        return found

    @property
    def windows_overlap(self) -> bool:
        """Whether windows overlap enough to compare each pixel once, and then to sum along each axis in turn."""
        alone = all(type(axis.windows) is int for axis in self.axes) and self.volume("ok") < 2 * self._pixels
        overlap = math.prod(axis.kernel / axis.stride for axis in self.axes)
        return overlap > 2 and not alone and window_sums.are_modest(self.axes)

    @property
    def _pixels(self) -> Dim:
        return math.prod([axis.span for axis in self.axes])

    @property
    def products(self) -> Dim:
        if not self.windows_overlap:
            return self.volume("ncsok")
        return self.volume("ncs") * self._pixels + self.volume("ngso") * sum(map(window_sums.steps, self.axes))

    def check_effort(self) -> None:
        vain = math.prod(max(a.kernel * a.dilation / (a.size + a.dilation - 1), 1) for a in self.axes)
        if vain > 64 and self.products > BRIEF:
            window, size = (tuple(self.along(letter).values()) for letter in "kx")
            raise ValueError(
                f"windows of {window} taps dwarf the size {size}: "
                f"nearly all of {self.products:.1e} steps would compare padding"
            )

    def to_onnx(self, *inputs: Any) -> list[Any]:
        return [shifts.cost_volume(self, *inputs)]

    def define(self, *words: Expr) -> list[Array]:
        return _stages(self, False, *words)


def _stages(op: CostVolume, separable: bool, fill: Expr | None = None) -> list[Array]:
    """The stages are the padded inputs `first` and `second`, the reduction `sums` over channels and taps, then `out`.

    If `separable`, `sums` is over channels alone and for every pixel. `compared` holds it, and `window_sums` sum that.
    """
    a, b = (placeholder(buffer) for buffer in op.inputs)
    first = compared("first", op, a, False)
    second = compared("second", op, b, True)

    def term(index: Index) -> Expr:
        return first(index) * second(index) if op.metric == "dot" else tirx.abs(first(index) - second(index))

    channels = {"c": op.channels // op.groups}
    if separable:
        pixels = op.layout("ngs") | {f"x{i}": axis.span for i, axis in enumerate(op.axes)}
        by_pixel = summed("sums", pixels, channels, term, role=Role.SUMS)
        compared_pixels = held("compared", by_pixel, Role.WINDOW_TERMS)
        sums = window_sums.window_sums(compared_pixels, op.axes)
    else:
        sums = summed("sums", op.output.axes, channels | op.along("k"), term, role=Role.SUMS)

    def finish(index: Index) -> Expr:
        value = normalized(op, sums[index | {f"x{i}": index[f"o{i}"] for i in range(len(op.axes))}])
        if fill is not None:
            real = real_type(op.dtype)
            value = tirx.Select(meets_image(op, index), value, tirx.reinterpret(real, fill.astype(bits_type(real))))
        return narrow(value, op.output.dtype)

    return [a, b, stage("out", op.output.axes, finish)]
