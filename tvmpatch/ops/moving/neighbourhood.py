"""Which keys each query of neighbourhood attention sees."""

import functools
import math
from typing import Any, ClassVar, NamedTuple

from ...core.geometry import Dim
from ..parts.lazy_tvm import tirx
from ..parts.padding import source
from ..parts.stages import Expr, Index, long, stage
from .multilinear import Multilinear
from .operands import Operands, Window


class Neighbours(NamedTuple):
    """A query's neighbourhood along one axis."""

    kernel: int
    stride: int
    dilation: int
    causal: bool

    def first(self, x: Any, size: Any, least: Any = min, most: Any = max) -> Any:
        """The position of the first key that query `x` sees. A causal window may start before the image."""
        phase, number = x % self.dilation, x // self.dilation
        last = (size - 1 - phase) // self.dilation
        leader = number // self.stride * self.stride + (self.stride - 1 if self.causal else self.stride // 2)
        if self.causal:
            return (least(leader, last) - (self.kernel - 1)) * self.dilation + phase
        return most(least(leader - self.kernel // 2, last - (self.kernel - 1)), x * 0) * self.dilation + phase

    # These two count positions within one remainder by the dilation, from 0 to `last`. Each gives a first and a last.

    def keys_of(self, query: Expr, last: Expr) -> tuple[Expr, Expr]:
        first = self._replace(dilation=1).first(query, last + 1, tirx.min, tirx.max)
        return (tirx.max(first, long(0)), query) if self.causal else (first, first + (self.kernel - 1))

    def queries_of(self, key: Expr, last: Expr) -> tuple[Expr, Expr]:
        """The queries that see a key. The windows that have slid inwards see more than their share of the border."""
        kernel, stride, _, causal = self
        before = kernel - stride if causal else kernel // 2 - stride // 2  # A window starts so far before its group.
        first = tirx.Select(key < kernel, long(0), (key + before - kernel + stride) // stride * stride)
        end = tirx.min((key + before) // stride * stride + (stride - 1), last)
        return key if causal else first, tirx.Select(key > last - kernel, last, end)


class Neighbourhood(Multilinear):
    """An operator with a query at each pixel, whose window slides inwards at the border. Its groups are the heads."""

    meanings: ClassVar = {"g": "head"}

    neighbours: tuple[tuple[int, int, int, bool], ...] = ()

    @property
    def along(self) -> list[Neighbours]:
        return [Neighbours(*each) for each in self.neighbours]

    @property
    def taps(self) -> dict[str, Dim]:
        return {f"t{i}": axis.kernel for i, axis in enumerate(self.along)}

    @property
    def reach(self) -> Dim:
        return 2 * sum(self.size)

    def check_fields(self) -> None:
        super().check_fields()
        whole = all(len(each) == 4 and all(type(n) is int for n in each[:3]) for each in self.neighbours)
        if not (whole and len(self.neighbours) == len(self.size) and self.points == math.prod(self.size)):
            raise ValueError(f"neighbours must hold 3 integers and a flag for each axis, got {self.neighbours}")
        if not all(1 <= a.stride <= a.kernel <= a.kernel * a.dilation <= n for a, n in zip(self.along, self.size)):
            raise ValueError(f"the neighbours {self.neighbours} do not fit the size {self.size}")

    def own(self, index: Index, i: int) -> Expr:
        """A query's own position along axis `i`."""
        sizes = [tirx.max(long(size), long(1)) for size in self.size]
        return index["q"] // math.prod(sizes[i + 1 :], start=long(1)) % sizes[i]

    def first_key(self, x: Expr, i: int) -> Expr:
        return self.along[i].first(x, long(self.size[i]), tirx.min, tirx.max)

    def window(self, operands: Operands) -> Window:
        """The keys that each query sees, from the stages `cornerI` and `endI`."""

        def first(i: int, index: Index) -> Expr:
            return self.first_key(self.own(index, i), i)

        def position(index: Index, i: int) -> Expr:
            return corners[i][index] + index[f"t{i}"] * self.along[i].dilation

        def place(index: Index) -> Index:
            positions = [position(index, i) for i in range(self.rank)]
            if any(axis.causal for axis in self.along):  # Such a window may start before the image.
                positions = [source(each, size, "replicate") for each, size in zip(positions, self.size)]
            return operands.place(positions, self.size)

        def counts(index: Index, i: int) -> list[Expr]:
            return [position(index, i) >= 0, position(index, i) <= ends[i][index]] if self.along[i].causal else []

        query = {"q": self.points}
        rank = len(self.size)
        corners = [stage(f"corner{i}", query, functools.partial(first, i)) for i in range(rank)]
        ends = [stage(f"end{i}", query, functools.partial(self.own, i=i)) for i in range(rank)]
        return Window(self.taps, rank, place, counts)
