"""An array library, as a kernel needs it: an address, a device, and somewhere to put the result."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.op import Op
from ..runtime import gpu, jit
from . import layouts

Array = Any
Shape = tuple[int, ...]


def dtype_name(x: Array) -> str:
    """Less any library's prefix."""
    return str(x.dtype).rpartition(".")[2]


class Frontend(abc.ABC):
    @abc.abstractmethod
    def adopt(self, name: str, x: object) -> Array | None:
        """An argument as this library's array; None if it is another's."""

    def dtype(self, x: Array) -> str:
        return dtype_name(x)

    @abc.abstractmethod
    def gpu(self, x: Array) -> int | None: ...

    @abc.abstractmethod
    def context(self, x: Array) -> int:
        """A kernel's last argument: its stream, or its threads."""

    @abc.abstractmethod
    def address(self, x: Array) -> int: ...

    @abc.abstractmethod
    def is_dense(self, x: Array) -> bool: ...

    @abc.abstractmethod
    def dense(self, x: Array, dtype: str) -> Array:
        """`x` itself if a kernel can read it as it is, else a copy."""

    @abc.abstractmethod
    def empty(self, shape: Shape, dtype: str, like: Array) -> Array: ...

    @abc.abstractmethod
    def table(self, values: Any, like: Array) -> Array:
        """A few numbers, such as a list or a NumPy array, beside `like`."""

    @abc.abstractmethod
    def overlap(self, out: Array, inputs: Sequence[Array]) -> bool: ...

    def uploaded(self, values: np.ndarray, like: Array) -> Array:
        """A few numbers on the GPU of `like`. A library's own copy would wait for the stream, which a graph cannot."""
        result = self.empty(values.shape, values.dtype.name, like)
        if values.size:
            gpu.upload(values.tobytes(), self.address(result), self.gpu(like) or 0, self.context(like))
        return result

    def scratch(self, nbytes: int, like: Array) -> Array:
        """Working memory for a GPU kernel. It comes from the library, whose pool may hold all that the GPU has free."""
        return self.empty((nbytes // 4,), "float32", like)

    def is_writable(self, x: Array) -> bool:
        return True

    def will_write(self, x: Array) -> None:
        return

    def is_watched(self, *arrays: Array) -> bool:
        """Whether the library must see what is done with these: for a gradient, a transform or a trace."""
        return False

    def is_tracked(self, x: Array) -> bool:
        """Whether it would go wrong if it did not."""
        return False

    def caller(self) -> Callable[..., Any] | None:
        """A library that watches its arrays has its own version of `calls.call`."""
        return None

    def as_asked(self, op: Op, like: Array) -> Op:
        """The operator under the library's settings."""
        return op

    def memory(self, x: Array, dtype: str) -> layouts.Memory:
        return None

    def fit(self, op: Op, arrays: Sequence[Array]) -> layouts.Fit:
        return layouts.fit(op, *map(self.memory, arrays, (buffer.dtype for buffer in (*op.inputs, *op.results))))

    def readable(self, inputs: Sequence[Array], dtypes: Sequence[str], permuted: Sequence[bool]) -> list[Array]:
        return [x if as_it_is else self.dense(x, dtype) for x, dtype, as_it_is in zip(inputs, dtypes, permuted)]

    def run(self, op: Op, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        """Fill `results`, which are as large as the operator's, and dense in the layout that fits the inputs."""
        if 0 in results[0].shape:
            return
        op = self.as_asked(op, results[0])
        permuted: Sequence[bool] = [False] * len(inputs)
        if not all(map(self.is_dense, inputs)):
            op, permuted = self.fit(op, [*inputs, *results])
        kernel, scalars, dtypes, scratch_bytes = jit.prepared(op, self.gpu(results[0]))
        if scratch_bytes:
            scratch = self.scratch(scratch_bytes, results[0])
            kernel = functools.partial(kernel, scratch=self.address(scratch))
        read = self.readable(inputs, dtypes, permuted)
        kernel(*map(self.address, read), *map(self.address, results), *scalars, self.context(results[0]))
        for observer in jit.observers:
            observer(op)
