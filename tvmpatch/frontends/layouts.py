"""Reading a permuted view, such as a tensor in PyTorch's channels_last format, where it lies."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np

from ..core.op import Buffer, Op
from ..core.plan import REMEMBERED, Shape

# An array's shape, and its strides in elements. None stands for one that will be copied, whatever its strides.
Memory = tuple[Shape, Shape] | None


class Fit(NamedTuple):
    op: Op
    permuted: tuple[bool, ...]  # These say which of its buffers have their axes in another order.


@functools.lru_cache(REMEMBERED)
def fit(op: Op, *arrays: Memory) -> Fit:
    """The layout of `op` that needs no copy of a view. `arrays` are its inputs, and its results if they exist."""
    buffers = [*op.inputs, *op.results]
    strided = [not _lies_as(memory, buffer, buffer) for memory, buffer in zip(arrays, buffers)]
    for other in op.layouts if any(strided) else ():
        theirs = [*other.inputs, *other.results]
        permuted = tuple(list(a.axes) != list(b.axes) for a, b in zip(buffers, theirs))
        fits = (_lies_as(*each) for each, changed in zip(zip(arrays, buffers, theirs), permuted) if changed)
        if any(map(min, strided, permuted)) and all(fits):
            return Fit(other, permuted)
    return Fit(op, (False,) * len(buffers))


def _lies_as(memory: Memory, buffer: Buffer, other: Buffer) -> bool:
    """Whether an array that is a reshape of `buffer` is dense with its axes in the order of `other`."""
    if memory:
        with contextlib.suppress(ValueError):
            view = np.lib.stride_tricks.as_strided(np.empty(0, np.uint8), *memory).reshape(buffer.shape, copy=False)
            return view.transpose([list(buffer.axes).index(name) for name in other.axes]).flags.c_contiguous
    return False
