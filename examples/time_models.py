"""What a whole model gains: three networks of published sizes, with random weights, on PyTorch's layers and on ours."""

import functools
import itertools
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

import tvmpatch
from tvmpatch.measure import timing


def shift_by_shift(a, b, max_displacement, padding):
    """How flow networks correlate where their CUDA extension is missing."""
    b = F.pad(b, [padding] * 4)
    height, width = a.shape[2:]
    shifts = itertools.product(range(2 * max_displacement + 1), repeat=2)
    return torch.stack([(a * b[..., y : y + height, x : x + width]).mean(1) for y, x in shifts], 1)


PYTORCH = SimpleNamespace(unfold=F.unfold, fold=F.fold, correlation=shift_by_shift)


def convolution(inward, outward, stride=1):
    return nn.Sequential(nn.Conv2d(inward, outward, 3, stride, 1), nn.LeakyReLU(0.1))


def transformer(width, heads, hidden):
    return nn.TransformerEncoderLayer(width, heads, hidden, 0, "gelu", batch_first=True, norm_first=True)


class Flow(nn.Module):
    """PWC-Net's pyramid and dense decoders, with no warping and no context network."""

    shape = 2, 3, 384, 512

    def __init__(self):
        super().__init__()
        widths = [3, 16, 32, 64, 96, 128, 196]
        growth = [128, 128, 96, 64, 32]
        self.pyramid = nn.ModuleList(
            nn.Sequential(convolution(a, b, 2), convolution(b, b), convolution(b, b))
            for a, b in itertools.pairwise(widths)
        )
        self.decoders = nn.ModuleList(
            nn.ModuleList(map(convolution, itertools.accumulate([81 + width + 2, *growth]), [*growth, 2]))
            for width in widths[:1:-1]
        )

    def forward(self, pair, layers):
        levels = list(itertools.accumulate(self.pyramid, lambda x, level: level(x), initial=pair))
        flow = pair.new_zeros(1, 2, 1, 1)
        for features, (*dense, last) in zip(reversed(levels), self.decoders):
            first, second = features.chunk(2)
            costs = layers.correlation(first, second, max_displacement=4, padding=4)
            x = torch.cat([F.leaky_relu(costs, 0.1), first, F.interpolate(flow, first.shape[2:])], 1)
            for layer in dense:
                x = torch.cat([layer(x), x], 1)
            flow = last(x)
        return flow


class Outlooker(nn.Module):
    def __init__(self, width=192, heads=6):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.heads = heads
        self.values, self.weights, self.out = (nn.Linear(width, n) for n in (width, 81 * heads, width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
        )

    def forward(self, x, layers):
        n, height, width, channels = x.shape
        y = self.norm(x)
        window = {"padding": 1, "stride": 2}
        values = layers.unfold(self.values(y).permute(0, 3, 1, 2), 3, **window)
        weights = self.weights(F.avg_pool2d(y.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1))
        weights = weights.view(n, -1, self.heads, 9, 9).transpose(1, 2).softmax(-1)
        mixed = weights @ values.view(n, self.heads, channels // self.heads, 9, -1).permute(0, 1, 4, 3, 2)
        y = layers.fold(mixed.permute(0, 1, 4, 3, 2).reshape(n, 9 * channels, -1), (height, width), 3, **window)
        x = x + self.out(y.permute(0, 2, 3, 1))
        return x + self.mlp(x)


class Volo(nn.Module):
    """VOLO-D1: 4 outlookers and 14 transformer blocks."""

    shape = 4, 3, 224, 224

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 64, 7, 2, 3), convolution(64, 64), convolution(64, 64), nn.Conv2d(64, 192, 4, 4)
        )
        self.outlookers = nn.ModuleList(Outlooker() for _ in range(4))
        self.down = nn.Conv2d(192, 384, 2, 2)
        self.blocks = nn.Sequential(*(transformer(384, 12, 1152) for _ in range(14)))

    def forward(self, images, layers):
        x = self.stem(images).permute(0, 2, 3, 1)
        for outlooker in self.outlookers:
            x = outlooker(x, layers)
        return self.blocks(self.down(x.permute(0, 3, 1, 2)).flatten(2).mT)


class FuseFormer(nn.Module):
    """FuseFormer's soft split, its 8 blocks and its soft composition, on the features of two frames."""

    shape = 2, 128, 60, 108

    def __init__(self):
        super().__init__()
        self.split = nn.Linear(128 * 49, 512)
        self.compose = nn.Linear(512, 128 * 49)
        self.attention = nn.ModuleList(nn.MultiheadAttention(512, 4, batch_first=True) for _ in range(8))
        self.inward, self.outward = (nn.ModuleList(nn.Linear(*n) for _ in range(8)) for n in ((512, 1960), (1960, 512)))

    def forward(self, features, layers):
        window = {"kernel_size": 7, "padding": 3, "stride": 3}
        unfold = functools.partial(layers.unfold, **window)
        fold = functools.partial(layers.fold, output_size=self.shape[2:], **window)
        x = self.split(unfold(features).mT)
        overlap = fold(x.new_ones(1, 49, x.shape[1]))
        for attention, inward, outward in zip(self.attention, self.inward, self.outward):
            y = F.layer_norm(x, [512]).view(1, -1, 512)
            x = x + attention(y, y, y, need_weights=False)[0].view_as(x)
            x = x + outward(unfold(fold(inward(F.layer_norm(x, [512])).mT) / overlap).mT.relu())
        return fold(self.compose(x).mT)


def main(rounds=5):
    timing.keep_freed_pages()
    torch.manual_seed(0)
    for model in (Flow(), Volo(), FuseFormer()):
        x = torch.rand(model.shape)
        both = {"PyTorch": PYTORCH, "tvmpatch": tvmpatch}
        runs = {name: functools.partial(model, x, layers) for name, layers in both.items()}
        infer = {name: torch.no_grad()(run) for name, run in runs.items()}
        torch.testing.assert_close(infer["tvmpatch"](), infer["PyTorch"](), rtol=1e-3, atol=1e-3)
        train = {name: lambda run=run: run().square().mean().backward() for name, run in runs.items()}
        for kind, calls in (("inference", infer), ("training", train)):
            theirs, ours = timing.race(calls, rounds).values()
            print(f"{type(model).__name__} {kind}: {1000 * theirs:.0f} ms to {1000 * ours:.0f}, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
