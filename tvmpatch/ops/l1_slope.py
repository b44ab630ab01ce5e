"""`l1_slope`: how a cost volume with the l1 metric changes along a tangent of one image."""

from ..core.dtypes import product_type, real_type
from ..core.geometry import Dim
from ..core.op import Buffer, Gradient
from .parts.lazy_tvm import tirx
from .parts.numerics import narrow
from .parts.shifts import compared, meets_image, normalized
from .parts.stages import Array, Expr, Index, placeholder, stage, summed
from .parts.windowed import Shifts


class L1Slope(Shifts, name="l1_slope"):
    """The tangent is that of `centre`, which is the second image if `transposed`. `values` is the other."""

    transposed: bool = False

    @property
    def inputs(self) -> list[Buffer]:
        return [Buffer(name, self.dtype, self.image) for name in ("tangent", "values", "centre")]

    @property
    def results(self) -> list[Buffer]:
        return [Buffer("out", product_type(self.dtype), self.layout("ngso"))]

    @property
    def gradients(self) -> dict[str, Gradient]:
        return {"tangent": Gradient(self.become("aggregate"), ("d_out", "values", "centre"))}

    def why_no_gradient(self, name: str) -> str:
        return "the l1 metric has no second derivative"

    @property
    def products(self) -> Dim:
        return self.volume("ncsok")

    def define(self, *words: Expr) -> list[Array]:
        arrays = list(map(placeholder, self.inputs))
        zero = tirx.const(0, real_type(self.dtype))
        shifted = self.transposed, not self.transposed, self.transposed
        reads = [compared(f"padded{i}", self, *each) for i, each in enumerate(zip(arrays, shifted))]

        def term(index: Index) -> Expr:
            tangent, other, own = (read(index) for read in reads)
            return tirx.Select(own > other, tangent, tirx.Select(own < other, zero - tangent, zero))

        sums = summed("sums", self.output.axes, {"c": self.channels // self.groups, **self.along("k")}, term)

        def finish(index: Index) -> Expr:
            value = normalized(self, sums[index])
            return narrow(tirx.Select(meets_image(self, index), value, zero) if self.fill else value, self.output.dtype)

        return [*arrays, stage("out", self.output.axes, finish)]
