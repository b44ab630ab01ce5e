"""Runs generated CUDA source, unchanged, on the CPU under AddressSanitizer."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import harness
import numpy as np

from tvmpatch import compiler
from tvmpatch.core import targets
from tvmpatch.core.dtypes import DTYPES
from tvmpatch.runtime.library import SYMBOL
from tvmpatch.runtime.toolchain import RUNTIME, execute

TARGET = targets.cuda("sm_90")
MOST_TERMS = 200_000  # for `cases.draw`, as emulation is slow
HERE = Path(__file__).parent
SANITIZERS = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all", "-fno-strict-aliasing"]
COMPILE = ["g++", "-std=c++17", "-w", *SANITIZERS, f"-I{HERE}", f"-I{RUNTIME}"]


class Fault(Exception):
    pass


@functools.cache
def _machine():
    folder = tempfile.TemporaryDirectory()
    flags = [flag for flag in COMPILE if "sanitize" not in flag]
    execute(*flags, "-O1", "-c", HERE / "machine.cc", "-x", "c++", RUNTIME / "errors.c", cwd=folder.name)
    return folder


def source(kernel, decisions, folder):
    (path,) = compiler.emit(kernel, TARGET, decisions, folder / SYMBOL)
    return path.read_text()


def build(text, folder):
    (folder / "kernel.cc").write_text(text)
    execute(*COMPILE, "kernel.cc", *Path(_machine().name).glob("*.o"), "-o", "machine", cwd=folder)
    return folder / "machine"


def run(program, workload, kernel, inputs, reverse=False, aligned=True, canvas=None):
    """Unaligned arrays take the general kernel, with 64-bit indices; aligned ones take the fast one."""
    arrays = [*inputs, *(map(harness.poisoned, workload.results) if canvas is None else [canvas])]
    files = [program.with_name(f"{i}.bin") for i in range(len(arrays))]
    for array, file in zip(arrays, files):
        file.write_bytes(np.ascontiguousarray(array).tobytes())
    offset = (
        0
        if aligned
        else max(DTYPES[b.dtype].size // DTYPES[b.dtype].parts for b in (*workload.inputs, *workload.results))
    )
    command = [program, int(reverse), offset, len(files), *files, *workload.scalars(kernel)]
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if result.returncode:
        raise Fault(result.stderr)
    results = [np.fromfile(file, x.dtype).reshape(x.shape) for file, x in zip(files, arrays)][len(inputs) :]
    return results if len(results) > 1 else results[0]


def check(case, kernel, decisions, folder, edit=lambda text: text):
    """Both kernels, and both orders of the threads."""
    program = build(edit(source(kernel, decisions, folder)), folder)
    for reverse, aligned in ((False, True), (True, True), (True, False)):
        case.check(run(program, case.op, kernel, case.inputs, reverse, aligned, case.canvas))
