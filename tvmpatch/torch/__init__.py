"""PyTorch modules, and `convert`.

Importing this package also registers the operators, as loading an exported program needs.
"""

from ..frontends.torch import frontend  # noqa: F401
from .attention import NeighborhoodAttention1D, NeighborhoodAttention2D, NeighborhoodAttention3D
from .conversion import convert
from .modules import (
    Correlation,
    DeformConv2d,
    FlowNet2Correlation,
    Fold,
    Im2Sequence,
    SlidingWindow,
    SlidingWindowTranspose,
    SpatialCorrelationSampler,
    Unfold,
)

__all__ = [
    "Correlation",
    "DeformConv2d",
    "FlowNet2Correlation",
    "Fold",
    "Im2Sequence",
    "NeighborhoodAttention1D",
    "NeighborhoodAttention2D",
    "NeighborhoodAttention3D",
    "SlidingWindow",
    "SlidingWindowTranspose",
    "SpatialCorrelationSampler",
    "Unfold",
    "convert",
]
