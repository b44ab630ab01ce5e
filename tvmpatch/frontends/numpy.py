"""NumPy's arrays, and any other DLPack array on the CPU."""

import ctypes
import functools
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..backends import HOST, Device
from ..core.dtypes import DTYPES
from ..core.plan import Shape
from . import layouts, pages
from .libraries import Array
from .recycling import Block
from .warm import CachingFrontend

LARGE = 2**18  # The system's allocator already reuses blocks of fewer bytes.


class _Bytes(Block):
    """Memory for NumPy's results. It starts on a cache line, and is in use while anything refers to a result or to a
    view of it."""

    def __init__(self, nbytes: int) -> None:
        fresh = np.empty(nbytes + 64, np.uint8)  # NumPy asks for huge pages.
        self.nbytes = nbytes
        self._memory = fresh.data[-fresh.ctypes.data % 64 :][:nbytes]

    def serves(self, nbytes: int) -> bool:
        return nbytes <= self.nbytes <= 1.25 * nbytes and self._lease() is None

    def lent(self, nbytes: int) -> np.ndarray:
        # It goes through a memoryview, so that views hold on to this array.
        result = np.frombuffer(self._memory, np.uint8, nbytes)
        self._lease: weakref.ref[np.ndarray] = weakref.ref(result)
        self.remember()
        return result


class NumPy(CachingFrontend):
    library = "numpy"

    def adopt(self, name: str, x: Any) -> Array:
        if type(x) is np.ndarray:
            return x
        if not isinstance(x, np.ndarray):
            return np.from_dlpack(x)
        if np.ma.is_masked(x):
            raise TypeError(f"{name} has masked elements, which no kernel can skip; pass {name}.filled(value)")
        return np.asarray(x)

    def table(self, values: Any, like: Array) -> Array:
        return np.asarray(values)

    def dtype(self, x: Array) -> str:
        return numpy_name(x.dtype)

    def device(self, x: Array) -> Device:
        return HOST

    def context_getter(self, like: Array) -> Callable[[], int]:
        return _threads

    def address(self, x: Array) -> int:
        try:
            return ctypes.addressof(ctypes.c_char.from_buffer(x))  # For a writable array, this is three times as fast.
        except (TypeError, ValueError):
            return x.ctypes.data

    def is_dense(self, x: Array) -> bool:
        flags = x.flags
        return flags.c_contiguous and flags.aligned and x.dtype.isnative

    def is_writable(self, x: Array) -> bool:
        return x.flags.writeable

    def dense(self, x: Array, dtype: str) -> Array:
        return x if numpy_name(x.dtype) == dtype and self.is_dense(x) else np.array(x, dtype, order="C")

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        nbytes = math.prod(shape) * DTYPES[dtype].size
        if nbytes < LARGE:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, (_Bytes.claim(nbytes) or _Bytes(nbytes)).lent(nbytes))

    def allocator(self, like: Array) -> Callable[[], Array]:
        if like.nbytes < LARGE:
            return functools.partial(np.empty, like.shape, like.dtype)
        return functools.partial(self.empty, like.shape, self.dtype(like), None)

    def signature(self, arrays: Sequence[Any]) -> Hashable | None:
        found: tuple[Any, ...] = ()
        for x in arrays:
            if type(x) is not np.ndarray or not x.flags.aligned:
                return None
            found += x.shape, x.strides, x.dtype
        return found

    def memory(self, x: Array, dtype: str) -> layouts.Memory:
        readable = self.dtype(x) == dtype and x.flags.aligned and x.dtype.isnative
        whole = not any(stride % x.itemsize for stride in x.strides)
        return (x.shape, tuple(stride // x.itemsize for stride in x.strides)) if readable and whole else None

    def span(self, x: Array) -> pages.Span:
        return np.lib.array_utils.byte_bounds(x) if x.size else (0, 0)

    def overlap(self, out: Array, inputs: Sequence[Array]) -> bool:
        if any(np.may_share_memory(out, x) for x in inputs):
            return True
        return not out.flags.owndata and pages.meet_in_a_file(self.span(out), [self.span(x) for x in inputs])


NUMPY = NumPy()


def _threads() -> int:
    """`torch.set_num_threads` tells OpenMP about one thread only, so PyTorch is asked, if the program has it."""
    return getattr(sys.modules.get("torch"), "get_num_threads", int)()


@functools.cache
def numpy_name(dtype: np.dtype) -> str:
    return dtype.name  # This is slow enough to matter in a small call.
