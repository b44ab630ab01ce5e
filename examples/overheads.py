"""Measure what `tvmpatch bench` does not: the cost of a call, and tvmpatch inside a PyTorch program."""

import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc

import numpy as np
import torch
from local_attention import local_attention, with_unfold

import tvmpatch
from tvmpatch import jit
from tvmpatch.bench import suites
from tvmpatch.frontends import recycling
from tvmpatch.frontends.numpy import NUMPY
from tvmpatch.measure import data
from tvmpatch.measure.timing import keep_freed_pages, race

PEAK = """
import torch, local_attention
def kib(name): return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1])
q, k, v = torch.randn(3, 4, 96, 56, 56)
local_attention.{0}(q[:1], k[:1], v[:1])
open("/proc/self/clear_refs", "w").write("5")
before = kib("VmRSS")
local_attention.{0}(q, k, v)
print((kib("VmHWM") - before) / 1024)
"""


def calls():
    importlib.import_module("tvmpatch.compiler")
    seconds = []
    for entry in suites.shipped()["model layers"]:
        inputs = data.inputs_of(entry.op)
        out = np.empty(entry.plan.shape, np.float32)
        start = time.perf_counter()
        NUMPY.run(entry.op, inputs, [out])
        seconds.append(time.perf_counter() - start)
        jit.forget()
    print(f"First call, compiler imported: median {np.median(seconds):.2f} s, longest {max(seconds):.2f} s")
    for x in (np.ones((1, 1, 4, 4), np.float32), torch.ones(1, 1, 4, 4)):
        warm = np.median(timeit.repeat(lambda x=x: tvmpatch.unfold(x, 2), number=1000, repeat=21)) * 1000
        print(f"Warm call on a tiny {type(x).__name__}: {warm:.1f} microseconds")


def against_pytorch():
    x = torch.ones(1, 3, 24, 24)
    ours, theirs = race({f: lambda f=f: f(x, 3) for f in (tvmpatch.unfold, torch.nn.functional.unfold)}, 15).values()
    print(f"Warm call on a 3x24x24 tensor: {1e6 * ours:.1f} microseconds, and F.unfold {1e6 * theirs:.1f}")


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def other_front_ends():
    """A call through JAX and Relax over the NumPy call, on the largest layers."""
    import jax
    import tvm
    from tvm.relax.frontend.torch import from_exported_program

    from tvmpatch.relax import convert_map

    for entry in (each for each in suites.shipped()["model layers"] if each.op.nbytes + each.op.products > 2**25.5):

        def function(x, entry=entry):
            return getattr(tvmpatch, entry.fields["op"])(*[x] * len(entry.inputs), **entry.options)

        x = data.sample(next(iter(entry.inputs.values())).shape, "float32")
        program = torch.export.export(Layer(function), (torch.from_numpy(x),))
        module = from_exported_program(program, custom_convert_map=convert_map())
        main = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
        jitted = jax.jit(function)
        calls = {
            "NumPy": functools.partial(function, x),
            "JAX": functools.partial(lambda f, x: f(x).block_until_ready(), jitted, jax.numpy.asarray(x)),
            "Relax": functools.partial(main, tvm.runtime.tensor(x)),
        }
        own, *others = race(calls, 5, isolated=["JAX"]).values()
        print(f"{entry.name}: JAX {others[0] / own:.2f}x, Relax {others[1] / own:.2f}x")


def tensors():
    for shape, window in (
        ((8, 3, 224, 224), (7, 1, 3, 2)),
        ((8, 64, 56, 56), (3, 1, 1, 1)),
        ((5, 128, 60, 108), (7, 1, 3, 3)),
    ):
        x = data.sample(shape, "float32")
        times = race(
            {each is x: lambda each=each, w=window: tvmpatch.unfold(each, *w) for each in (x, torch.from_numpy(x))}, 15
        )
        print(f"Tensor result over NumPy result, unfold of {shape}: {times[False] / times[True]:.2f}x")


def alternating(kernel):
    x = torch.randn(8, 64, 56, 56)
    convolution = torch.nn.Conv2d(64, 64, kernel, padding="same").requires_grad_(False)
    steps = {"convolution": lambda: convolution(x), "tvmpatch": lambda: tvmpatch.correlation(x, x, 1, 3, padding=3)}
    steps["both"] = lambda: (steps["convolution"]() is None, steps["tvmpatch"]())
    totals = dict.fromkeys(steps, 0.0)
    for _ in range(25):
        for name, step in steps.items():
            step()
            totals[name] += timeit.timeit(step, number=10)
    ratio = totals["both"] / (totals["convolution"] + totals["tvmpatch"])
    print(f"Alternating with a {kernel}x{kernel} convolution: {ratio:.2f}x the sum of the two alone")


def attention():
    q, k, v = torch.randn(3, 4, 96, 56, 56)
    times = race({f: lambda f=f: f(q, k, v) for f in (local_attention, with_unfold)}, 7)
    for function, seconds in times.items():
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that freed memory is not counted as free
        command = [sys.executable, "-c", PEAK.format(function.__name__)]
        peak = subprocess.check_output(command, cwd=os.path.dirname(os.path.abspath(__file__)), env=environment)
        print(f"{function.__name__}: {1000 * seconds:.1f} ms, {float(peak):.0f} MiB of extra memory at its peak")


def tiles():
    volume = np.random.default_rng(0).random((1, 1, 256, 256, 200), np.float32)
    limit, recycling.LIMIT = recycling.LIMIT, 0  # so that all its memory is new, and is counted
    tvmpatch.map_tiles(lambda x: x, volume, 64, 32)
    tracemalloc.start()
    start = time.perf_counter()
    tvmpatch.map_tiles(lambda x: x, volume, 64, 32)
    seconds = time.perf_counter() - start
    peak = tracemalloc.get_traced_memory()[1]
    print(f"map_tiles of 256x256x200 by 64x64x64 at stride 32: {seconds:.2f} s, {peak / volume.nbytes:.2f}x the memory")
    tracemalloc.stop()
    recycling.LIMIT = limit


def exported(folder):
    x = data.sample((8, 64, 56, 56), "float32")
    entries = [{"name": "unfold", "op": "unfold", "shape": x.shape, "kernel_size": 3, "padding": 1}]
    kernel = tvmpatch.load(tvmpatch.export(entries, folder))["unfold"]
    out = tvmpatch.unfold(x, 3, padding=1)
    times = race(
        {"bundle": lambda: kernel(x, out=out), "import": lambda: tvmpatch.unfold(x, 3, padding=1, out=out)}, 41
    )
    print(f"An exported kernel over the imported one: {times['bundle'] / times['import']:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TVMPATCH_CACHE_DIR"] = scratch
        calls()
        against_pytorch()
        tensors()
        other_front_ends()
        alternating(3)
        alternating(1)
        attention()
        exported(os.path.join(scratch, "bundle"))
        tiles()
        keep_freed_pages()
        print("With freed pages kept:")
        other_front_ends()
