"""Four layers exported to ONNX, from the stock code and from tvmpatch: nodes, time to export, and time and memory in
ONNX Runtime. It needs torchvision, transformers, onnxscript and onnxruntime."""

import concurrent.futures
import functools
import multiprocessing
import re
import tempfile
import time
import timeit
from pathlib import Path

import onnxruntime


def layers():
    """Each one's inputs, its stock function, and ours."""
    import torch
    import torchvision
    from transformers.models.mask2former.modeling_mask2former import multi_scale_deformable_attention

    import tvmpatch

    def stock_block(a, b):
        block = torchvision.models.optical_flow.raft.CorrBlock()
        block.build_pyramid(a, b)
        return block.index_pyramid

    def twelve_lookups(make_block, a, b, coords):
        block = make_block(a, b)
        for _ in range(12):
            costs = block(coords)
            coords = coords + costs[:, :2] / 10
        return costs

    def attend(function, value, locations, weights):
        return function(value, [(side, side) for side in (64, 32, 16, 8)], locations, weights)

    def convolve(function, x, offset, weight, mask):
        return function(x, offset, weight, padding=1, mask=mask)

    def warp(function, x, grid):
        return function(x, grid, align_corners=False)

    rows = {
        "RAFT's block": (twelve_lookups, stock_block, tvmpatch.CorrBlock),
        "deformable attention": (attend, multi_scale_deformable_attention, tvmpatch.multi_scale_deformable_attn),
        "deform_conv2d": (convolve, torchvision.ops.deform_conv2d, tvmpatch.deform_conv2d),
        "grid_sample": (warp, torch.nn.functional.grid_sample, tvmpatch.grid_sample),
    }
    inputs = {
        twelve_lookups: (*torch.randn(2, 1, 256, 55, 128), 55 * torch.rand(1, 2, 55, 128)),
        attend: (torch.randn(1, 5440, 8, 32), torch.rand(1, 5440, 8, 4, 4, 2), torch.rand(1, 5440, 8, 4, 4)),
        convolve: (
            *(torch.randn(shape) for shape in [(1, 64, 96, 96), (1, 18, 96, 96), (64, 64, 3, 3), (1, 9, 96, 96)]),
        ),
        warp: (torch.randn(2, 16, 200, 300), 2 * torch.rand(2, 200, 300, 2) - 1),
    }
    return {
        name: (inputs[use], *(functools.partial(use, each) for each in functions))
        for name, (use, *functions) in rows.items()
    }


def export(function, inputs, path):
    """The graph's nodes, and the seconds that the faster of two exports took."""
    import torch

    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    times = []
    for _ in range(2):
        begun = time.perf_counter()
        program = torch.onnx.export(Layer().eval(), inputs, path, verbose=False)
        times.append(time.perf_counter() - begun)
    return len(program.model.graph), min(times)


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run(path, arrays):
    """The result, the seconds and the peak extra memory. This runs in a process of its own."""
    before = peak_mib()
    session = onnxruntime.InferenceSession(path)
    named = {each.name: x for each, x in zip(session.get_inputs(), arrays)}
    seconds = min(timeit.repeat(lambda: session.run(None, named), number=1, repeat=15))
    return session.run(None, named)[0], seconds, peak_mib() - before


def main():
    spawning = multiprocessing.get_context("spawn")
    for name, (inputs, *functions) in layers().items():
        results = []
        for source, function in zip(("stock", "tvmpatch"), functions):
            with tempfile.TemporaryDirectory() as folder, concurrent.futures.ProcessPoolExecutor(1, spawning) as pool:
                nodes, exporting = export(function, inputs, f"{folder}/layer.onnx")
                result, seconds, mib = pool.submit(run, f"{folder}/layer.onnx", [x.numpy() for x in inputs]).result()
            results.append(result)
            print(f"{name}, {source}: {nodes} nodes in {exporting:.2f} s; {1000 * seconds:.1f} ms and {mib:.0f} MiB")
        assert abs(results[0] - results[1]).max() < 1e-3 * abs(results[0]).max()


if __name__ == "__main__":
    main()
