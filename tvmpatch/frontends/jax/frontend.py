"""A public function's call on JAX's arrays, or on its tracers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core.op import Buffer, Op
from ...core.plan import REMEMBERED, Plan, Planner, Spec
from ..base import Arrays, Frontend, returned
from ..libraries import JAX_HAS_NO_OUT, is_jax
from ..numpy import NUMPY, numpy_name
from .primitive import run


class Jax(Frontend):
    def call(self, name: str, given: Arrays, options: dict[str, Any], out: Any) -> Any:
        """Outside a trace, JAX's arrays can be read into a NumPy array."""
        if isinstance(out, np.ndarray) and not any(isinstance(x, jax.core.Tracer) for x in given.values()):
            return NUMPY.call(name, given, options, out)
        return super().call(name, given, options, out)

    def arguments(self, planner: Planner, given: Arrays) -> Arrays:
        arrays = {key: x if is_jax(x) else _converted(key, x) for key, x in given.items()}
        shapes = [x.shape for x in arrays.values()]
        if not all(type(dim) is int for shape in shapes for dim in shape):
            raise TypeError(f"JAX's symbolic shapes are not supported, got {shapes}")
        return arrays

    def execute(self, plan: Plan, arrays: Arrays, out: Any) -> Any:
        op, operands, wanted = plan
        if out is not None:
            raise TypeError(JAX_HAS_NO_OUT)
        for buffer in (*op.results, *(each for each in op.inputs if each.dtype != "int64")):
            if not _has(buffer.dtype):
                raise TypeError(f"for the type {op.dtype}, this needs {buffer.dtype}: set jax_enable_x64, or cast it")
        return returned(_compiled(op, wanted)(*(arrays[operand] for operand in operands)))

    def dtype(self, x: jax.Array) -> str:
        return numpy_name(x.dtype)


JAX = Jax()


def _converted(name: str, x: Any) -> jax.Array:
    """Without its 64-bit types JAX rounds floats, as everywhere. But it would wrap large integers round."""
    converted = jnp.asarray(x)
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and not np.array_equal(x.astype(converted.dtype), x):
        raise TypeError(f"{name} holds integers that need {x.dtype}: set jax_enable_x64")
    return converted


def _has(dtype: str) -> bool:
    return numpy_name(jax.dtypes.canonicalize_dtype(dtype)) == dtype


@functools.lru_cache(REMEMBERED)
def _compiled(op: Op, wanted: tuple[Spec, ...]) -> Callable[..., Any]:
    """In one program, the reshapes copy nothing."""

    def tvmpatch(*inputs: jax.Array) -> list[jax.Array]:
        results = run(op, [_held(x, buffer) for x, buffer in zip(inputs, op.inputs)])
        return [x.reshape(spec.shape) for x, spec in zip(results, wanted)]

    return jax.jit(tvmpatch)


def _held(x: jax.Array, buffer: Buffer) -> jax.Array:
    """Where JAX has no int64, its two halves are a last axis."""
    x = x.reshape(buffer.shape)
    return x.astype(buffer.dtype) if _has(buffer.dtype) else jnp.stack([x, x >> 31], -1)
