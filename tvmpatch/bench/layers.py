"""`tvmpatch bench --layers`: the layers whose windows move, whole, forwards and in training. It needs PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..backends import Backend
from ..measure import timing
from .baselines import layers
from .baselines.layers import RUNTIME, Layer

DETR = [(100, 152), (50, 76), (25, 38), (13, 19)]  # An 800x1216 image has these levels.
ON_CPU: dict[str, Callable[[], Layer]] = {
    "raft": lambda: layers.raft(1, (55, 128)),
    "raft-stereo": lambda: layers.raft_stereo(1, (80, 180)),
    "unimatch": lambda: layers.unimatch(1, (56, 128)),
    "nat-56": lambda: layers.neighbourhood_attention([4, 56, 56, 2, 32], [7, 7]),
    "nat-14": lambda: layers.neighbourhood_attention([8, 14, 14, 8, 32], [7, 7]),
    "detr-encoder": lambda: layers.deformable_attention(1, [(side, side) for side in (64, 32, 16, 8)]),
    "dcn": lambda: layers.deformable_convolution(1, 64, (96, 96)),
}
ON_GPU: dict[str, Callable[[], Layer]] = {
    "raft-training": lambda: layers.raft(6, (46, 62)),
    "raft": lambda: layers.raft(1, (55, 128)),
    "raft-hd": lambda: layers.raft(1, (136, 240)),
    "raft-stereo": lambda: layers.raft_stereo(4, (80, 180)),
    "unimatch": lambda: layers.unimatch(4, (56, 128)),
    "detr-encoder": lambda: layers.deformable_attention(2, DETR),
    "detr-encoder-half": lambda: layers.deformable_attention(2, DETR, dtype=torch.float16),
    "detr-decoder": lambda: layers.deformable_attention(8, [(80, 80), (40, 40), (20, 20)], 300),
    "dcn": lambda: layers.deformable_convolution(8, 64, (96, 96)),
    "dcn-video": lambda: layers.deformable_convolution(1, 128, (180, 320), 16),
    "warp": lambda: layers.warp(8, 3, (436, 1024)),
    "warp-3d": lambda: layers.warp(1, 2, (160, 192, 224)),
    "nat-56-half": lambda: layers.neighbourhood_attention([64, 56, 56, 2, 32], [7, 7], "float16"),
    "nat-14-half": lambda: layers.neighbourhood_attention([64, 14, 14, 8, 32], [7, 7], "float16"),
    "nat-14": lambda: layers.neighbourhood_attention([64, 14, 14, 8, 32], [7, 7]),
    "nat-64-bfloat": lambda: layers.neighbourhood_attention([16, 64, 64, 6, 64], [7, 7], "bfloat16"),
    "nat-wide-half": lambda: layers.neighbourhood_attention([1, 128, 128, 8, 128], [31, 31], "float16"),
    "nat-video-half": lambda: layers.neighbourhood_attention([1, 16, 32, 32, 8, 64], [5, 9, 9], "float16"),
    "nat-text-half": lambda: layers.neighbourhood_attention([4, 8192, 8, 64], [255], "float16"),
    "flownetc": lambda: layers.correlation([8, 256, 48, 64], 10, 2),
    "flownetc-half": lambda: layers.correlation([8, 256, 48, 64], 10, 2, "float16"),
    "pwc-level2": lambda: layers.correlation([8, 32, 112, 256], 4, 1),
    "pwc-level4": lambda: layers.correlation([8, 96, 28, 64], 4, 1),
    "pwc-level4-half": lambda: layers.correlation([8, 96, 28, 64], 4, 1, "float16"),
}
ROWS = {"cpu": ON_CPU, "cuda": ON_GPU}  # A GPU gets the larger batches that it is used for.


class LayerRow(NamedTuple):
    """Times are in seconds, by tvmpatch and by each baseline."""

    name: str
    clock: str  # This is one of the backend's `clocks`.
    forward: dict[str, float]
    training: dict[str, float]  # These time the forward and the backward pass together.


def set_up(make: Callable[[], Layer], backend: Backend) -> Layer:
    torch.manual_seed(0)
    with torch.device(backend.name):
        return make()


def measure(name: str, layer: Layer, backend: Backend, rounds: int) -> list[LayerRow]:
    """Check a layer against its baselines, and time them all by each of the backend's clocks."""
    rivals = {"tvmpatch": layer.ours} | layer.baselines
    leaves = [x.clone().requires_grad_() for x in layer.inputs]
    slopes = list(map(torch.randn_like, layer.ours(*layer.inputs)))

    def train(way: layers.Way) -> list[torch.Tensor]:
        results = way(*leaves)
        return [*results, *torch.autograd.grad(results, leaves, slopes)]

    forward: dict[str, Any] = {rival: functools.partial(way, *layer.inputs) for rival, way in rivals.items()}
    training: dict[str, Any] = {
        rival: functools.partial(train, way) for rival, way in rivals.items() if rival != RUNTIME
    }
    for baseline in layer.baselines:
        calls = training if baseline in training else forward
        for own, theirs in zip(calls["tvmpatch"](), calls[baseline](), strict=True):
            # A position on a pixel may round to either slope.
            if not (own.float() - theirs).norm() <= 1e-2 * theirs.float().norm():
                raise RuntimeError(f"{name}: tvmpatch and {baseline} disagree")
    rows = []
    for kind, clock in backend.clocks.items():
        forward_times = timing.race(forward, rounds, clock, isolated=[RUNTIME])
        rows.append(LayerRow(name, kind, forward_times, timing.race(training, rounds, clock)))
    return rows
