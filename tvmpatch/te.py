"""The functions on TVM's `te.Tensor`s, as in topi: each gives the `te.compute` that defines it, with no schedule."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from . import compiler  # noqa: F401  # It imports TVM with care.

# isort: split
from tvm import sym, te, tirx

from .api.function import FUNCTIONS, PARAMETERS
from .core import symbol
from .core.dtypes import DTYPES
from .core.op import Buffer
from .core.plan import PLANNERS, Spec, explaining, plan
from .ops.parts.numerics import bits_type, narrow, widen
from .ops.parts.stages import GIVEN, Expr, long


class _Size(symbol.Symbol):
    """A size that is a TVM expression."""

    absolute = tirx.abs

    @classmethod
    def of(cls, size: Any) -> Any:
        if isinstance(size, tirx.IntImm):
            return size.value
        is_expression = hasattr(size, "astype") and hasattr(size, "ty")
        return cls(size.astype("int64")) if is_expression else size


def _on_tensors(name: str) -> Callable[..., te.Tensor]:
    """The public function of that name, for `te.Tensor`s."""

    @functools.wraps(FUNCTIONS[name], assigned=("__doc__",), updated=())
    def function(*args: Any, **kwargs: Any) -> te.Tensor:
        given, options = PARAMETERS[name].sort(args, kwargs)
        with explaining(PLANNERS[name].label):
            wrong = [key for key, x in given.items() if not isinstance(x, te.Tensor)]
            if wrong:
                raise TypeError(f"{wrong[0]} must be a te.Tensor, got {type(given[wrong[0]]).__name__}")
            specs = {key: Spec(tuple(map(_Size.of, x.shape)), str(x.dtype)) for key, x in given.items()}
            options = {key: symbol.mapped(_Size.of, each) for key, each in options.items()}
            op, operands, wanted = plan(name, specs, options)
        op = op.with_dims(map(symbol.value, op.dims))
        token = GIVEN.set({b.name: functools.partial(_read, given[key]) for key, b in zip(operands, op.inputs)})
        try:
            defined = op.define(*(tirx.const(word, "int64").astype("uint64") for word in op.words))
        finally:
            GIVEN.reset(token)
        results = [
            _as(spec, each.tensor, PLANNERS[name].label) for spec, each in zip(wanted, defined[len(op.inputs) :])
        ]
        return tuple(results) if len(results) > 1 else results[0]

    function.__name__ = function.__qualname__ = PLANNERS[name].label
    return function


def _as(wanted: Spec, result: te.Tensor, name: str) -> te.Tensor:
    """A definition's result, in the function's shape and type."""
    shape = [long(symbol.value(dim)) for dim in wanted.shape]
    if _are_equal(shape, result.shape) and str(result.dtype) == wanted.dtype:
        return result
    return te.compute(shape, lambda *at: _number(result(*_moved(at, shape, result.shape)), wanted.dtype), name)


def _are_equal(shape: Sequence[Expr], other: Sequence[Expr]) -> bool:
    pairs = ([long(size).astype("int64") for size in pair] for pair in zip(shape, other))
    return len(shape) == len(other) and all(sym.Analyzer().can_prove_equal(*pair) for pair in pairs)


def _moved(index: Sequence[Expr], shape: Sequence[Expr], other: Sequence[Expr]) -> Sequence[Expr]:
    """The same element of a reshape."""
    if _are_equal(shape, other):
        return index
    flat = functools.reduce(lambda flat, axis: flat * axis[1] + axis[0], zip(index, shape), long(0))
    return [flat // math.prod(other[i + 1 :], start=long(1)) % extent for i, extent in enumerate(other)]


def _read(tensor: te.Tensor, buffer: Buffer, storage: str, *index: Expr) -> Expr:
    """An element as a kernel would load it."""
    number = tensor(*_moved(index, buffer.shape, tensor.shape))
    if buffer.dtype == "bfloat16":
        loaded = narrow(number.astype("float32"), "bfloat16")
    else:
        loaded = number.astype(DTYPES[buffer.dtype].storage)
    return loaded if str(loaded.ty.dtype) == storage else tirx.reinterpret(storage, loaded)


def _number(stored: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return widen(stored, dtype, "float32").astype(dtype)
    is_bits = str(stored.ty.dtype) == bits_type(dtype) != DTYPES[dtype].storage
    return tirx.reinterpret(dtype, stored) if is_bits else stored.astype(dtype)


_functions = {planner.label: _on_tensors(name) for name, planner in PLANNERS.items() if planner.listed}
globals().update(_functions)
__all__ = sorted(_functions)
