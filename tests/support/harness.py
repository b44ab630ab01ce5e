"""Running a case on any schedule, between guard pages and into a poisoned result."""

import ctypes
import mmap
import random
from unittest import mock

import numpy as np

from tests.support.cases import numpy_type
from tvmpatch import compiler
from tvmpatch.runtime.library import Library


def draw_schedule(seed, workload, target):
    """A kernel for `workload`, exact or size-generic, with default, sampled or plain decisions."""
    rng = random.Random(-seed)
    generic = workload.family.replace(channels=workload.channels) if seed % 2 else workload.generic
    kernel, kind = generic if rng.random() < 0.3 else workload.exact, rng.random()
    if kernel == generic and rng.random() < 0.5:  # export may free only some axes
        kernel = kernel.replace(axes=tuple(map(rng.choice, zip(generic.axes, workload.axes))))
    if kernel.axes[-1].windows is None and seed % 3 == 0:  # a program's kernel may know how many windows there are
        kernel = kernel.replace(axes=tuple(a._replace(windows=b.windows) for a, b in zip(kernel.axes, workload.axes)))
    if None in kernel.dims[1:] and seed % 7 < 2:
        kernel = kernel.replace(size_hint=(32, 64)[seed % 7])
    return kernel, draw_decisions(seed, kernel, target, kind)


def draw_decisions(seed, kernel, target, kind):
    if kind < 0.45:
        return None if kind < 0.08 else {}
    return compiler.schedule(kernel, target, {}, random.Random(seed)).decisions


def guarded(array, at_end):
    """A copy of `array` that touches an unreadable page, at its end or at its start."""
    inner = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def poisoned(buffer):
    """NaN in every float type."""
    return np.full(buffer.nbytes, 0xFF, np.uint8).view(numpy_type(buffer.dtype)).reshape(buffer.shape)


def run_on_cpu(case, kernel, target, decisions, folder, threads=0):
    # So that a small result is streamed too, and shared among threads as a large one is.
    with (
        mock.patch("tvmpatch.backends.cpu.codegen.simd.streaming.MIB", 0),
        mock.patch("tvmpatch.backends.cpu.codegen.SMALL", 2**14),
    ):
        function = Library(compiler.build(kernel, target, decisions, folder)).function()
    for at_end in (True, False):
        results = map(poisoned, case.op.results) if case.canvas is None else [case.canvas]
        buffers = [guarded(x, at_end) for x in (*case.inputs, *results)]
        function(*(x.ctypes.data for x in buffers), *case.op.scalars(kernel), threads)
        case.check(buffers[len(case.inputs) :])
