"""The arrays that `map_tiles` reads and writes: a library's, or anything else with a shape, a type and slicing."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dtypes import known_type
from ..frontends import arrays, pages
from ..frontends.base import Array, Frontend

HOST = np.empty(0)


class Store:
    def __init__(self, name: str, x: Any) -> None:
        self.name, self.given = name, x
        self.in_memory = hasattr(x, "__dlpack__") or not all(hasattr(x, a) for a in ("shape", "dtype", "__getitem__"))
        self.library, self.array = adopted(name, x) if self.in_memory else (arrays.NUMPY, x)
        self.like = self.array if self.in_memory else HOST  # has the library and the device of its parts
        self.shape = tuple(map(int, self.array.shape))
        self.dtype = known_type(name, self.library.dtype(self.array) if self.in_memory else np.dtype(x.dtype).name)

    def read(self, index: tuple[Any, ...]) -> Array:
        return self.array[index] if self.in_memory else adopted(self.name, np.asanyarray(self.array[index]))[1]

    def intact(self) -> "Store":
        if self.library is arrays.TORCH:
            arrays.TORCH.intact(self.array)
        return self

    def check_writable(self, others: Sequence["Store"]) -> None:
        if not self.in_memory:
            return
        if not self.library.is_writable(self.array):
            raise ValueError(f"{self.name} must be writable, and is read-only")
        if shared := [other.name for other in others if other.in_memory and self._meets(other)]:
            raise ValueError(f"{self.name} must not overlap {shared[0]}, in memory or in a mapped file")

    def _meets(self, other: "Store") -> bool:
        pair = self, other
        if not all(each.library is not arrays.TORCH or arrays.TORCH.is_plain(each.array) for each in pair):
            return False
        if self.library is other.library:
            return self.library.overlap(self.array, [other.array])
        if arrays.ON_GPU in (self.library, other.library):
            return False
        written, read = (
            (arrays.TORCH if each.library is arrays.TORCH else arrays.NUMPY).span(each.array) for each in pair
        )
        return pages.meet(written, read) or pages.meet_in_a_file(written, [read])


def adopted(name: str, x: Any) -> tuple[Frontend, Array]:
    library, x = arrays.adopt(name, x)
    if library is arrays.TORCH:
        torch = sys.modules["torch"]
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be dense, not sparse or nested")
        if type(x) is not torch.Tensor and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            x = x.as_subclass(torch.Tensor)  # one that only carries notes, like MONAI's
    return library, x
