"""Runs CUDA libraries on the CPU. Their host code is the real one, on driver.cc, and g++ takes NVRTC's place."""

import contextlib
import functools
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from tests.support import harness
from tvmpatch import compiler
from tvmpatch.backends.cuda import codegen, driver, nvrtc
from tvmpatch.backends.cuda.codegen import PRELUDE, variants
from tvmpatch.core.dtypes import DTYPES
from tvmpatch.runtime.toolchain import execute

TARGET = driver.target_for("sm_90")
MOST_TERMS = 200_000  # for `cases.draw`, as emulation is slow
HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++17", "-w", "-fno-strict-aliasing", "-fPIC", f"-I{HERE}"]
SANITIZERS = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]


class Fault(Exception):
    pass


class Compiler:
    major, minor, architectures = 12, 9, ("sm_80", "sm_90")

    def __init__(self, flags=(), edit=lambda text: text):
        self.flags, self.edit = flags, edit

    def __str__(self):
        return f"NVRTC {self.major}.{self.minor}"

    def compile(self, source, target):
        text = self.edit(source.replace(PRELUDE, '#include "device.h"\n'))
        text = re.sub(r"__shared__ .* (\w+)\[.*\];", r"\g<0> declare_tile(\1, sizeof \1);", text)
        text += "int has_barriers;" * ("__syncthreads" in text)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernels.cc").write_text(text)
            execute(*COMPILE, *self.flags, "-c", "kernels.cc", cwd=folder)
            execute("ld", "-shared", "kernels.o", program("libcuda.so.1"), "-o", "kernels.so", cwd=folder)
            library = Path(folder, "kernels.so").read_bytes()
        return struct.pack("qq", len(library), int(target.tvm["arch"][3:])) + library

    def installed(self):
        return mock.patch.object(nvrtc, "installed", lambda: [self])


@functools.cache
def _built():
    folder = tempfile.TemporaryDirectory()
    driver = [
        "-O1",
        "-U_FORTIFY_SOURCE",
        "-shared",
        "-Wl,-soname=libcuda.so.1",
        HERE / "driver.cc",
        HERE / "grid.cc",
        "-o",
        "libcuda.so.1",
    ]
    execute(*COMPILE, *driver, cwd=folder.name)
    for name, flags in (("checking", SANITIZERS), ("tracing", [])):
        linked = ["-Wl,--no-as-needed,-rpath=$ORIGIN", "libcuda.so.1", "-lm", "-o", name]
        execute(*COMPILE, *flags, HERE / "machine.cc", *linked, cwd=folder.name)
    return folder


def program(name):
    return Path(_built().name, name)


def build(kernel, decisions, folder, flags=SANITIZERS, edit=lambda text: text):
    with Compiler(flags, edit).installed():
        return compiler.build(kernel, TARGET, decisions, folder)


@contextlib.contextmanager
def little_shared_memory():
    """So that a small moving window goes the way of a vast one: into dynamic shared memory, and scratch memory."""
    with (
        mock.patch("tvmpatch.schedules.cuda.passes.SHARED_BYTES", 256),
        mock.patch.multiple("tvmpatch.backends.cuda.codegen.spill", LIMIT=64, BLOCKS=3),
        mock.patch.object(sys.modules[variants.__module__], "most_shared_bytes", lambda _: 128),
        mock.patch("tvmpatch.schedules.cuda.walks.most_shared_bytes", lambda _: 128),
    ):
        yield


def call(machine, library, offset, arrays, scalars, **settings):
    command = [program(machine), library, offset, len(arrays), *arrays, *scalars]
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0"} | settings
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if result.returncode:
        raise Fault(result.stderr)
    return result.stdout


def run(library, workload, kernel, inputs, reverse=False, aligned=True, canvas=None):
    arrays = [*inputs, *(map(harness.poisoned, workload.results) if canvas is None else [canvas])]
    files = [library.with_name(f"{i}.bin") for i in range(len(arrays))]
    for array, file in zip(arrays, files):
        file.write_bytes(np.ascontiguousarray(array).tobytes())
    size = max(DTYPES[b.dtype].size // DTYPES[b.dtype].parts for b in (*workload.inputs, *workload.results))
    order = {"EMULATOR_REVERSED": "1"} if reverse else {}
    call("checking", library, 0 if aligned else size, files, workload.scalars(kernel), **order)
    results = [np.fromfile(file, x.dtype).reshape(x.shape) for file, x in zip(files, arrays)][len(inputs) :]
    return results if len(results) > 1 else results[0]


def rounds_weights(kernel):
    return kernel.name.startswith("attention") and DTYPES[kernel.dtype].size == 2


def check(case, kernel, decisions, folder, edit=lambda text: text, which="fast"):
    """Both orders of the threads, and unaligned arrays. The variants before `which` are left out, as small arrays would
    never reach it."""
    lowered = variants(kernel, TARGET, compiler.scheduler(kernel, TARGET, decisions))
    first = next((i for i, each in enumerate(lowered) if which in each.launches[0].name), 0)
    with mock.patch.object(codegen, "variants", lambda *_: lowered[first:]):
        library = build(kernel, decisions, folder, edit=edit)
    for reverse, aligned in ((False, True), (True, True), (True, False)):
        case.check(run(library, case.op, kernel, case.inputs, reverse, aligned, case.canvas), rounds_weights(kernel))
