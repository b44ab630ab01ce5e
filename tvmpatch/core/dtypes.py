"""The element types, and the types that sums and means of them have."""

from typing import NamedTuple

import numpy as np


class DType(NamedTuple):
    kind: str  # It is "bool", "int", "uint", "float" or "complex".
    size: int  # An element has so many bytes.
    storage: str  # A kernel loads this type. A complex number is two of it.

    @property
    def parts(self) -> int:
        return 2 if self.kind == "complex" else 1

    @property
    def integral(self) -> bool:
        return self.kind in ("bool", "int", "uint")


DTYPES = {
    "bool": DType("bool", 1, "uint8"),
    **{f"{kind}{8 * n}": DType(kind, n, f"{kind}{8 * n}") for kind in ("int", "uint") for n in (1, 2, 4, 8)},
    "float16": DType("float", 2, "float16"),
    "bfloat16": DType("float", 2, "uint16"),
    "float32": DType("float", 4, "float32"),
    "float64": DType("float", 8, "float64"),
    "complex64": DType("complex", 8, "float32"),
    "complex128": DType("complex", 16, "float64"),
}


def known_type(name: str, dtype: str) -> str:
    if dtype not in DTYPES:
        raise TypeError(f"{name} must have one of the types {', '.join(DTYPES)}, got {dtype}")
    return dtype


def real_type(dtype: str) -> str:
    """The type that products of `dtype` are computed in: `numpy.result_type(dtype, float32)`, per complex part."""
    info = DTYPES[dtype]
    return "float64" if info.storage == "float64" or (info.integral and info.size > 2) else "float32"


def can_overflow(dtype: str) -> bool:
    """Whether a few numbers of this type can add up to more than its `real_type` holds."""
    return not DTYPES[dtype].integral and dtype != "float16"


def wide_type(dtype: str) -> str:
    """The type that holds partial sums of products."""
    return dtype if DTYPES[dtype].parts == 2 else real_type(dtype)


def product_type(dtype: str) -> str:
    """The type of a result that is a sum of products."""
    return real_type(dtype) if DTYPES[dtype].integral else dtype


def words(number: str, dtype: str) -> tuple[int, ...]:
    """The bits, one word per part, that hold `number` in a `dtype` array."""
    info = DTYPES[dtype]
    if dtype == "bfloat16":  # NumPy lacks it. It is the upper half of a float32, rounded to even.
        (word,) = words(number, "float32")
        return ((word + 0x7FFF + (word >> 16 & 1)) >> 16,)
    value: complex
    if info.integral:
        value = int(number)
    else:
        value = complex(number) if info.parts == 2 else float(number)
    with np.errstate(over="ignore"):
        return tuple(np.array([value], dtype).view(f"i{info.size // info.parts}").tolist())


def sum_type(dtype: str) -> str:
    """The type of a plain sum, as in `numpy.sum`."""
    return {"bool": "int64", "int": "int64", "uint": "uint64"}.get(DTYPES[dtype].kind, dtype)
