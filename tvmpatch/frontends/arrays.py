"""Finding an array's front end, and carrying arrays from one library to another."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..runtime.background import imported
from .base import Arrays, Frontend
from .direct import DirectFrontend
from .dlpack import DLPACK
from .libraries import Array, is_jax, is_tensor, library_of, not_an_array
from .numpy import NUMPY


def torch_frontend() -> Any:
    """PyTorch's front end. It is imported on first use, as it imports PyTorch and registers our operators."""
    compiler: Any = getattr(sys.modules["torch"], "compiler", None)  # The import below refuses a PyTorch without it.
    if hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling():
        from .torch import compiled  # torch.compile can follow this statement, but not `imported`.

        return compiled.TORCH
    return imported("tvmpatch.frontends.torch.frontend").TORCH


def frontend_of(x: Array) -> DirectFrontend:
    """The front end that can reach an array's memory. What is no array goes to NumPy's, which refuses it."""
    library = library_of(x)
    if library == "torch":
        return torch_frontend()
    return DLPACK if library == "dlpack" else NUMPY


def frontend_of_call(given: Sequence[Array]) -> Frontend:
    """JAX takes NumPy's arrays beside its own, in any place. Otherwise the first array decides."""
    if any(map(is_jax, given)):
        return imported("tvmpatch.frontends.jax.frontend").JAX
    return frontend_of(given[0])


def adopt(name: str, x: Array) -> tuple[DirectFrontend, Array]:
    """An argument's front end, and the argument as that front end takes it."""
    if library_of(x) is None:
        raise not_an_array(name, x)
    frontend = frontend_of(x)
    return frontend, frontend.adopt(name, x)


def adopt_all(named: Arrays) -> tuple[DirectFrontend, list[Array]]:
    """Several arguments must share their library and device."""
    frontend = frontend_of(next(iter(named.values())))
    return frontend, frontend.adopt_all(named)


def cast(x: Array, dtype: str) -> Array:
    """An adopted array in a type, dense, and with its gradient."""
    if is_tensor(x):
        return x.to(getattr(sys.modules["torch"], dtype)).contiguous()
    return frontend_of(x).dense(x, dtype)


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
    torch = sys.modules["torch"]
    if x.dtype == torch.bfloat16:
        return x.detach().view(torch.int16).numpy(force=True).view(imported("ml_dtypes").bfloat16)
    return x.numpy(force=True)


def moved(x: Array, like: Array) -> Array:
    """An adopted array in the library, and on the device, of another."""
    if is_tensor(like):
        return as_tensor(x).to(like.device)
    if isinstance(like, np.ndarray):
        return as_numpy(x)
    with DLPACK.selected(like):
        return DLPACK.namespace(like).asarray(x.detach() if is_tensor(x) else x)
