"""What the machine can do at best: copy the same bytes, or multiply float32 matrices."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..core.op import Op
from ..measure import data
from ..measure.timing import Call


def copies(w: Op, on_gpu: bool) -> dict[str, Call]:
    """Ways to move the workload's bytes, half read and half written, between two existing buffers on all cores."""
    source, sink = (data.sample([max(w.nbytes // 8, 1)], "float32") for _ in range(2))
    calls: dict[str, Call] = {}
    if data.has_torch():
        calls["PyTorch"] = functools.partial(data.to_tensor(sink, on_gpu).copy_, data.to_tensor(source, on_gpu))
    if not on_gpu:
        parts = [np.array_split(array, _cores()) for array in (sink, source)]
        calls["NumPy"] = lambda: list(_pool().map(np.copyto, *parts))
    return calls


def matrix_products(on_gpu: bool) -> tuple[dict[str, Call], int]:
    """Each library's product of two square matrices, and its number of multiply-adds."""
    size = 8192 if on_gpu else 1024
    matrix = data.sample([size, size], "float32")
    matrices = {} if on_gpu else {"NumPy": matrix}
    if data.has_torch():
        matrices["PyTorch"] = data.to_tensor(matrix, on_gpu)
    return {name: functools.partial(each.__matmul__, each) for name, each in matrices.items()}, size**3


def _cores() -> int:
    return len(os.sched_getaffinity(0))


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_cores())
