"""Time `map_tiles` of a trivial function beside a plain loop, and beside MONAI if that is installed.

With the argument `disk`, measure its memory on a zarr image of 2 GB instead.
"""

import functools
import importlib.util
import itertools
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import tvmpatch
from tvmpatch.measure.timing import race

JOBS = [((1, 1, 128, 128, 128), 64, 16), ((1, 1, 128, 128, 128), 64, 32), ((1, 3, 1024, 1024), 256, 128)]
TEN_TIMES = [(1, 1, 1280, 128, 128), (1, 1, 1280, 128, 128), (1, 3, 3200, 3200)]


def same(tiles):
    return tiles


def places(shape, kernel, stride):
    starts = ([*range(0, n - kernel, stride), n - kernel] for n in shape[2:])
    return [(..., *(slice(at, at + kernel) for at in corner)) for corner in itertools.product(*starts)]


@functools.cache
def gaussian(kernel, rank):
    line = np.exp(-32 * ((np.arange(kernel, dtype=np.float32) + 0.5) / kernel - 0.5) ** 2)
    return functools.reduce(np.multiply.outer, [line] * rank)


def plain_loop(x, kernel, stride):
    library = torch if torch.is_tensor(x) else np
    weight = library.asarray(gaussian(kernel, x.ndim - 2))
    out, total = library.zeros_like(x), library.zeros_like(x[0, 0])
    for place in places(x.shape, kernel, stride):
        out[place] += same(x[place]) * weight
        total[place] += weight
    out /= total
    return out


def with_monai(x, kernel, stride):
    from monai.inferers import sliding_window_inference

    return sliding_window_inference(x, kernel, 4, same, 1 - stride / kernel, "gaussian")


def ours(x, kernel, stride):
    return tvmpatch.map_tiles(same, x, kernel, stride)


def compare():
    rivals = [plain_loop, *[with_monai] * bool(importlib.util.find_spec("monai"))]
    speedups = {"tensors": [], "NumPy": []}
    for shape, kernel, stride in JOBS:
        x = torch.rand(shape)
        calls = {(f, "tensors"): functools.partial(f, x, kernel, stride) for f in (ours, *rivals)}
        calls |= {(f, "NumPy"): functools.partial(f, x.numpy(), kernel, stride) for f in (ours, plain_loop)}
        for call in calls.values():
            np.testing.assert_allclose(call(), x, 1e-5)
        times = race(calls, 15, turn=0.05)
        print(shape, kernel, stride, *(f"| {f.__name__}, {kind}: {1000 * t:.1f} ms" for (f, kind), t in times.items()))
        for kind, each in speedups.items():
            each.append(min(t for (f, _), t in times.items() if f is not ours) / times[ours, kind])
    for kind, each in speedups.items():
        print(f"On {kind}, over the fastest rival: geometric mean {statistics.geometric_mean(each):.2f}x")


def growth():
    for (small, kernel, stride), large in zip(JOBS, TEN_TIMES):
        for shape in (small, large):
            x, gradient = torch.rand(shape, requires_grad=True), torch.rand(shape)
            total = ours(x, kernel, stride)
            calls = {
                "forward": functools.partial(ours, x, kernel, stride),
                "backward": functools.partial(torch.autograd.grad, total, x, gradient, retain_graph=True),
            }
            tiles = len(places(shape, kernel, stride))
            times = (f"| {name}: {1e6 * t / tiles:.0f} microseconds a tile" for name, t in race(calls, 5).items())
            print(shape, kernel, stride, f"{tiles} tiles", *times)


def on_disk(side=23200):
    import zarr

    def kib(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    with tempfile.TemporaryDirectory() as folder:
        options = {"shape": (side, side), "chunks": (512, 512), "dtype": "float32", "compressors": None}
        x, out = (zarr.create_array(f"{folder}/{name}.zarr", **options) for name in ("x", "out"))
        for top in range(0, side, 512):
            x[top : top + 512] = np.random.default_rng(top).random((min(512, side - top), side), np.float32)
        Path("/proc/self/clear_refs").write_text("5")
        before = kib("VmRSS")
        start = time.perf_counter()
        tvmpatch.map_tiles(same, x, (512, 512), 384, out=out)
        seconds = time.perf_counter() - start
        extra = kib("VmHWM") - before
        np.testing.assert_allclose(out[-999:], x[-999:], 1e-5)
    print(f"zarr to zarr, {x.nbytes / 1e9:.1f} GB: {seconds:.0f} s, {extra * 1024 / 1e6:.0f} MB of extra memory")


if __name__ == "__main__":
    if sys.argv[1:] == ["disk"]:
        on_disk()
    else:
        compare()
        growth()
