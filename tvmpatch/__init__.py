"""Operators that slide a window over an image, compiled and tuned with TVM."""

from .api.correlation import correlation, correlation_grad, spatial_correlation_sample
from .api.operators import aggregate, combine, cost_volume, extract
from .api.patches import (
    SlidingWindow,
    extract_image_patches,
    fold,
    pack_col2patch,
    sliding_window,
    sliding_window_transpose,
    unfold,
    unpack_patch2col,
)
from .api.sequence import im2sequence, im2sequence_grad
from .deploy.bundle import load
from .deploy.exporter import export
from .tiling.mapping import map_tiles
from .workloads import recording

__all__ = [
    "SlidingWindow",
    "aggregate",
    "combine",
    "correlation",
    "correlation_grad",
    "cost_volume",
    "export",
    "extract",
    "extract_image_patches",
    "fold",
    "im2sequence",
    "im2sequence_grad",
    "load",
    "map_tiles",
    "pack_col2patch",
    "sliding_window",
    "sliding_window_transpose",
    "spatial_correlation_sample",
    "unfold",
    "unpack_patch2col",
]

recording.start_if_asked()
