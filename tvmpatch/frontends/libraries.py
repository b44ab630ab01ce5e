"""Telling which library an array belongs to, without importing any."""

import sys
from typing import Any

import numpy as np

from ..backends import BACKENDS, Backend

Array = Any

JAX_HAS_NO_OUT = "out cannot be filled: JAX's arrays never change"


def is_tensor(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_jax(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("jax"), "Array", ()))


def dtype_name(x: Array) -> str:
    """The name of an array's type, without its library's prefix."""
    return str(x.dtype).rpartition(".")[2]


def dlpack_backend(x: Array) -> Backend | None:
    """The backend of a DLPack array in a device's own memory, or None if it lies in the host's."""
    kind = x.__dlpack_device__()[0]
    return next((backend for backend in BACKENDS.values() if kind in backend.dlpack_devices), None)


def library_of(x: Any) -> str | None:
    """Name the front end that can reach an array's memory. NumPy serves every DLPack array on the host."""
    if isinstance(x, np.ndarray):
        return "numpy"
    if is_tensor(x):
        return "torch"
    if hasattr(x, "__dlpack__"):
        return "dlpack" if dlpack_backend(x) else "numpy"
    return None


def not_an_array(name: str, x: object) -> TypeError:
    return TypeError(f"{name} must be a NumPy array, a tensor or a DLPack array, got {type(x).__name__}")
