"""The operators, one to a file. Nothing here knows a target, and TVM is imported only when one is defined."""

from .aggregate import Aggregate
from .combine import Combine
from .cost_volume import CostVolume
from .extract import Extract
from .l1_slope import L1Slope
from .matrix_product import MatrixProduct
from .moving import (
    AddToPairs,
    Attention,
    AttentionGradients,
    DeformableAttention,
    DeformableColumns,
    DeformableConvolution,
    FlowSplat,
    GridSample,
    Lookup,
    NeighbourProducts,
    PairsLookup,
    Pyramid,
    PyramidLookup,
    RelativeBias,
    Sample,
    SoftSplat,
)
from .ragged import RaggedCombine, RaggedExtract
from .tiles import Blend, Cut

__all__ = [
    "AddToPairs",
    "Aggregate",
    "Attention",
    "AttentionGradients",
    "Blend",
    "Combine",
    "CostVolume",
    "Cut",
    "DeformableAttention",
    "DeformableColumns",
    "DeformableConvolution",
    "Extract",
    "FlowSplat",
    "GridSample",
    "L1Slope",
    "Lookup",
    "MatrixProduct",
    "NeighbourProducts",
    "PairsLookup",
    "Pyramid",
    "PyramidLookup",
    "RaggedCombine",
    "RaggedExtract",
    "RelativeBias",
    "Sample",
    "SoftSplat",
]
