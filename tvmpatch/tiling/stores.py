"""The arrays that `map_tiles` reads and writes: a library's, or anything else with a shape, a type and slicing."""

import os
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from ..core.dtypes import known_type
from ..frontends import arrays, pages
from ..frontends.dlpack import DLPACK
from ..frontends.libraries import Array, is_tensor
from ..frontends.numpy import NUMPY

HOST = np.empty(0)


class Store:
    """One that is not `in_memory` is reached only by slicing, like an array of zarr or HDF5."""

    def __init__(self, name: str, x: Any) -> None:
        self.name = name
        self.given = x
        self.frontend: Any
        self.in_memory = hasattr(x, "__dlpack__") or not all(hasattr(x, a) for a in ("shape", "dtype", "__getitem__"))
        self.frontend, self.array = adopted(name, x) if self.in_memory else (NUMPY, x)
        self.like = self.array if self.in_memory else HOST  # It has the library and the device of the store's parts.
        self.shape = tuple(map(int, self.array.shape))
        self.dtype = known_type(name, self.frontend.dtype(self.array) if self.in_memory else self._type_on_disk())

    def _type_on_disk(self) -> str:
        """The type that slicing gives. NIfTI and netCDF state that of the stored integers, which they scale."""
        return np.asarray(self.array[(slice(0, 1),) * len(self.shape)]).dtype.name

    def read(self, index: tuple[Any, ...]) -> Array:
        if self.in_memory:
            return self.array[index]
        part = adopted(self.name, np.asanyarray(self.array[index]))[1]
        if NUMPY.dtype(part) != self.dtype:
            raise TypeError(f"slices of {self.name} must keep one type, and were {self.dtype} but now {part.dtype}")
        return part

    def intact(self) -> Self:
        if is_tensor(self.array):
            self.frontend.intact(self.array)
        return self


class Out(Store):
    """An array that receives a result."""

    def _type_on_disk(self) -> str:
        """The stored type, as a file that scales its values would round them in silence."""
        return np.dtype(self.array.dtype).name

    def check_writable(self, x: Store, other_outs: Sequence[Store]) -> None:
        if not self.in_memory:
            same = [other.name for other in other_outs if _identity(other.given) == _identity(self.given)]
            if same:
                raise ValueError(f"{self.name} and {same[0]} are one array, and each result needs its own")
            return
        others = [x, *other_outs]
        if not self.frontend.is_writable(self.array):
            raise ValueError(f"{self.name} must be writable, and is read-only")
        shared = [other.name for other in others if other.in_memory and self._meets(other)]
        if shared:
            raise ValueError(f"{self.name} must not overlap {shared[0]}, in memory or in a mapped file")

    def may_be(self, x: Store, parts: Iterable[tuple[slice, ...]]) -> bool:
        """Whether it could be another handle of `x`. Addresses tell that in memory, and on disk only the values in
        those `parts` can."""
        if (self.in_memory and x.in_memory) or self.shape != x.shape:
            return False
        if self.frontend is not NUMPY or x.frontend is not NUMPY:
            return False
        if _identity(self.given) == _identity(x.given):
            return True
        return all(np.array_equal(self.array[part], x.array[part], equal_nan=True) for part in parts)

    def _meets(self, other: Store) -> bool:
        pair = self, other
        if any(is_tensor(each.array) and not each.frontend.is_plain(each.array) for each in pair):
            return False
        if self.frontend.library == other.frontend.library:
            return self.frontend.overlap(self.array, [other.array])
        if DLPACK in (self.frontend, other.frontend):
            return False
        written, read = (each.frontend.span(each.array) for each in pair)
        return pages.meet(written, read) or pages.meet_in_a_file(written, [read])


def _identity(x: Any) -> Hashable:
    """What two handles of one array on disk have in common."""
    library = type(x).__module__.partition(".")[0]
    if library == "h5py":
        return x.id
    if library == "zarr" and hasattr(x, "store_path"):
        return os.path.realpath(str(x.store_path).removeprefix("file://"))
    if library == "zarr":  # This is zarr before version 3.
        return os.path.join(getattr(x.store, "path", str(id(x.store))), x.path).rstrip("/")
    return id(x)


def adopted(name: str, x: Any) -> tuple[Any, Array]:
    frontend, x = arrays.adopt(name, x)
    if is_tensor(x):
        torch = sys.modules["torch"]
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be dense, not sparse or nested")
        if type(x) is not torch.Tensor and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            x = x.as_subclass(torch.Tensor)  # Such a subclass only carries notes, like MONAI's.
    return frontend, x
