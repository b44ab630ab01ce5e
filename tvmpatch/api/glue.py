"""The array library's own functions, for what goes around an operator. They are those that NumPy, PyTorch, JAX and
CuPy spell alike."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.plan import Spec
from ..frontends import arrays, calls
from ..frontends.base import Array, dtype_name
from . import checks


def library(x: Array) -> Any:
    if arrays.is_tensor(x):
        return sys.modules["torch"]
    return (
        sys.modules["jax"].numpy if calls.is_jax(x) else np if isinstance(x, np.ndarray) else arrays.ON_GPU.library(x)
    )


def adopted(name: str, x: Any, *ranks: int) -> Array:
    checks.axes(name, spec(x := _as_array(name, x)), *ranks)
    return x


def shaped(name: str, x: Any, *shape: Any) -> Array:
    checks.shaped(name, spec(x := _as_array(name, x)), shape, "for the other arguments")
    return x


def _as_array(name: str, x: Any) -> Array:
    return x if calls.is_jax(x) else arrays.adopt(name, x)[1]


def spec(x: Array) -> Spec:
    return Spec(tuple(x.shape), dtype_name(x))


def typed(x: Array, dtype: Any) -> Array:
    return x.to(dtype) if arrays.is_tensor(x) else x.astype(dtype, copy=False)


def precise(x: Array) -> Array:
    """As positions need it."""
    return typed(x, library(x).promote_types(x.dtype, library(x).float32))


def permuted(x: Array, *order: int) -> Array:
    return x.permute(order) if arrays.is_tensor(x) else x.transpose(order)


def dense(x: Array) -> Array:
    return x.contiguous() if arrays.is_tensor(x) else x if calls.is_jax(x) else library(x).ascontiguousarray(x)


def joined(parts: Sequence[Array], axis: int) -> Array:
    return (
        sys.modules["torch"].cat(parts, axis)
        if arrays.is_tensor(parts[0])
        else library(parts[0]).concatenate(parts, axis)
    )


def halved(x: Array, axis: int) -> Array:
    """The means of pairs along an axis. An odd one out is dropped."""
    pairs, before = x.shape[axis] // 2, (slice(None),) * axis
    x = x[(*before, slice(2 * pairs))].reshape(*x.shape[:axis], pairs, 2, *x.shape[axis + 1 :])
    first, second = x.unbind(axis + 1) if arrays.is_tensor(x) else library(x).moveaxis(x, axis + 1, 0)
    return (first + second) * 0.5


def counting(count: Any, like: Array) -> Array:
    """From 0."""
    return library(like).arange(count, **_as(like))


def filled(shape: tuple[Any, ...], value: float, like: Array) -> Array:
    return library(like).full(shape, value, **_as(like))


def _as(like: Array) -> dict[str, Any]:
    return {"dtype": like.dtype} | ({"device": like.device} if arrays.is_tensor(like) else {})
