"""The array library's own functions, for what goes around an operator. They are those that NumPy, PyTorch, JAX and
CuPy spell alike."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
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


def are_fixed(like: Array, *sizes: Any) -> bool:
    """Whether they are numbers, and not the symbols of a graph that serves other sizes too."""
    if arrays.is_tensor(like) and library(like).compiler.is_dynamo_compiling():  # there a symbol passes for an int
        shapes = library(like).fx.experimental.symbolic_shapes
        return hasattr(shapes, "has_static_value") and all(shapes.has_static_value(size) for size in sizes)
    return all(type(size) is int for size in sizes)


def typed(x: Array, dtype: Any) -> Array:
    return x.to(dtype) if arrays.is_tensor(x) else x.astype(dtype, copy=False)


def precise(x: Array) -> Array:
    """In float32 at least, as positions and sums need it."""
    return typed(x, library(x).promote_types(x.dtype, library(x).float32))


def rounded(x: Array, dtype: Any) -> Array:
    """A `precise` result in its features' type again."""
    return typed(x, dtype) if dtype.itemsize < 4 else x


def of_one_type(**named: Array) -> list[Array]:
    """Floats of one library, device and type. Under autocast, two types take the wider."""
    given = [*named.values()]
    if not any(map(calls.is_jax, given)):
        arrays.adopt_all(named)
    if _is_autocast(given[0]) and all(x.is_floating_point() for x in given):
        widest = functools.reduce(library(given[0]).promote_types, [x.dtype for x in given])
        given = [x.to(widest) for x in given]
    checks.floats(**{name: spec(x) for name, x in zip(named, given)})
    return given


def product(a: Array, b: Array) -> Array:
    """A matrix product in its factors' own type, which autocast would narrow."""
    if not _is_autocast(a):
        return typed(a @ b, a.dtype)  # NumPy would widen bfloat16
    with library(a).autocast(a.device.type, enabled=False):
        return a @ b


def recomputed_product(a: Array, make: Callable[..., Array], *inputs: Array) -> Array:
    """Likewise with `make(*inputs)`, which a backward pass makes again. The arrays are plain."""
    if arrays.is_tensor(a):
        return arrays.TORCH.recomputed_product(make, a, *inputs)
    return product(a, make(*inputs))


def are_plain(*given: Array) -> bool:
    """Whether no graph or transform is being made of what is done with them."""
    if any(map(arrays.is_tensor, given)):
        return all(map(arrays.is_tensor, given)) and arrays.TORCH.is_plain(*given) and not arrays.TORCH.is_transformed()
    return not any(map(calls.is_jax, given))


def need_only_a_cpu_kernel(*given: Any) -> bool:
    """Whether they are plain, on the CPU, and need no gradient."""
    if all(map(arrays.is_tensor, given)):
        return are_plain(*given) and given[0].is_cpu and not arrays.TORCH.is_watched(*given)
    return all(isinstance(each, np.ndarray) for each in given)


def copied_into(out: Array, result: Array, inputs: Sequence[Array]) -> Array:
    """With the checks of a kernel's `out`."""
    if calls.is_jax(result):
        raise TypeError("out cannot be filled: JAX's arrays never change")
    own = arrays.adopt_all({"the input": result, "out": out})[0]
    if are_plain(out, *inputs):
        arrays.result(own, *spec(result), inputs, out)
    arrays.check_out(own, *spec(result), out)
    out[...] = result
    return out


def _is_autocast(x: Array) -> bool:
    return arrays.is_tensor(x) and not x.is_meta and library(x).is_autocast_enabled(x.device.type)


def permuted(x: Array, *order: int) -> Array:
    return x.permute(order) if arrays.is_tensor(x) else x.transpose(order)


def dense(x: Array) -> Array:
    return x.contiguous() if arrays.is_tensor(x) else x if calls.is_jax(x) else library(x).ascontiguousarray(x)


def split(x: Array, length: int, axis: int) -> Sequence[Array]:
    """In pieces of that length, and a shorter last one."""
    if x.shape[axis] <= length:
        return [x]
    if arrays.is_tensor(x):
        return x.split(length, axis)
    return library(x).split(x, [*range(length, x.shape[axis], length)], axis)


def joined(parts: Sequence[Array], axis: int) -> Array:
    first = parts[0]
    if len(parts) == 1:
        return first
    if not _is_autocast(first):
        return library(first).cat(parts, axis) if arrays.is_tensor(first) else library(first).concatenate(parts, axis)
    with library(first).autocast(first.device.type, enabled=False):  # autocast to one half type refuses the other
        return library(first).cat(parts, axis)


def is_on_gpu(x: Array) -> bool:
    return x.is_cuda if arrays.is_tensor(x) else not (isinstance(x, np.ndarray) or calls.is_jax(x))


def is_captured(x: Array) -> bool:
    """Whether the stream of a tensor on a GPU is being captured as a CUDA graph."""
    with library(x).cuda.device(x.device):
        return library(x).cuda.is_current_stream_capturing()


def is_in_graph(x: Any) -> bool:
    """Whether it is a tensor that is being traced, compiled or exported."""
    return arrays.is_tensor(x) and (library(x).jit.is_tracing() or library(x).compiler.is_compiling())


def shapes_in_graph(table: Array, pixels: Any) -> list[list[Any]]:
    """Such a tensor's heights and widths, as sizes that the graph reads from it in each run."""
    torch = library(table)
    if torch.jit.is_tracing():
        return [[*row.unbind()] for row in table.long().unbind()]
    rows = table.tolist()
    for row in rows:
        for size in row:
            torch._check(size >= 1)
    torch._check(sum([math.prod(row) for row in rows]) == pixels, lambda: "the shapes must add up to the pixels")
    return rows


def counting(count: Any, like: Array) -> Array:
    """From 0."""
    return library(like).arange(count, **_as(like))


def filled(shape: tuple[Any, ...], value: float, like: Array) -> Array:
    return library(like).full(shape, value, **_as(like))


def _as(like: Array) -> dict[str, Any]:
    return {"dtype": like.dtype, "device": like.device} if arrays.is_tensor(like) else {"dtype": like.dtype}
