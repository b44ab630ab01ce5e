"""Inputs to time kernels on, and the check of their results."""

import importlib.util
from collections.abc import Sequence

import numpy as np

from ..backends import CPU, Backend
from ..core.dtypes import DTYPES
from ..core.op import Op
from ..frontends import arrays
from ..frontends.libraries import Array
from ..frontends.numpy import NUMPY
from ..workloads.entries import Entry


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _empty(shape: Sequence[int], dtype: str) -> np.ndarray:
    """An array that is aligned like the results that tvmpatch allocates."""
    if dtype == "bfloat16":
        importlib.import_module("ml_dtypes")  # This teaches NumPy the name.
    return NUMPY.empty(tuple(shape), dtype, None)


def sample(shape: Sequence[int], dtype: str) -> np.ndarray:
    """Values for an array that no operator reads."""
    array = _empty(shape, dtype)
    array[...] = np.random.default_rng(0).integers(0, 5, array.shape, np.int8)
    return array


def inputs_of(op: Op) -> list[np.ndarray]:
    inputs = [_empty(buffer.shape, buffer.dtype) for buffer in op.inputs]
    for seed, (array, buffer) in enumerate(zip(inputs, op.inputs)):
        array[...] = op.example_input(buffer, np.random.default_rng(seed))
    return inputs


def arguments(entry: Entry, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A kernel's inputs as those of the entry's function, which may take one that the kernel does not read."""
    known = dict(zip(entry.plan.operands, operands))
    return [known[name].reshape(spec.shape) if name in known else sample(*spec) for name, spec in entry.inputs.items()]


def poisoned(shape: Sequence[int], dtype: str) -> np.ndarray:
    """NaN, or an integer that no sample gives, so that an element that is never written shows."""
    array = _empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xA5 if DTYPES[dtype].integral else 0xFF
    return array


def to_tensor(array: np.ndarray, backend: Backend = CPU) -> Array:
    return arrays.as_tensor(array).to(backend.name)


def agrees(result: Array, expected: np.ndarray) -> bool:
    result = arrays.as_numpy(result).reshape(expected.shape)
    name = expected.dtype.name
    if np.array_equal(result, expected, equal_nan=name != "bfloat16"):
        return True
    tolerance = {"float16": 2e-3, "bfloat16": 2e-2}.get(name, 1e-5)
    wide = complex if DTYPES[name].parts == 2 else float
    return not DTYPES[name].integral and np.allclose(
        result.astype(wide), expected.astype(wide), tolerance, tolerance, True
    )
