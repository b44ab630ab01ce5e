"""The arrays that `map_tiles` reads and writes: a library's, or anything else with a shape, a type and slicing."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dtypes import known_type
from ..runtime import arrays, pages
from ..runtime.arrays import Array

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
        written, read = (each.library.span(each.array) for each in pair)
        return pages.meet(written, read) or pages.meet_in_a_file(written, [read])


def adopted(name: str, x: Any) -> tuple[arrays.NumPy, Array]:
    library, x = arrays.adopt(name, x)
    if library is arrays.TORCH:
        tensor = sys.modules["torch"].Tensor
        if x.layout != sys.modules["torch"].strided or x.is_nested:
            raise TypeError(f"{name} must be dense, not sparse or nested")
        if type(x) is not tensor and type(x).__torch_dispatch__ is tensor.__torch_dispatch__:
            x = x.as_subclass(tensor)  # one that only carries notes, like MONAI's
        if arrays.TORCH.is_plain(x):
            arrays.TORCH.check_storage(x)
    return library, x


def is_watched(*tensors: Array) -> bool:
    """Whether PyTorch must see what is done with these: for a gradient, a transform or a trace."""
    return arrays.is_tensor(tensors[0]) and (
        not arrays.TORCH.is_plain(*tensors) or any(map(arrays.TORCH.is_tracked, tensors))
    )
