"""What the machine can do at best: move a kernel's bytes, or do its multiply-adds."""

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

MODES = "cached", "prefetched to L2", "prefetched to L1", "streamed"  # as in traffic.c
STREAMS = 1, 4, 8  # likewise
PRODUCTS = 2**28  # the multiply-adds that the cores' peak is timed on


def ways(w: Op, on_gpu: bool) -> tuple[dict[str, Call], float]:
    """Calls to time. The limit is the fastest one's time, times the factor."""
    if not w.products:
        return copies(w, on_gpu) if on_gpu else traffic(w), 1
    call, products = matrix_product_on_gpu() if on_gpu else peak()
    return {"multiply-adds": call}, w.products / products


def traffic(w: Op) -> dict[str, Call]:
    """Ways to read the inputs once and write the results once, on the CPU."""
    written = sum(buffer.nbytes for buffer in w.results)
    read = min(w.nbytes - written, written) if w.name == "extract" else w.nbytes - written  # it may skip pixels
    held = [data.sample([nbytes], "uint8") for nbytes in (read, written)]
    words = NUMPY.address(held[0]), read, NUMPY.address(held[1]), written

    def way(mode: int, streams: int, threads: int) -> Call:
        return lambda held=held: _built("traffic")(*words, mode, streams, threads)  # type: ignore[misc]

    threads = NUMPY.context(held[0])
    found = {f"{name}, {n} streams": way(mode, n, threads) for mode, name in enumerate(MODES) for n in STREAMS}
    return found | ({"one core": way(0, 1, 1)} if w.nbytes < 2**20 else {})


def peak() -> tuple[Call, int]:
    """Multiply-adds that touch no memory, on all cores; and their number."""
    return functools.partial(_built("peak"), PRODUCTS, NUMPY.context(None)), PRODUCTS


def copies(w: Op, on_gpu: bool) -> dict[str, Call]:
    """A copy of the workload's bytes, half read and half written: for a GPU, or where there is no C compiler."""
    source, sink = (data.sample([max(w.nbytes // 8, 1)], "float32") for _ in range(2))
    if not data.has_torch():
        return {"NumPy": functools.partial(sink.__setitem__, ..., source)}
    return {"PyTorch": functools.partial(data.to_tensor(sink, on_gpu).copy_, data.to_tensor(source, on_gpu))}


def matrix_product_on_gpu() -> tuple[Call, int]:
    """PyTorch's, of two square float32 matrices; and its number of multiply-adds."""
    size = 8192
    matrix = data.to_tensor(data.sample([size, size], "float32"), True)
    return functools.partial(matrix.__matmul__, matrix), size**3


@functools.cache
def _built(name: str) -> Callable[..., None]:
    """The function of the C file of that name, for this very processor."""
    with tempfile.TemporaryDirectory(prefix="tvmpatch-") as folder:
        objects, library = Path(folder, f"{name}.o"), Path(folder, f"{name}.so")
        flags = "-O3", "-march=native", "-ffp-contract=fast", "-fPIC", "-fopenmp", f"-I{toolchain.RUNTIME}"
        source = Path(__file__).with_name(f"{name}.c")
        toolchain.execute(*toolchain.tool("gcc", targets.host()), *flags, "-c", source, "-o", objects)
        toolchain.link([objects], targets.host(), library)
        return Library(library).function()
