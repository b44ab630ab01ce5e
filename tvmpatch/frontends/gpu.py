"""A DLPack array on a GPU, such as CuPy's. Its own library allocates, and says which stream is current."""

import sys
from collections.abc import Sequence
from typing import Any

from ..runtime.shelter import imported
from .base import Array, Frontend, Shape

CUDA = 2  # DLPack's number for the device type


class OnGpu(Frontend):
    def adopt(self, name: str, x: Any) -> Array | None:
        return x if hasattr(x, "__dlpack__") and x.__dlpack_device__()[0] == CUDA else None

    def dtype(self, x: Array) -> str:
        return x.dtype.name

    def table(self, values: Any, like: Array) -> Array:
        return self.library(like).asarray(values)

    def gpu(self, x: Array) -> int | None:
        return x.__dlpack_device__()[1]

    def context(self, x: Array) -> int:
        return getattr(x, "__cuda_array_interface__", {}).get("stream") or 1  # 1 is the default stream

    def _exported(self, x: Array) -> Any:
        return imported("tvm_ffi").from_dlpack(x.__dlpack__(stream=self.context(x)))

    def library(self, x: Array) -> Any:
        return (
            x.__array_namespace__()
            if hasattr(x, "__array_namespace__")
            else sys.modules[type(x).__module__.partition(".")[0]]
        )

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
        copy[...] = x
        return copy

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        return self.library(like).empty_like(like, shape=shape, dtype=dtype, order="C")

    def overlap(self, out: Array, inputs: Sequence[Array]) -> bool:
        return any(self.library(out).may_share_memory(out, x) for x in inputs)
