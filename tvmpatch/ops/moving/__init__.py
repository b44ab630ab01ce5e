"""The operators whose windows are placed by each query: `lookup`, `sample`, `attention`, and the layers' own."""

from .attention import Attention
from .attention_gradients import AttentionGradients
from .convolution import DeformableConvolution
from .deformable import DeformableAttention, DeformableColumns
from .grid_sample import GridSample
from .lookup import Lookup
from .neighbour_products import NeighbourProducts, RelativeBias
from .pyramid import Pyramid
from .pyramid_lookup import AddToPairs, PairsLookup, PyramidLookup
from .sample import Sample
from .softsplat import FlowSplat, SoftSplat

__all__ = [
    "AddToPairs",
    "Attention",
    "AttentionGradients",
    "DeformableAttention",
    "DeformableColumns",
    "DeformableConvolution",
    "FlowSplat",
    "GridSample",
    "Lookup",
    "NeighbourProducts",
    "PairsLookup",
    "Pyramid",
    "PyramidLookup",
    "RelativeBias",
    "Sample",
    "SoftSplat",
]
