"""Inputs to time kernels on, and the check of their results."""

import importlib.util
import platform
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..api.entries import Entry
from ..core import targets
from ..core.dtypes import DTYPES
from ..core.targets import Target
from ..core.workload import Workload
from ..runtime import arrays, gpu
from ..runtime.arrays import Array


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def hardware(target: Target) -> str:
    return gpu.name() if target.is_cuda else targets.cpu_info().get("model name", platform.machine())


def _empty(shape: Sequence[int], dtype: str) -> np.ndarray:
    """Aligned like the results that tvmpatch allocates."""
    if dtype == "bfloat16":
        importlib.import_module("ml_dtypes")  # teaches NumPy the name
    return arrays.NUMPY.empty(tuple(shape), dtype, None)


def sample(shape: Sequence[int], dtype: str, seed: int = 0) -> np.ndarray:
    """Small whole numbers, whose sums are exact in any order."""
    array = _empty(shape, dtype)
    array[...] = np.random.default_rng(seed).integers(0 if DTYPES[dtype].integral else -4, 5, array.shape, np.int8)
    return array


def inputs_of(w: Workload) -> list[np.ndarray]:
    inputs = [sample(buffer.shape, buffer.dtype, seed) for seed, buffer in enumerate(w.inputs)]
    return [inputs[0], abs(inputs[1]) + 1] if w.weights == "array" else inputs


def arguments(entry: Entry, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A kernel's inputs as those of the entry's function, which may take one that the kernel does not read."""
    known = dict(zip(entry.plan.operands, operands))
    return [known[name].reshape(spec.shape) if name in known else sample(*spec) for name, spec in entry.inputs.items()]


def poisoned(shape: Sequence[int], dtype: str) -> np.ndarray:
    """NaN, or an integer that no sample gives, so that an element that is never written shows."""
    array = _empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xA5 if DTYPES[dtype].integral else 0xFF
    return array


def to_tensor(array: np.ndarray, on_gpu: bool = False) -> Array:
    return arrays.as_tensor(array).cuda() if on_gpu else arrays.as_tensor(array)


def agrees(result: Array, expected: np.ndarray) -> bool:
    result, name = arrays.as_numpy(result).reshape(expected.shape), expected.dtype.name
    if np.array_equal(result, expected, equal_nan=name != "bfloat16"):
        return True
    tolerance = {"float16": 2e-3, "bfloat16": 2e-2}.get(name, 1e-5)
    wide = complex if DTYPES[name].parts == 2 else float
    return not DTYPES[name].integral and np.allclose(
        result.astype(wide), expected.astype(wide), tolerance, tolerance, True
    )


def bound(function: Callable[..., None], w: Workload, kernel: Workload, buffers: Sequence[Array]) -> Callable[[], Any]:
    """A compiled kernel on fixed buffers, the result last."""
    library, _ = arrays.adopt("out", buffers[-1])
    words = *map(library.address, buffers), *w.scalars(kernel), library.context(buffers[-1])
    return lambda buffers=buffers: function(*words)  # type: ignore[misc]  # holding the buffers keeps them alive
