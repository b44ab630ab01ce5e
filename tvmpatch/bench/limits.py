"""What the machine can do at best: move a kernel's bytes, or multiply float32 matrices."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..core import targets
from ..core.op import Op
from ..frontends.arrays import NUMPY
from ..measure import data
from ..measure.timing import Call
from ..runtime import toolchain
from ..runtime.library import Library

MODES = ("cached", "prefetched", "streamed")  # as in traffic.c


def ways(w: Op, on_gpu: bool) -> tuple[dict[str, Call], float]:
    """Calls to time. The limit is the fastest one's time, times the factor."""
    if not w.products:
        return copies(w, on_gpu) if on_gpu else traffic(w), 1
    calls, products = matrix_products(on_gpu)
    return calls, w.products / products


def traffic(w: Op) -> dict[str, Call]:
    """Ways to read the inputs once and write the results once, on the CPU."""
    written = sum(buffer.nbytes for buffer in w.results)
    read = min(w.nbytes - written, written) if w.name == "extract" else w.nbytes - written  # it may skip pixels
    held = [data.sample([nbytes], "uint8") for nbytes in (read, written)]
    words = NUMPY.address(held[0]), read, NUMPY.address(held[1]), written

    def way(mode: int, threads: int) -> Call:
        return lambda held=held: _traffic()(*words, mode, threads)  # type: ignore[misc]

    alone = {"one core": way(0, 1)} if w.nbytes < 2**20 else {}
    return {name: way(mode, NUMPY.context(held[0])) for mode, name in enumerate(MODES)} | alone


def copies(w: Op, on_gpu: bool) -> dict[str, Call]:
    """A copy of the workload's bytes, half read and half written: for a GPU, or where there is no C compiler."""
    source, sink = (data.sample([max(w.nbytes // 8, 1)], "float32") for _ in range(2))
    if not data.has_torch():
        return {"NumPy": functools.partial(sink.__setitem__, ..., source)}
    return {"PyTorch": functools.partial(data.to_tensor(sink, on_gpu).copy_, data.to_tensor(source, on_gpu))}


def matrix_products(on_gpu: bool) -> tuple[dict[str, Call], int]:
    """Each library's product of two square matrices, and its number of multiply-adds."""
    size = 8192 if on_gpu else 1024
    matrix = data.sample([size, size], "float32")
    matrices = {} if on_gpu else {"NumPy": matrix}
    if data.has_torch():
        matrices["PyTorch"] = data.to_tensor(matrix, on_gpu)
    return {name: functools.partial(each.__matmul__, each) for name, each in matrices.items()}, size**3


@functools.cache
def _traffic() -> Callable[..., None]:
    with tempfile.TemporaryDirectory(prefix="tvmpatch-") as folder:
        objects, library = Path(folder, "traffic.o"), Path(folder, "traffic.so")
        flags = "-O3", "-march=native", "-fPIC", "-fopenmp", f"-I{toolchain.RUNTIME}"
        source = Path(__file__).with_name("traffic.c")
        toolchain.execute(*toolchain.tool("gcc", targets.host()), *flags, "-c", source, "-o", objects)
        toolchain.link([objects], targets.host(), library)
        return Library(library).function()
