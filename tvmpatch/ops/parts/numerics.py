"""Conversions between the types that arrays hold and the types that kernels compute in."""

import math

import numpy as np

from ...core.dtypes import DTYPES
from .lazy_tvm import tirx
from .stages import Expr


def widen(value: Expr, dtype: str, to: str) -> Expr:
    """An element of a `dtype` array as a number of type `to`."""
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", value.astype("uint32") << _u32(16))
    if dtype == "bool":
        value = tirx.min(value, tirx.const(1, "uint8"))  # Any byte but 0 is true.
    return value.astype(to)


def narrow(value: Expr, dtype: str) -> Expr:
    """A number as an element of a `dtype` array, rounded half to even."""
    info = DTYPES[dtype]
    source = str(value.ty.dtype)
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


def weighted(value: Expr, weight: Expr) -> Expr:
    """Their product. A term of weight 0 is left out, even if it is NaN or infinite."""
    zero = tirx.const(0, str(value.ty.dtype))
    return tirx.Select(tirx.NE(weight, zero), value, zero) * weight


def saturated(mean: Expr, *sums: Expr) -> Expr:
    """A mean that is finite wherever the sums that it comes from are. Its last rounding could overflow."""
    dtype = str(mean.ty.dtype)
    high, low = (tirx.const(float(limit), dtype) for limit in (np.finfo(dtype).max, np.finfo(dtype).min))
    finite = tirx.all(*(tirx.abs(each) <= high for each in sums))
    return tirx.Select(finite, tirx.max(tirx.min(mean, high), low), mean)


def rounded_quotient(whole: Expr, rest: Expr, count: Expr) -> Expr:
    """`whole + rest / count` in integers, rounded half to even."""
    floor, twice_left = whole + rest // count, rest % count * 2
    return floor + tirx.Select(twice_left + (floor & 1) > count, floor * 0 + 1, floor * 0)


def decay(x: Expr) -> Expr:
    """`exp(x)` for `x <= 0`. In float32 it is a power of 2 times a series, as the C library's has no vectors."""
    if str(x.ty.dtype) != "float32":
        return tirx.exp(x)
    power = tirx.nearbyint(x * _f32(1 / math.log(2)))
    short = 355 / 512  # The multiples of this part of log(2) are exact.
    rest = x - power * _f32(short) - power * _f32(math.log(2) - short)
    return tirx.Select(x < _f32(-87), _f32(0), _scaled_series(rest, [1 / math.factorial(i) for i in range(8)], power))


def halving(x: Expr) -> Expr:
    """`exp2(x)` for a float32 `x <= 0`, in the same way."""
    power = tirx.nearbyint(x)
    factors = [math.log(2) ** i / math.factorial(i) for i in range(7)]
    return tirx.Select(x < _f32(-125), _f32(0), _scaled_series(x - power, factors, power))


def _scaled_series(x: Expr, factors: list[float], power: Expr) -> Expr:
    """The polynomial of those factors, the lowest first, times 2 to a whole `power`."""
    series = _f32(factors[-1])
    for factor in reversed(factors[:-1]):
        series = series * x + _f32(factor)
    # Adding 2**23 puts a whole number in the last bits, from where it moves into the exponent.
    return series * tirx.reinterpret("float32", tirx.reinterpret("uint32", power + _f32(2**23 + 127)) << _u32(23))


def exponential(x: Expr) -> Expr:
    """`exp(x)` for any `x`. The series of `decay` holds until float32 overflows."""
    if str(x.ty.dtype) != "float32":
        return tirx.exp(x)
    return tirx.Select(x > _f32(89), _f32(math.inf), decay(x))


def bits_type(dtype: str) -> str:
    info = DTYPES[dtype]
    return f"uint{8 * info.size // info.parts}"


def _f32(value: float) -> Expr:
    return tirx.const(value, "float32")


def _u32(value: int) -> Expr:
    return tirx.const(value, "uint32")
