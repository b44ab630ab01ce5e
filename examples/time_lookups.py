"""Time the operators whose windows move against plain PyTorch, forwards and with their gradients.

`deform_conv2d` also meets ONNX Runtime's DeformConv, which has no gradients. `make test` installs that.
"""

import argparse
import functools
import itertools
import statistics

import onnxruntime
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper

import tvmpatch
from tvmpatch.bench import peers as benchmark
from tvmpatch.measure.timing import keep_freed_pages, race
from tvmpatch.workloads import entries

RUNTIME = "ONNX Runtime"


def read(image, x, y):
    """`grid_sample` in pixels."""
    grid = torch.stack([(2 * x + 1) / image.shape[3] - 1, (2 * y + 1) / image.shape[2] - 1], -1)
    return F.grid_sample(image, grid, align_corners=False)


def pixels(height, width):
    return torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")).float()


def flow(height, width, reach):
    """Smooth, with some noise, as a network's is."""
    coarse = F.interpolate(torch.randn(1, 2, 4, 8) * reach, (height, width), mode="bicubic")
    return coarse + torch.randn(1, 2, height, width) / 2


def raft():
    steps, coords = torch.arange(-4.0, 5), [pixels(55, 128) + flow(55, 128, 6) for _ in range(12)]

    def ours(a, b):
        return [*map(tvmpatch.CorrBlock(a, b), coords)]

    def all_pairs(a, b):
        levels = [(a.flatten(2).mT / 16 @ b.flatten(2)).view(-1, 1, 55, 128)]
        for _ in range(3):
            levels.append(F.avg_pool2d(levels[-1], 2))

        def look(at):
            x, y = at.view(2, -1, 1, 1)
            around = (torch.broadcast_tensors(x / 2**i + steps[:, None], y / 2**i + steps) for i in range(4))
            return torch.cat([read(level, *xy).view(1, 55, 128, 81) for level, xy in zip(levels, around)], 3)

        return [look(at).permute(0, 3, 1, 2).contiguous() for at in coords]

    return torch.randn(2, 1, 256, 55, 128).unbind(), ours, {"all pairs": all_pairs}


def raft_stereo():
    steps, coords = torch.arange(-4.0, 5), [pixels(80, 180) + flow(80, 180, 10) for _ in range(16)]

    def ours(a, b):
        return [*map(tvmpatch.CorrBlock1D(a, b), coords)]

    def all_pairs(a, b):
        levels = [(a[0].permute(1, 2, 0) / 16 @ b[0].transpose(0, 1)).view(-1, 1, 1, 180)]
        for _ in range(3):
            levels.append(F.avg_pool2d(levels[-1], (1, 2)))

        def look(at):
            around = (at[:, 0].reshape(-1, 1, 1) / 2**i + steps for i in range(4))
            return torch.cat([read(level, x, 0 * x).view(1, 80, 180, 9) for level, x in zip(levels, around)], 3)

        return [look(at).permute(0, 3, 1, 2).contiguous() for at in coords]

    return torch.randn(2, 1, 256, 80, 180).unbind(), ours, {"all pairs": all_pairs}


def benchmarks(call, **fields):
    """The peers that `tvmpatch bench` has for that workload, each through `call(peer, *inputs)`."""
    peers = benchmark.peers(entries.parse({"name": "row", **fields}).op)
    return {name.removeprefix("PyTorch "): functools.partial(call, peer) for name, peer in peers.items()}


def unimatch():
    moves = flow(56, 128, 6)

    def ours(a, b):
        return [tvmpatch.local_correlation_with_flow(a, b, moves, 4)]

    def theirs(peer, a, b):
        centres = (pixels(56, 128) + moves).flip(1).flatten(2)
        return [peer(a.view(1, 1, 128, -1), b[:, None], centres).view(1, 81, 56, 128) / 128**0.5]

    peers = benchmarks(theirs, op="lookup", shape=[1, 128, 56, 128], shifts=[-4, 5])
    return torch.randn(2, 1, 128, 56, 128).unbind(), ours, peers


def na2d(batch, side, heads):
    shape = [batch, side, side, heads, 32]
    peers = benchmarks(lambda peer, q, k, v: [peer(v, q, k).view(shape)], op="na2d", shape=shape, kernel_size=7)
    return torch.randn(3, *shape).unbind(), lambda *qkv: [tvmpatch.na2d(*qkv, 7)], peers


