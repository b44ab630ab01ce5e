"""What the machine can do at best: move a kernel's bytes, or do its multiply-adds."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..backends import CPU
from ..core.op import Op
from ..frontends.numpy import NUMPY
from ..measure import data
from ..measure.contest import Machine
from ..runtime import toolchain
from ..runtime.clock import Call
from ..runtime.library import Library

MODES = "cached", "prefetched to L2", "prefetched to L1", "streamed"  # This is their order in traffic.c.
STREAMS = 1, 4, 8  # The loops in traffic.c can follow so many streams at once.
PRODUCTS = 2**28  # The cores' peak is timed on so many multiply-adds.


def ways(op: Op, machine: Machine) -> tuple[dict[str, Call], float]:
    """Calls to time. The limit is the fastest one's time, times the factor."""
    if not op.products:
        return moving(op, machine), 1
    call, products = multiplying(machine)
    return {"multiply-adds": call}, op.products / products


def moving(op: Op, machine: Machine) -> dict[str, Call]:
    """Ways to move an operator's bytes and do nothing else."""
    return copies(op, machine) if machine.needs_torch else traffic(op)


def multiplying(machine: Machine) -> tuple[Call, int]:
    """A call that multiplies at the machine's peak rate, and its number of multiply-adds."""
    return matrix_product(machine) if machine.needs_torch else peak()


def traffic(op: Op) -> dict[str, Call]:
    """Ways to read the inputs once and write the results once, on the CPU."""
    written = sum(buffer.nbytes for buffer in op.results)
    read = min(op.nbytes - written, written) if op.name == "extract" else op.nbytes - written  # It may skip pixels.
    held = [data.sample([nbytes], "uint8") for nbytes in (read, written)]
    words = NUMPY.address(held[0]), read, NUMPY.address(held[1]), written

    def way(mode: int, streams: int, threads: int) -> Call:
        return lambda held=held: _built("traffic")(*words, mode, streams, threads)  # type: ignore[misc]

    threads = NUMPY.context(held[0])
    found = {f"{name}, {n} streams": way(mode, n, threads) for mode, name in enumerate(MODES) for n in STREAMS}
    return found | ({"one core": way(0, 1, 1)} if op.nbytes < 2**20 else {})


def peak() -> tuple[Call, int]:
    """Multiply-adds that touch no memory, on all cores; and their number."""
    return functools.partial(_built("peak"), PRODUCTS, NUMPY.context(None)), PRODUCTS


def copies(op: Op, machine: Machine) -> dict[str, Call]:
    """A copy of the workload's bytes, half read and half written: for a GPU, or where there is no C compiler."""
    source, sink = (data.sample([max(op.nbytes // 8, 1)], "float32") for _ in range(2))
    if not data.has_torch():
        return {"NumPy": functools.partial(sink.__setitem__, ..., source)}
    return {
        "PyTorch": functools.partial(
            data.to_tensor(sink, machine.backend).copy_, data.to_tensor(source, machine.backend)
        )
    }


def matrix_product(machine: Machine) -> tuple[Call, int]:
    """PyTorch's, of two square float32 matrices; and its number of multiply-adds."""
    size = 8192
    matrix = data.to_tensor(data.sample([size, size], "float32"), machine.backend)
    return functools.partial(matrix.__matmul__, matrix), size**3


@functools.cache
def _built(name: str) -> Callable[..., None]:
    """The function of the C file of that name, for this very processor."""
    target = CPU.target()
    with tempfile.TemporaryDirectory(prefix="tvmpatch-") as folder:
        objects, library = Path(folder, f"{name}.o"), Path(folder, f"{name}.so")
        flags = "-O3", "-march=native", "-ffp-contract=fast", "-fPIC", "-fopenmp", f"-I{toolchain.RUNTIME}"
        source = Path(__file__).with_name(f"{name}.c")
        toolchain.execute(*toolchain.tool("gcc", target.machine), *flags, "-c", source, "-o", objects)
        CPU.toolchain(target).link([objects], library)
        return Library(library).function()
