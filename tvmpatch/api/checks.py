"""Checks of the arguments that the functions share. Each names the argument, what came and what is needed.

torch.compile follows some of these, and in PyTorch 2.6 it cannot follow a `|` between types or dictionaries, nor
the properties of an `Axis`.
"""

import functools
import math
import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dtypes import DTYPES
from ..core.formula import Formula, refuse
from ..core.geometry import Axis, Dim, slide
from ..core.plan import Spec
from ..ops.parts.windowed import Patches

Ints = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

LARGEST = 2**31 - 1  # No parameter, extent of a window or number of taps may be larger.
LARGEST_SIZE = 2**48
PAD_MODES = Patches.options["pad_mode"]


def integer(name: str, value: Any, least: int = 1) -> int:
    is_whole = isinstance(value, int) or (hasattr(value, "__index__") and not is_sequence(value))
    if isinstance(value, (bool, np.bool_)) or not is_whole:
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if not least <= number <= LARGEST:
        raise ValueError(f"{name} must be from {least} to {LARGEST}, got {number}")
    return number


def fixed(name: str, size: Dim) -> int:
    """One of an array's sizes that is part of a kernel."""
    if isinstance(size, Formula):
        raise ValueError(f"shape may leave only a batch or a spatial axis free, not {name}")
    return integer(name, size)


def is_sequence(value: Any) -> bool:
    if isinstance(value, int):  # torch.compile cannot ask a symbolic one for an attribute.
        return False
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def per_axis(name: str, value: Any, rank: int) -> list[Any]:
    if not is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(f"{name} must be one value, or one for each of the {rank} spatial axes, got {value!r}")
    return list(value)


def integers(name: str, value: Any, rank: int, least: int = 1) -> list[int]:
    return [integer(name, item, least) for item in per_axis(name, value, rank)]


def sizes(name: str, value: Any, rank: int, least: int = 1) -> list[Dim]:
    """Like `integers`, but up to `LARGEST_SIZE`, and symbols stay symbols."""
    items = per_axis(name, value, rank)
    items = [item.item() if hasattr(item, "dtype") and not is_sequence(item) else item for item in items]
    if any(
        isinstance(item, bool) or not (hasattr(item, "__index__") or isinstance(item, Formula)) or is_sequence(item)
        for item in items
    ):
        raise TypeError(f"{name} must hold integers, got {value!r}")
    for item in items:
        refuse(item < least, f"{name} must be at least {least} on each axis", lambda: f", got {value!r}")
    if any(type(item) is int and item > LARGEST_SIZE for item in items):
        raise ValueError(f"{name} must be at most {LARGEST_SIZE} on each axis, got {value!r}")
    return items


def shape(name: str, value: Any, rank: int | None = None) -> tuple[Dim, ...]:
    if not is_sequence(value) or len(value) != (rank or len(value)):
        raise ValueError(f"{name} must be a shape{f' of {rank} axes' if rank else ''}, got {value!r}")
    return tuple(sizes(name, value, len(value), 0))


def by_side(padding: Any) -> Any:
    """(top, left, bottom, right) as a pair per axis."""
    return [padding[0::2], padding[1::2]] if is_sequence(padding) and len(padding) == 4 else padding