def deformable_attention():
    sizes = [(side, side) for side in (64, 32, 16, 8)]
    own = torch.cat([(pixels(*size).flatten(1).T + 0.5) / size[0] for size in sizes])
    locations = own.view(1, -1, 1, 1, 1, 2) + torch.randn(1, len(own), 8, 4, 4, 2) / 20

    def ours(value, locations, weights):
        return [tvmpatch.multi_scale_deformable_attn(value, sizes, locations, weights)]

    def sampled(value, locations, weights):
        images, total = value[0].permute(1, 2, 0).split([height * width for height, width in sizes], 2), 0
        grids, weights = (2 * locations[0] - 1).permute(2, 1, 0, 3, 4), weights[0].permute(2, 1, 0, 3)
        for image, size, grid, weight in zip(images, sizes, grids, weights):
            total = total + (F.grid_sample(image.unflatten(2, size), grid, align_corners=False) * weight[:, None]).sum(
                3
            )
        return [total.view(1, 256, -1).mT.contiguous()]

    return (
        (torch.randn(1, len(own), 8, 32), locations, torch.rand(1, len(own), 8, 4, 4)),
        ours,
        {"grid_sample": sampled},
    )


def deformable_convolution():
    places = pixels(96, 96)[:, None, None] + (pixels(3, 3) - 1).view(2, 1, 9, 1, 1)

    def ours(x, offset, weight, mask):
        return [tvmpatch.deform_conv2d(x, offset, weight, padding=1, mask=mask)]

    def sampled(x, offset, weight, mask):
        taps = read(x, *(places + torch.stack([offset[:, 1::2], offset[:, ::2]])).flatten(2, 3))
        return [(weight.flatten(1) @ (taps.view(1, 64, 9, 96, 96) * mask[:, None]).view(1, 576, -1)).view(x.shape)]

    inputs = (
        torch.randn(1, 64, 96, 96),
        torch.randn(1, 18, 96, 96),
        torch.randn(64, 64, 3, 3) / 24,
        torch.rand(1, 9, 96, 96),
    )
    return inputs, ours, {"grid_sample": sampled, RUNTIME: onnx_runtime_convolution(inputs)}


def onnx_runtime_convolution(inputs):
    names = "x", "offset", "weight", "mask"
    node = helper.make_node("DeformConv", ["x", "weight", "offset", "", "mask"], ["y"], pads=[1] * 4)
    given = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in zip(names, inputs)]
    graph = helper.make_graph([node], "layer", given, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda *arrays: [*map(torch.from_numpy, session.run(None, {n: x.numpy() for n, x in zip(names, arrays)}))]


ROWS = {
    "RAFT": raft,
    "RAFT-Stereo": raft_stereo,
    "UniMatch": unimatch,
    "na2d, 56x56": functools.partial(na2d, 4, 56, 2),
    "na2d, 14x14": functools.partial(na2d, 8, 14, 8),
    "Deformable attention": deformable_attention,
    "deform_conv2d": deformable_convolution,
}


def compare(inputs, ours, peers, rounds):
    """Seconds by rival: forwards, and with the gradients."""
    rivals, leaves = {"tvmpatch": ours} | peers, [x.clone().requires_grad_() for x in inputs]
    slopes = [*map(torch.randn_like, ours(*inputs))]

    def train(rival):
        return [*(results := rival(*leaves)), *torch.autograd.grad(results, leaves, slopes)]

    for name, peer in peers.items():
        pairs = (ours(*inputs), peer(*inputs)) if name == RUNTIME else (train(ours), train(peer))
        for own, theirs in zip(*pairs, strict=True):
            assert (own - theirs).norm() <= 1e-2 * theirs.norm()  # a position on a pixel may round to either slope
    forwards = {name: functools.partial(rival, *inputs) for name, rival in rivals.items()}
    training = {name: functools.partial(train, rival) for name, rival in rivals.items() if name != RUNTIME}
    return race(forwards, rounds, apart=[RUNTIME]), race(training, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=ROWS, action="append")
    options, ratios = parser.parse_args(), []
    keep_freed_pages()
    torch.manual_seed(0)
    print("| Row | tvmpatch | Fastest peer | | Speed-up | Training | Fastest peer | | Speed-up |")
    for name in options.only or ROWS:
        cells = []
        for times in compare(*ROWS[name](), options.rounds):
            own, best = times.pop("tvmpatch"), min(times, key=times.get)
            cells.append([f"{1000 * own:.3g}", f"{1000 * times[best]:.4g}", best, f"{times[best] / own:.1f}x"])
            ratios.append(times[best] / own)
        print("|", " | ".join([name, *itertools.chain(*cells)]), "|", flush=True)
    print("Geometric means:", *(f"{statistics.geometric_mean(ratios[i::2]):.1f}x" for i in (0, 1)))


if __name__ == "__main__":
    main()
