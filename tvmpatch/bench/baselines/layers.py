"""Whole layers in plain PyTorch, and in the libraries that have them. Each function sets up a row of the benchmark."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...api.blocks import CorrBlock, CorrBlock1D
from ...api.convolution import deform_conv2d
from ...api.deformable import multi_scale_deformable_attn
from ...api.flow import local_correlation_with_flow
from ...api.function import FUNCTIONS
from ...api.moving import sample
from ...api.operators import cost_volume
from ...backends import BACKENDS
from ...measure.contest import Machine
from ...workloads import entries
from . import baselines, extensions
from .extensions import Way

RUNTIME = "ONNX Runtime"  # It has no gradients, and threads of its own.
LEVELS, RADIUS = 4, 4  # RAFT's.

Size = tuple[int, int]


class Layer(NamedTuple):
    inputs: Sequence[Tensor]  # Training takes the gradients of them all.
    ours: Way
    baselines: dict[str, Way]


def _read(image: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`grid_sample` in pixels."""
    grid = torch.stack([(2 * x + 1) / image.shape[3] - 1, (2 * y + 1) / image.shape[2] - 1], -1)
    return F.grid_sample(image, grid, align_corners=False)


def _pixels(height: int, width: int) -> Tensor:
    """x, and then y."""
    return torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")).float()


def _flow(batch: int, size: Sequence[int], reach: float) -> Tensor:
    """Smooth, as a network's is, with noise of a quarter pixel."""
    coarse = torch.randn(batch, len(size), *[4] * len(size)) * reach
    smooth = F.interpolate(coarse, tuple(size), mode="bicubic" if len(size) == 2 else "trilinear")
    return smooth + torch.randn_like(smooth) / 4


def raft(batch: int, size: Size, lookups: int = 12) -> Layer:
    steps = torch.arange(-RADIUS, RADIUS + 1.0)
    coords = [_pixels(*size) + _flow(batch, size, 4) for _ in range(lookups)]

    def all_pairs(a: Tensor, b: Tensor) -> list[Tensor]:
        levels = [(a.flatten(2).mT / 16 @ b.flatten(2)).view(-1, 1, *size)]
        while len(levels) < LEVELS:
            levels.append(F.avg_pool2d(levels[-1], 2))

        def look(at: Tensor) -> Tensor:
            x, y = at.transpose(0, 1).reshape(2, -1, 1, 1)
            around = (torch.broadcast_tensors(x / 2**i + steps[:, None], y / 2**i + steps) for i in range(LEVELS))
            return torch.cat([_read(level, *xy).view(batch, *size, -1) for level, xy in zip(levels, around)], 3)

        return [look(at).permute(0, 3, 1, 2).contiguous() for at in coords]

    features = torch.randn(2, batch, 256, *size).unbind()
    return Layer(features, lambda a, b: list(map(CorrBlock(a, b), coords)), {"all pairs": all_pairs})


def raft_stereo(batch: int, size: Size, lookups: int = 16) -> Layer:
    steps = torch.arange(-RADIUS, RADIUS + 1.0)
    coords = [_pixels(*size) + _flow(batch, size, 10) for _ in range(lookups)]

    def all_pairs(a: Tensor, b: Tensor) -> list[Tensor]:
        levels = [(a.permute(0, 2, 3, 1) / 16 @ b.transpose(1, 2)).view(-1, 1, 1, size[1])]
        while len(levels) < LEVELS:
            levels.append(F.avg_pool2d(levels[-1], (1, 2)))

        def look(at: Tensor) -> Tensor:
            around = (at[:, 0].reshape(-1, 1, 1) / 2**i + steps for i in range(LEVELS))
            return torch.cat([_read(level, x, 0 * x).view(batch, *size, -1) for level, x in zip(levels, around)], 3)

        return [look(at).permute(0, 3, 1, 2).contiguous() for at in coords]

    features = torch.randn(2, batch, 256, *size).unbind()
    return Layer(features, lambda a, b: list(map(CorrBlock1D(a, b), coords)), {"all pairs": all_pairs})


def _operators_baselines(call: Callable[..., list[Tensor]], **fields: Any) -> dict[str, Way]:
    """The benchmark's baselines for that workload, each called through `call(baseline, *inputs)`."""
    found = baselines(entries.parse({"name": "row", **fields}).op, Machine(BACKENDS[torch.get_default_device().type]))
    return {name.removeprefix("PyTorch "): functools.partial(call, baseline) for name, baseline in found.items()}


def unimatch(batch: int, size: Size) -> Layer:
    flow = _flow(batch, size, 4)
    pixels = _pixels(*size)

    def theirs(baseline: Any, a: Tensor, b: Tensor) -> list[Tensor]:
        centres = (pixels + flow).flip(1).flatten(2)
        return [baseline(a.view(batch, 1, 128, -1), b[:, None], centres).view(batch, -1, *size) / 128**0.5]

    others = _operators_baselines(theirs, op="lookup", shape=[batch, 128, *size], shifts=[-RADIUS, RADIUS + 1])
    features = torch.randn(2, batch, 128, *size).unbind()
    return Layer(features, lambda a, b: [local_correlation_with_flow(a, b, flow, RADIUS)], others)


def neighbourhood_attention(shape: list[int], kernel_size: list[int], dtype: str = "float32") -> Layer:
    name = f"na{len(kernel_size)}d"
    others = _operators_baselines(
        lambda baseline, q, k, v: [baseline(v, q, k).view(shape)],
        op=name,
        shape=shape,
        dtype=dtype,
        kernel_size=kernel_size,
    )
    if _on_a_gpu():
        others |= extensions.neighbourhood_attention(shape[1:-2], kernel_size)
    inputs = torch.randn(3, *shape, dtype=getattr(torch, dtype)).unbind()
    return Layer(inputs, lambda *qkv: [FUNCTIONS[name](*qkv, kernel_size)], others)


