"""The array library's own functions, for the little that a layer does around its operators.

Each works on NumPy, PyTorch, JAX and CuPy alike.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends import BACKENDS, CPU, Backend
from ..core.plan import Spec
from ..frontends import arrays
from ..frontends.dlpack import DLPACK
from ..frontends.libraries import JAX_HAS_NO_OUT, Array, dtype_name, is_jax, is_tensor
from . import checks


def namespace(x: Array) -> Any:
    """The module with the functions of an array's library."""
    if is_tensor(x):
        return sys.modules["torch"]
    if is_jax(x):
        return sys.modules["jax"].numpy
    return np if isinstance(x, np.ndarray) else DLPACK.namespace(x)


def adopted(name: str, x: Any, *ranks: int) -> Array:
    x = _as_array(name, x)
    checks.axes(name, spec(x), *ranks)
    return x


def shaped(name: str, x: Any, *shape: Any) -> Array:
    x = _as_array(name, x)
    checks.shaped(name, spec(x), shape, "for the other arguments")
    return x


def _as_array(name: str, x: Any) -> Array:
    return x if is_jax(x) else arrays.adopt(name, x)[1]


def spec(x: Array) -> Spec:
    return Spec(tuple(x.shape), dtype_name(x))


def are_fixed(like: Array, *sizes: Any) -> bool:
    """Whether they are numbers, and not the symbols of a graph that serves other sizes too."""
    if is_tensor(like) and namespace(like).compiler.is_dynamo_compiling():  # There a symbol passes for an int.
        shapes = namespace(like).fx.experimental.symbolic_shapes
        return hasattr(shapes, "has_static_value") and all(shapes.has_static_value(size) for size in sizes)
    return all(type(size) is int for size in sizes)


def typed(x: Array, dtype: Any) -> Array:
    return x.to(dtype) if is_tensor(x) else x.astype(dtype, copy=False)


def precise(x: Array) -> Array:
    """The array in float32 at least, as positions and sums need that."""
    return typed(x, namespace(x).promote_types(x.dtype, namespace(x).float32))


def rounded(x: Array, dtype: Any) -> Array:
    """A `precise` result in its features' type again."""
    return typed(x, dtype) if dtype.itemsize < 4 else x


def of_one_type(**named: Array) -> list[Array]:
    """Check that these are floats of one library, device and type. Under autocast, two types take the wider."""
    given = list(named.values())
    if not any(map(is_jax, given)):
        arrays.adopt_all(named)
    if _is_autocast(given[0]) and all(x.is_floating_point() for x in given):
        widest = functools.reduce(namespace(given[0]).promote_types, [x.dtype for x in given])
        given = [x.to(widest) for x in given]
    checks.floats(**{name: spec(x) for name, x in zip(named, given)})
    return given


def product(a: Array, b: Array) -> Array:
    """A matrix product in its factors' own type, which autocast would narrow."""
    if not _is_autocast(a):
        return typed(a @ b, a.dtype)  # NumPy would widen bfloat16.
    with namespace(a).autocast(a.device.type, enabled=False):
        return a @ b


def recomputed_product(a: Array, make: Callable[..., Array], *inputs: Array) -> Array:
    """The `product` of `a` and `make(*inputs)`, which a backward pass makes again. The arrays must be plain."""
    if is_tensor(a):
        return arrays.torch_frontend().recomputed_product(make, a, *inputs)
    return product(a, make(*inputs))


def are_plain(*given: Array) -> bool:
    """Whether no graph or transform is being made of what is done with these arrays."""
    if not any(map(is_tensor, given)):
        return not any(map(is_jax, given))
    frontend = arrays.torch_frontend()
    return all(map(is_tensor, given)) and frontend.is_plain(*given) and not frontend.is_transformed()


def need_only_a_cpu_kernel(*given: Any) -> bool:
    """Whether they are plain, on the CPU, and need no gradient."""
    if all(map(is_tensor, given)):
        return are_plain(*given) and given[0].is_cpu and not arrays.torch_frontend().is_watched(*given)
    return all(isinstance(each, np.ndarray) for each in given)


def copied_into(out: Array, result: Array, inputs: Sequence[Array]) -> Array:
    """Copy a result into `out`, after the checks that a kernel's `out` gets."""
    if is_jax(result):
        raise TypeError(JAX_HAS_NO_OUT)
    frontend = arrays.adopt_all({"the input": result, "out": out})[0]
    if are_plain(out, *inputs):
        frontend.result(*spec(result), inputs, out)
    frontend.check_out(*spec(result), out)
    out[...] = result
    return out


def _is_autocast(x: Array) -> bool:
    return is_tensor(x) and not x.is_meta and namespace(x).is_autocast_enabled(x.device.type)


def permuted(x: Array, *order: int) -> Array:
    return x.permute(order) if is_tensor(x) else x.transpose(order)


def dense(x: Array) -> Array:
    if is_tensor(x):
        return x.contiguous()
    return x if is_jax(x) else namespace(x).ascontiguousarray(x)


def split(x: Array, length: int, axis: int) -> Sequence[Array]:
    """Split an axis into pieces of that length, and a shorter last one."""
    if x.shape[axis] <= length:
        return [x]
    if is_tensor(x):
        return x.split(length, axis)
    return namespace(x).split(x, list(range(length, x.shape[axis], length)), axis)


def joined(parts: Sequence[Array], axis: int) -> Array:
    first = parts[0]
    if len(parts) == 1:
        return first
    if not _is_autocast(first):
        return namespace(first).cat(parts, axis) if is_tensor(first) else namespace(first).concatenate(parts, axis)
    with namespace(first).autocast(first.device.type, enabled=False):  # Autocast to one half type refuses the other.
        return namespace(first).cat(parts, axis)


def backend_of(x: Array) -> Backend:
    """The backend that will run a call on this array. Arrays with no memory, such as tracers, count as the CPU's."""
    if is_tensor(x):
        return BACKENDS.get(x.device.type, CPU)
    return CPU if is_jax(x) else arrays.frontend_of(x).device(x).backend


def is_captured(x: Array) -> bool:
    """Whether the stream of a tensor on a GPU is being captured as a CUDA graph."""
    with namespace(x).cuda.device(x.device):
        return namespace(x).cuda.is_current_stream_capturing()


def is_in_graph(x: Any) -> bool:
    """Whether it is a tensor that is being traced, compiled or exported."""
    return is_tensor(x) and (namespace(x).jit.is_tracing() or namespace(x).compiler.is_compiling())


def goes_to_onnx(x: Any) -> bool:
    """Whether it is a tensor that is being exported to ONNX."""
    return is_in_graph(x) and arrays.torch_frontend().is_exporting_to_onnx()


def counting(count: Any, like: Array) -> Array:
    """The first so many whole numbers, in the type and on the device of `like`."""
    return namespace(like).arange(count, **_as(like))


def filled(shape: tuple[Any, ...], value: float, like: Array) -> Array:
    return namespace(like).full(shape, value, **_as(like))


def _as(like: Array) -> dict[str, Any]:
    return {"dtype": like.dtype, "device": like.device} if is_tensor(like) else {"dtype": like.dtype}
