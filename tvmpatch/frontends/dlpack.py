"""A DLPack array on a GPU, such as CuPy's. Its own library allocates, and says which stream is current."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends import Device
from ..core.plan import Shape
from ..runtime.background import imported
from . import pages
from .direct import DirectFrontend
from .libraries import Array, dlpack_backend, library_of

LEGACY_STREAM = 1


class DLPack(DirectFrontend):
    library = "dlpack"

    def table(self, values: Any, like: Array) -> Array:
        return values if library_of(values) == "dlpack" else self.uploaded(np.array(values, float), like)

    def device(self, x: Array) -> Device:
        backend = dlpack_backend(x)
        assert backend is not None
        return Device(backend, x.__dlpack_device__()[1])

    def context(self, x: Array) -> int:
        with self.selected(x):
            return getattr(x, "__cuda_array_interface__", {}).get("stream") or LEGACY_STREAM

    def selected(self, x: Array) -> contextlib.AbstractContextManager[Any]:
        """CuPy allocates on its current device, and tells that one's stream, wherever an array lies."""
        device = getattr(x, "device", None)
        return device if isinstance(device, contextlib.AbstractContextManager) else contextlib.nullcontext()

    def _exported(self, x: Array) -> Any:
        with self.selected(x):
            return imported("tvm_ffi").from_dlpack(x.__dlpack__(stream=self.context(x)))

    def namespace(self, x: Array) -> Any:
        """The module with the functions of an array's library."""
        if hasattr(x, "__array_namespace__"):
            return x.__array_namespace__()
        return sys.modules[type(x).__module__.partition(".")[0]]

    def address(self, x: Array) -> int:
        return self._exported(x).data_ptr()

    def is_dense(self, x: Array) -> bool:
        return self._exported(x).is_contiguous()

    def is_writable(self, x: Array) -> bool:
        return not getattr(x, "__cuda_array_interface__", {"data": (0, False)})["data"][1]

    def dense(self, x: Array, dtype: str) -> Array:
        if self.is_dense(x) and self.dtype(x) == dtype:
            return x
        copy = self.empty(x.shape, dtype, x)
        with self.selected(x):
            copy[...] = x
        return copy

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        """Allocate by the array API standard, or on CuPy's selected device."""
        namespace = self.namespace(like)
        with self.selected(like) as device:
            where = {"device": like.device} if device is None and hasattr(like, "device") else {}
            return namespace.empty(shape, dtype=getattr(namespace, dtype, dtype), **where)

    def span(self, x: Array) -> pages.Span:
        exported = self._exported(x)
        steps = [(n - 1) * stride * exported.dtype.itemsize for n, stride in zip(exported.shape, exported.strides)]
        start = exported.data_ptr() + sum(min(step, 0) for step in steps)
        return (0, 0) if 0 in exported.shape else (start, start + sum(map(abs, steps)) + exported.dtype.itemsize)

    def overlap(self, out: Array, inputs: Sequence[Array]) -> bool:
        return any(pages.meet(self.span(out), self.span(x)) for x in inputs)


DLPACK = DLPack()