def correlation(shape: list[int], radius: int, step: int, dtype: str = "float32") -> Layer:
    """A shift has at most `radius` steps to each side."""
    shifts = [range(-radius * step, radius * step + 1, step)] * 2
    others = _operators_baselines(
        lambda baseline, a, b: [baseline(a, b).view(len(a), *map(len, shifts), *shape[2:])],
        op="cost_volume",
        shape=shape,
        dtype=dtype,
        shifts=[shifts[0].start, shifts[0].stop, step],
    )
    # The gradient of the view of all shifts would hold that whole view.
    others = {name: way for name, way in others.items() if "view" not in name}
    inputs = torch.randn(2, *shape, dtype=getattr(torch, dtype)).unbind()
    return Layer(inputs, lambda a, b: [cost_volume(a, b, shifts)[:, 0]], others | extensions.correlation(radius, step))


def _on_a_gpu() -> bool:
    return BACKENDS[torch.get_default_device().type].has_streams


def deformable_attention(batch: int, sizes: list[Size], queries: int = 0, dtype: torch.dtype = torch.float32) -> Layer:
    """By default each pixel is a query, as in an encoder. A point lies about two pixels from its query."""
    scales = torch.tensor(sizes).flip(1)
    areas = [height * width for height, width in sizes]
    centres = torch.cat([(_pixels(*size).flatten(1).T + 0.5) / scale for size, scale in zip(sizes, scales)])
    centres = torch.rand(queries, 2) if queries else centres
    shape = batch, len(centres), 8, len(sizes), 4
    locations = centres[:, None, None, None] + 2 * torch.randn(*shape, 2) / scales[:, None]

    def ours(value: Tensor, locations: Tensor, weights: Tensor) -> list[Tensor]:
        return [multi_scale_deformable_attn(value, sizes, locations, weights)]

    def sampled(value: Tensor, locations: Tensor, weights: Tensor) -> list[Tensor]:
        images = value.float().permute(0, 2, 3, 1).flatten(0, 1).split(areas, 2)
        grids, shares = (each.transpose(1, 2).flatten(0, 1).unbind(2) for each in (2 * locations - 1, weights))
        reads = (
            (F.grid_sample(image.unflatten(2, size), grid, align_corners=False) * share[:, None]).sum(3)
            for image, size, grid, share in zip(images, sizes, grids, shares)
        )
        return [functools.reduce(torch.add, reads).view(batch, 256, -1).mT.contiguous().to(dtype)]

    inputs = torch.randn(batch, sum(areas), 8, 32, dtype=dtype), locations, torch.rand(shape, dtype=dtype)
    others = extensions.deformable_attention(sizes) if _on_a_gpu() else {}
    return Layer(inputs, ours, {"grid_sample": sampled} | others)


def deformable_convolution(batch: int, channels: int, size: Size, groups: int = 1) -> Layer:
    """3x3, to 64 filters, with that many groups of offsets."""
    places = _pixels(*size)[:, None, None] + (_pixels(3, 3) - 1).view(2, 1, 9, 1, 1)

    def sampled(x: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> list[Tensor]:
        moved = places + offset.view(-1, 9, 2, *size).flip(2).movedim(2, 0)
        taps = _read(x.view(batch * groups, -1, *size), *moved.flatten(2, 3)) * mask.view(-1, 1, 9 * size[0], size[1])
        return [(weight.flatten(1) @ taps.view(batch, 9 * channels, -1)).view(batch, -1, *size)]

    def ours(x: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> list[Tensor]:
        return [deform_conv2d(x, offset, weight, padding=1, mask=mask)]

    weight = torch.randn(64, channels, 3, 3) / (9 * channels) ** 0.5
    offset = 2 * torch.randn(batch, 18 * groups, *size)
    mask = torch.rand(batch, 9 * groups, *size)
    inputs = torch.randn(batch, channels, *size), offset, weight, mask
    others = {"grid_sample": sampled} | extensions.deformable_convolution()
    if weight.is_cpu and importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnx"):
        others[RUNTIME] = _runtimes_convolution(inputs, groups)
    return Layer(inputs, ours, others)


def _runtimes_convolution(inputs: Sequence[Tensor], groups: int) -> Way:
    import onnxruntime
    from onnx import TensorProto, helper

    names = "x", "offset", "weight", "mask"
    node = helper.make_node(
        "DeformConv", ["x", "weight", "offset", "", "mask"], ["y"], pads=[1] * 4, offset_group=groups
    )
    given = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in zip(names, inputs)]
    graph = helper.make_graph([node], "layer", given, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda *arrays: list(map(torch.from_numpy, session.run(None, {n: x.numpy() for n, x in zip(names, arrays)})))


def warp(batch: int, channels: int, size: Sequence[int]) -> Layer:
    """By a fixed flow, which each side has in its own form beforehand."""
    pixels = torch.stack(torch.meshgrid(*map(torch.arange, size), indexing="ij"))
    positions = pixels + _flow(batch, size, 4)
    grid = ((2 * positions.movedim(1, -1) + 1) / torch.tensor(size) - 1).flip(-1).contiguous()
    positions = positions[:, None, None]
    others: dict[str, Way] = {"grid_sample": lambda image: [F.grid_sample(image, grid, align_corners=False)]}
    return Layer([torch.randn(batch, channels, *size)], lambda image: [sample(image, positions, reduce="sum")], others)
