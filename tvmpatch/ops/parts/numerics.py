"""Conversions between the types that arrays hold and the types that kernels compute in."""

import numpy as np

from ...core.dtypes import DTYPES
from .late import tirx
from .stages import Expr


def widen(value: Expr, dtype: str, to: str) -> Expr:
    """An element of a `dtype` array as a number of type `to`."""
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", value.astype("uint32") << _u32(16))
    if dtype == "bool":
        value = tirx.min(value, tirx.const(1, "uint8"))  # any byte but 0 is true
    return value.astype(to)


def narrow(value: Expr, dtype: str) -> Expr:
    """A number as an element of a `dtype` array, rounded half to even."""
    info, source = DTYPES[dtype], str(value.ty.dtype)
    if dtype == "bfloat16":
        word = tirx.reinterpret("uint32", value)
        rounded = (word + _u32(0x7FFF) + ((word >> _u32(16)) & _u32(1))) >> _u32(16)
        is_nan = (word & _u32(0x7FFFFFFF)) > _u32(0x7F800000)
        return tirx.Select(is_nan, _u32(0x7FC0), rounded).astype("uint16")
    if info.integral and source.startswith("float"):
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        ceiling = float(high) if float(high) <= high else float(np.nextafter(float(high), 0))
        value = tirx.max(tirx.min(tirx.nearbyint(value), tirx.const(ceiling, source)), tirx.const(float(low), source))
    return value.astype(info.storage)


def rounded_quotient(whole: Expr, rest: Expr, count: Expr) -> Expr:
    """`whole + rest / count` in integers, rounded half to even."""
    floor, twice_left = whole + rest // count, rest % count * 2
    return floor + tirx.Select(twice_left + (floor & 1) > count, floor * 0 + 1, floor * 0)


def bits_type(dtype: str) -> str:
    info = DTYPES[dtype]
    return f"uint{8 * info.size // info.parts}"


def _u32(value: int) -> Expr:
    return tirx.const(value, "uint32")