def word(name: str, value: Any, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return str(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (int, np.bool_, np.integer)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def order(value: Any) -> str:
    if not isinstance(value, str) or sorted(value) != sorted("ncko"):
        raise ValueError(f"order must be a permutation of 'ncko', got {value!r}")
    return str(value)


def number(name: str, value: Any, dtype: str) -> str:
    """A constant for a `dtype` array, as `Workload` keeps it."""
    if not isinstance(value, (numbers.Number, np.bool_)) and type(value).__name__ not in ("SymFloat", "SymInt"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    kind = DTYPES[dtype].kind
    given = value.item() if isinstance(value, np.generic) else value
    if isinstance(given, complex) and kind != "complex":
        raise TypeError(f"{name} must be real for a {dtype} array, got {value!r}")
    if not DTYPES[dtype].integral:
        if isinstance(given, int) and abs(given) > sys.float_info.max:
            raise ValueError(f"{name} must fit a floating-point number, got an integer of {given.bit_length()} bits")
        text = repr(complex(given) if kind == "complex" else float(given))
        return "0" if text in ("0.0", "0j") else text
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= given <= high or given != int(given):
        raise ValueError(f"{name} must be a whole number from {low} to {high} for a {dtype} array, got {value!r}")
    return str(int(given))


def mode_for(padding: Any, rank: int, pad_mode: Any) -> str:
    """With no padding all the modes are alike, and zeros has the fastest kernels."""
    mode = word("pad_mode", pad_mode, PAD_MODES)
    return "zeros" if paddings("padding", padding, rank) == [(0, 0)] * rank else mode


def pad_value(pad_mode: Any, value: Any, dtype: str) -> str:
    mode = word("pad_mode", pad_mode, PAD_MODES)
    constant = number("pad_value", value, dtype)
    if mode != "zeros" and constant != "0":
        raise ValueError(f"pad_value needs pad_mode 'zeros', got {value!r} with {mode!r}")
    return constant


def image(name: str, x: Spec, channels_last: bool = False) -> tuple[Dim, Dim, tuple[Dim, ...]]:
    """The batch, the channels and the size of an image."""
    if not 3 <= len(x.shape) <= 5:
        layout = "(N, *size, C)" if channels_last else "(N, C, *size)"
        raise ValueError(f"{name} must be {layout} with 1 to 3 spatial axes, got the shape {x.shape}")
    return (x.shape[0], x.shape[-1], x.shape[1:-1]) if channels_last else (x.shape[0], x.shape[1], x.shape[2:])


def shaped(name: str, x: Spec, shape: Sequence[Dim], why: str = "for these windows") -> None:
    if x.shape != tuple(shape):
        raise ValueError(f"{name} must have the shape {tuple(shape)} {why}, got {x.shape}")


def axes(name: str, x: Spec, *counts: int) -> None:
    if len(x.shape) not in counts:
        raise ValueError(f"{name} must have {' or '.join(map(str, counts))} axes, got the shape {x.shape}")


def paddings(name: str, value: Any, rank: int, least: int = 0) -> list[str | tuple[int, int]]:
    if isinstance(value, str):
        kind = word(name, value.lower(), ("valid", "same", "cover"))
        return [(0, 0) if kind == "valid" else kind] * rank
    pairs = [item if is_sequence(item) else (item, item) for item in per_axis(name, value, rank)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"{name} must hold an integer or a (before, after) pair for each axis, got {value!r}")
    return [(integer(name, before, least), integer(name, after, least)) for before, after in pairs]


def windows(size: Sequence[Dim], crop: bool = False, **arguments: Any) -> tuple[Axis, ...]:
    """Lay windows over `size`. `arguments` are the kernel size, stride, padding and dilation in that order, under the
    caller's names. With `crop`, padding may be negative."""
    rank = len(size)
    kernel, stride, padding, dilation = arguments.items()
    kernels, strides, dilations = (integers(name, value, rank) for name, value in (kernel, stride, dilation))
    pads = paddings(*padding, rank, -LARGEST if crop else 0)
    dilations = [1 if taps == 1 else step for taps, step in zip(kernels, dilations)]
    laid = tuple(map(slide, size, kernels, strides, dilations, pads))
    if math.prod(kernels) > LARGEST or any(step * (taps - 1) >= LARGEST for taps, step in zip(kernels, dilations)):
        raise ValueError(
            f"{kernel[0]} {kernel[1]!r} is too large: a window has at most {LARGEST} taps, and spans no more"
        )

    def too_small(axis: Axis) -> str:
        return (
            f": {kernel[0]} {kernel[1]!r} with {dilation[0]} {dilation[1]!r} "
            f"spans {axis.extent}, more than the size {axis.size} with {padding[0]} {padding[1]!r}"
        )

    for i, axis in enumerate(laid):
        refuse(axis.size < 1, "the image must not be empty", lambda: f", got the size {tuple(size)}")
        refuse(axis.windows < 1, f"no window fits on spatial axis {i}", functools.partial(too_small, axis))
    return laid


def shifted(laid: Sequence[Axis], shifts: Any) -> tuple[Axis, ...]:
    """Add one range of shifts to each axis."""
    ranges = per_axis("shifts", shifts, len(laid))
    if not all(isinstance(each, range) for each in ranges):
        raise TypeError(f"shifts must hold one range per spatial axis, got {shifts!r}")
    if not all(each and max(abs(each[0]), abs(each[-1])) <= LARGEST // 2 for each in ranges):
        raise ValueError(f"each range of shifts must not be empty, and stay within {LARGEST // 2} of 0, got {shifts!r}")
    return tuple(
        axis._replace(shifts=len(each), first=each.start, step=each.step if len(each) > 1 else 1)
        for axis, each in zip(laid, ranges)
    )


def floats(**arrays: Spec) -> None:
    """Check that these arrays are floats of one type."""
    (first, a), *others = arrays.items()
    for name, other in others:
        real_pair(first, a, name, other)
    if DTYPES[a.dtype].kind != "float":
        raise TypeError(f"{first} must be float16, bfloat16, float32 or float64, got {a.dtype}")


def read_as(name: str, x: Spec) -> str:
    """The type in which a layer reads coordinates or weights: their own, or float32 for whole numbers."""
    if DTYPES[x.dtype].kind == "complex":
        raise TypeError(f"{name} must be real, got {x.dtype}")
    return "float32" if DTYPES[x.dtype].integral else x.dtype


def not_empty(name: str, size: Sequence[Dim]) -> tuple[Dim, ...]:
    """The size of an image that points are to read."""
    for each in size:
        refuse(each < 1, f"{name} must not be empty", lambda: f", got the size {tuple(size)}")
    return tuple(size)


def per_group(channels: Dim, groups: int) -> int:
    channels = fixed("the channels", channels)
    if channels % groups:
        raise ValueError(f"the {groups} groups must divide the {channels} channels")
    return channels // groups


def real_pair(first: str, a: Spec, second: str, b: Spec) -> None:
    if a.dtype != b.dtype:
        raise TypeError(f"{first} and {second} must have one type, got {a.dtype} and {b.dtype}")
    if DTYPES[a.dtype].kind == "complex":
        raise TypeError(f"{first} and {second} must be real, got {a.dtype}")


def comparable(first: str, a: Spec, second: str, b: Spec) -> None:
    real_pair(first, a, second, b)
    if a.shape != b.shape:
        raise ValueError(f"{first} and {second} must have one shape, got {a.shape} and {b.shape}")
    if image(first, a)[1] < 1:
        raise ValueError(f"{first} must have a channel, got the shape {a.shape}")
