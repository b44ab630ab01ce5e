"""Two small networks, to take down every road."""

import torch
from torch import nn

import tvmpatch
from tvmpatch.torch import Correlation, Unfold


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.decoder = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(25, 2, 3, padding=1)
        self.correlation = Correlation(pad_size=2, max_displacement=2)

    def forward(self, pair):
        return self.decoder(self.correlation(self.features(pair), self.features(1 - pair * pair)).relu())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.unfold, self.mix = Unfold(3, padding=1, stride=2), nn.Linear(27, 27)

    def forward(self, x):
        tokens = self.mix(self.unfold(x).transpose(1, 2))
        return x + tvmpatch.fold(
            tokens.transpose(1, 2), (x.shape[2], x.shape[3]), 3, padding=1, stride=2, reduce="mean"
        )


def build(kind):
    """The network, an input, and one of another batch and size."""
    torch.manual_seed(0)
    return kind().eval(), torch.rand(2, 3, 12, 14), torch.rand(3, 3, 17, 9)


MODELS = Flow, Block
