"""What the front ends share whose arrays have addresses: finding a safe place for a result, and launching a kernel."""

import abc
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import jit
from ..backends import HOST, Device
from ..core.dtypes import DTYPES
from ..core.op import Op
from ..core.plan import Plan, Planner, Shape
from ..jit.launch import Launch
from . import layouts
from .base import Arrays, Frontend, outs, returned
from .libraries import Array, library_of, not_an_array

MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class TooLarge(ValueError, MemoryError):
    """A result that this machine cannot hold."""


class DirectFrontend(Frontend):
    library: str  # `library_of` gives this name for its arrays.

    # What each library must tell

    def adopt(self, name: str, x: Any) -> Array:
        """One of its arguments, in the form that the other methods take."""
        return x

    @abc.abstractmethod
    def table(self, values: Any, like: Array) -> Array:
        """A few numbers, such as a list or a NumPy array, as an array beside `like`."""

    @abc.abstractmethod
    def device(self, x: Array) -> Device: ...

    @abc.abstractmethod
    def context(self, x: Array) -> int:
        """The stream that a kernel on this array joins, or the number of threads that it may use."""

    @abc.abstractmethod
    def address(self, x: Array) -> int: ...

    @abc.abstractmethod
    def is_dense(self, x: Array) -> bool:
        """Whether a kernel can read the array as it is, in row-major order."""

    @abc.abstractmethod
    def dense(self, x: Array, dtype: str) -> Array:
        """`x` itself if it is dense and has that type, or else such a copy."""

    @abc.abstractmethod
    def empty(self, shape: Shape, dtype: str, like: Array) -> Array: ...

    @abc.abstractmethod
    def overlap(self, out: Array, inputs: Sequence[Array]) -> bool: ...

    # What it may tell

    def is_writable(self, x: Array) -> bool:
        return True

    def will_write(self, x: Array) -> None:
        """A kernel is about to overwrite the array behind its library's back."""

    def is_watched(self, *arrays: Array) -> bool:
        """Whether the library must see what is done with these arrays, for a gradient, a transform or a trace."""
        return False

    def is_tracked(self, x: Array) -> bool:
        """Whether a gradient or a trace would be wrong if a kernel read the array unseen."""
        return False

    def as_asked(self, op: Op, like: Array) -> Op:
        """The operator under the library's settings, such as a deterministic mode."""
        return op

    def memory(self, x: Array, dtype: str) -> layouts.Memory:
        """The shape and strides of a view that a kernel might read in place."""
        return None

    # A call

    def arguments(self, planner: Planner, given: Arrays) -> Arrays:
        tables = [key for key in planner.tables if key in given]
        if tables:
            (first,) = self.adopt_all(dict([next(iter(given.items()))]))
            given = given | {key: self.table(given[key], first) for key in tables}
        return dict(zip(given, self.adopt_all(given)))

    def execute(self, plan: Plan, arrays: Arrays, out: Any) -> Any:
        results = self.results(plan.results, list(arrays.values()), out)
        self.run(plan.op, [arrays[operand] for operand in plan.operands], results)
        return returned(results, out)

    def adopt_all(self, named: Arrays) -> list[Array]:
        """The arguments must all be this library's arrays, on one device."""
        first = next(iter(named))
        adopted: list[Array] = []
        for name, x in named.items():
            library = library_of(x)
            if library is None:
                raise not_an_array(name, x)
            if library != self.library:
                kind = type(x).__name__
                first_kind = type(named[first]).__name__
                raise TypeError(f"{name} is a {kind} and {first} a {first_kind}; they must be alike")
            x = self.adopt(name, x)
            if adopted and getattr(x, "device", None) != getattr(adopted[0], "device", None):
                raise ValueError(
                    f"{name} is on {x.device} and {first} on {adopted[0].device}; they must be on one device"
                )
            adopted.append(x)
        return adopted

    # Results

    def results(self, specs: Sequence[tuple[Shape, str]], inputs: Sequence[Array], out: Any) -> list[Array]:
        """A `result` for each shape and type. With several, `out` is a tuple."""
        if len(specs) == 1:
            return [self.result(*specs[0], inputs, out)]
        given = [None] * len(specs) if out is None else outs(out, len(specs))
        found: list[Array] = []
        for (shape, dtype), each in zip(specs, given):
            found.append(self.result(shape, dtype, [*inputs, *found], each))
        return found

    def result(self, shape: Shape, dtype: str, inputs: Sequence[Array], out: Array | None) -> Array:
        """A new array for the result, or `out` once it is known to be safe to fill."""
        if out is None:
            return self._new_result(shape, dtype, inputs[0])
        _, out = self.adopt_all({"the input": inputs[0], "out": out})
        self.check_out(shape, dtype, out)
        if not self.is_dense(out):
            raise ValueError("out must be C-contiguous, aligned and in the machine's byte order")
        self.claim(out, inputs)
        return out

    def claim(self, out: Array, inputs: Sequence[Array]) -> None:
        """Make the checks that depend on the memory of `out`, and not on its shape. Then a kernel may fill it."""
        if not self.is_writable(out):
            raise ValueError("out must be writable, and is read-only")
        if self.overlap(out, inputs):
            raise ValueError("out must not overlap an input, in memory or in a mapped file")
        self.will_write(out)

    def check_out(self, shape: Shape, dtype: str, out: Array) -> None:
        if tuple(out.shape) != shape:
            raise ValueError(f"out must have the shape {shape}, got {tuple(out.shape)}")
        if self.dtype(out) != dtype:
            raise TypeError(f"out must have the type {dtype}, got {self.dtype(out)}")

    def _new_result(self, shape: Shape, dtype: str, like: Array) -> Array:
        nbytes = math.prod(shape) * DTYPES[dtype].size
        try:
            if nbytes > MEMORY and self.device(like) == HOST:  # Linux might grant it, and then kill the program.
                raise MemoryError
            return self.empty(shape, dtype, like)
        except MemoryError:
            raise TooLarge(f"the result, of shape {shape}, needs {nbytes / 2**30:.1f} GiB: too much memory") from None

    # Launching

    def run(self, op: Op, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        """Fill `results`, which are as large as the operator's, and dense in the layout that fits the inputs."""
        like = results[0]
        if all(0 in result.shape for result in results):
            return
        launch, in_place = self.prepare(op, inputs, results)
        readable = self.readable(inputs, launch.dtypes, in_place)
        self.runner(launch, like)(self.context(like), *map(self.address, readable), *map(self.address, results))

    def prepare(self, op: Op, inputs: Sequence[Array], results: Sequence[Array]) -> tuple[Launch, Sequence[bool]]:
        """The launch for these arrays, and which inputs are permuted views that it reads in place."""
        op = self.as_asked(op, results[0])
        in_place: Sequence[bool] = [False] * len(inputs)
        if not all(map(self.is_dense, inputs)):
            op, in_place = self.fit(op, [*inputs, *results])
        return jit.prepared(op, self.device(results[0])), in_place

    def fit(self, op: Op, arrays: Sequence[Array]) -> layouts.Fit:
        dtypes = (buffer.dtype for buffer in (*op.inputs, *op.results))
        return layouts.fit(op, *map(self.memory, arrays, dtypes))

    def readable(self, inputs: Sequence[Array], dtypes: Sequence[str], in_place: Sequence[bool]) -> list[Array]:
        return [x if as_it_is else self.dense(x, dtype) for x, dtype, as_it_is in zip(inputs, dtypes, in_place)]

    def runner(self, launch: Launch, like: Array) -> Callable[..., None]:
        """`launch.run`, with new scratch memory for each call if the kernel needs any."""
        if not launch.scratch_bytes:
            return launch.run
        allocate = self.scratch_allocator(launch.scratch_bytes, like)

        def run_with_scratch(context: int, *addresses: int) -> None:
            scratch = allocate()
            launch.run(context, *addresses, scratch=self.address(scratch))

        return run_with_scratch

    def scratch_allocator(self, nbytes: int, like: Array) -> Callable[[], Array]:
        """A kernel's working memory comes from the library, whose pool may hold all that a GPU has free."""
        return lambda: self.empty((nbytes // 4,), "float32", like)

    def uploaded(self, values: np.ndarray, like: Array) -> Array:
        """A few numbers on the device of `like`. A library's own copy would wait for the stream, which a graph
        cannot."""
        backend, number = self.device(like)
        result = self.empty(values.shape, values.dtype.name, like)
        if values.size:
            backend.upload(values.tobytes(), self.address(result), number, self.context(like))
        return result
