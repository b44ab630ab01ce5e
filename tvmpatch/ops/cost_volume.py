"""`cost_volume`: compare one image with shifted copies of another."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..core.dtypes import product_type, real_type
from ..core.geometry import Dim
from ..core.op import Buffer, Gradient
from .parts import boxes
from .parts.late import tirx
from .parts.numerics import bits_type, narrow
from .parts.shifts import compared, meets_image, normalized
from .parts.stages import Array, Expr, Index, held, placeholder, stage, summed
from .parts.windowed import Shifts
from .portable import shifts

BRIEF = 2**32  # multiply-adds that take a second or two on any schedule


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
        adjoint, count = self.without_constants.become("aggregate"), 3 if self.metric == "l1" else 2
        return {
            "a": Gradient(adjoint, ("d_out", "b", "a")[:count]),
            "b": Gradient(adjoint.replace(transposed=True), ("d_out", "a", "b")[:count]),
        }

    @property
    def algorithms(self) -> dict[str, Callable[..., list[Array]]]:
        direct, separable = {"direct": self.define}, {"separable": functools.partial(_stages, self, True)}
        if self.volume("k") == 1 or not boxes.are_modest(self.axes):
            return direct
        return separable | direct if self._is_separable else direct | separable

    @property
    def _is_separable(self) -> bool:
        """Whether windows overlap enough to compare each pixel once, and then to sum along each axis in turn."""
        alone = all(type(axis.windows) is int for axis in self.axes) and self.volume("ok") < 2 * self._pixels
        overlap = math.prod(axis.kernel / axis.stride for axis in self.axes)
        return overlap > 2 and not alone and boxes.are_modest(self.axes)

    @property
    def _pixels(self) -> Dim:
        return math.prod([axis.span for axis in self.axes])

    @property
    def products(self) -> Dim:
        if not self._is_separable:
            return self.volume("ncsok")
        return self.volume("ncs") * self._pixels + self.volume("ngso") * sum(map(boxes.steps, self.axes))

    def check_effort(self) -> None:
        vain = math.prod(max(a.kernel * a.dilation / (a.size + a.dilation - 1), 1) for a in self.axes)
        if vain > 64 and self.products > BRIEF:
            window, size = (tuple(self.along(letter).values()) for letter in "kx")
            raise ValueError(
                f"windows of {window} taps dwarf the size {size}: "
                f"nearly all of {self.products:.1e} steps would compare padding"
            )

    def portable(self, *inputs: Any) -> list[Any]:
        return [shifts.cost_volume(self, *inputs)]

    def define(self, *words: Expr) -> list[Array]:
        return _stages(self, False, *words)


def _stages(w: CostVolume, separable: bool, fill: Expr | None = None) -> list[Array]:
    """Stages: the padded inputs `first` and `second`, the reduction `sums` over channels and taps, then `out`.

    If `separable`, `sums` is over channels alone and for every pixel. `compared` holds it, and `boxes` sum that.
    """
    a, b = (placeholder(buffer) for buffer in w.inputs)
    first, second = compared("first", w, a, False), compared("second", w, b, True)

    def term(index: Index) -> Expr:
        return first(index) * second(index) if w.metric == "dot" else tirx.abs(first(index) - second(index))

    channels = {"c": w.channels // w.groups}
    if separable:
        pixels = w.layout("ngs") | {f"x{i}": axis.span for i, axis in enumerate(w.axes)}
        sums = boxes.boxes(held("compared", summed("sums", pixels, channels, term)), w.axes)
    else:
        sums = summed("sums", w.output.axes, channels | w.along("k"), term)

    def finish(index: Index) -> Expr:
        value = normalized(w, sums[index | {f"x{i}": index[f"o{i}"] for i in range(len(w.axes))}])
        if fill is not None:
            real = real_type(w.dtype)
            value = tirx.Select(meets_image(w, index), value, tirx.reinterpret(real, fill.astype(bits_type(real))))
        return narrow(value, w.output.dtype)

    return [a, b, stage("out", w.output.axes, finish)]
