"""A call's arrays: telling their library from their type, and finding a safe place for the result."""

import math
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dtypes import DTYPES
from ..runtime.shelter import imported
from .base import Array, Frontend, Shape
from .gpu import OnGpu
from .numpy import NumPy
from .torch.tensors import TORCH, is_tensor

NUMPY, ON_GPU = NumPy(), OnGpu()
FRONTENDS: list[Frontend] = [TORCH, ON_GPU, NUMPY]  # in the order in which they are offered an array
MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class TooLarge(ValueError, MemoryError):
    """A result that this machine cannot hold."""


def adopt(name: str, x: Array) -> tuple[Frontend, Array]:
    """An argument's library, and the argument as that library's array."""
    if type(x) is np.ndarray:
        return NUMPY, x
    for library in FRONTENDS:
        if (array := library.adopt(name, x)) is not None:
            return library, array
    raise TypeError(f"{name} must be a NumPy array, a tensor or a DLPack array, got {type(x).__name__}")


def adopt_all(named: dict[str, Array]) -> tuple[Frontend, list[Array]]:
    """The one library and device that all the arguments must share."""
    (first, x), *others = named.items()
    library, x = adopt(first, x)
    arrays = [x]
    for name, other in others:
        theirs, other = adopt(name, other)
        if theirs is not library:
            raise TypeError(f"{name} is a {type(other).__name__} and {first} a {type(x).__name__}; they must be alike")
        if getattr(other, "device", None) != getattr(x, "device", None):
            raise ValueError(f"{name} is on {other.device} and {first} on {x.device}; they must be on one device")
        arrays.append(other)
    return library, arrays


def result(library: Frontend, shape: Shape, dtype: str, inputs: Sequence[Array], out: Array | None) -> Array:
    """A new array for the result, or `out` once it is known to be safe to fill."""
    if out is None:
        nbytes = math.prod(shape) * DTYPES[dtype].size
        try:
            if nbytes > MEMORY and library.gpu(inputs[0]) is None:
                raise MemoryError
            return library.empty(shape, dtype, inputs[0])
        except MemoryError:
            raise TooLarge(f"the result, of shape {shape}, needs {nbytes / 2**30:.1f} GiB: too much memory") from None
    _, (_, out) = adopt_all({"the input": inputs[0], "out": out})
    check_out(library, shape, dtype, out)
    if not library.is_dense(out):
        raise ValueError("out must be C-contiguous, aligned and in the machine's byte order")
    if not library.is_writable(out):
        raise ValueError("out must be writable, and is read-only")
    if library.overlap(out, inputs):
        raise ValueError("out must not overlap an input, in memory or in a mapped file")
    library.will_write(out)
    return out


def results(library: Frontend, specs: Sequence[tuple[Shape, str]], inputs: Sequence[Array], out: Any) -> list[Array]:
    """Likewise for each result. With several, `out` is a tuple."""
    if len(specs) == 1:
        return [result(library, *specs[0], inputs, out)]
    found: list[Array] = []
    for (shape, dtype), each in zip(specs, [None] * len(specs) if out is None else outs(out, len(specs))):
        found.append(result(library, shape, dtype, [*inputs, *found], each))
    return found


def outs(out: Any, count: int) -> Sequence[Array]:
    if count > 1 and not (isinstance(out, tuple | list) and len(out) == count):
        raise TypeError(f"out must be a tuple of {count} arrays")
    return out if count > 1 else [out]


def returned(filled: Sequence[Array], out: Any = None) -> Any:
    return out if out is not None else filled[0] if len(filled) == 1 else tuple(filled)


def check_out(library: Frontend, shape: Shape, dtype: str, out: Array) -> None:
    if tuple(out.shape) != shape:
        raise ValueError(f"out must have the shape {shape}, got {tuple(out.shape)}")
    if library.dtype(out) != dtype:
        raise TypeError(f"out must have the type {dtype}, got {library.dtype(out)}")


def cast(x: Array, dtype: str) -> Array:
    """An adopted array in a type, dense, and with its gradient."""
    if is_tensor(x):
        return x.to(getattr(sys.modules["torch"], dtype)).contiguous()
    return adopt("x", x)[0].dense(x, dtype)


def as_tensor(x: Array) -> Array:
    """An adopted array as a tensor, on its own memory where PyTorch can take that."""
    torch = imported("torch")
    if not isinstance(x, np.ndarray):
        return x if is_tensor(x) else torch.from_dlpack(x)
    dtype = NUMPY.dtype(x)
    x = NUMPY.dense(x, dtype) if x.flags.writeable else np.array(x, dtype, order="C")
    return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) if dtype == "bfloat16" else torch.from_numpy(x)


def as_numpy(x: Array) -> np.ndarray:
    """An adopted array in NumPy, on its own memory if that is the host's. A gradient stays behind."""
    if not is_tensor(x):
        return x if isinstance(x, np.ndarray) else np.from_dlpack(x, device="cpu")
    if TORCH.dtype(x) == "bfloat16":
        return x.detach().view(sys.modules["torch"].int16).numpy(force=True).view(imported("ml_dtypes").bfloat16)
    return x.numpy(force=True)


def moved(x: Array, like: Array) -> Array:
    """An adopted array in the library, and on the device, of another."""
    if is_tensor(like):
        return as_tensor(x).to(like.device)
    if isinstance(like, np.ndarray):
        return as_numpy(x)
    with ON_GPU.selected(like):
        return ON_GPU.library(like).asarray(x.detach() if is_tensor(x) else x)


def table_beside(table: np.ndarray, like: Array) -> Array:
    """Likewise for a few numbers that a kernel reads, without waiting for a GPU."""
    library = adopt("x", like)[0]
    return table if library.gpu(like) is None else library.uploaded(table, like)
