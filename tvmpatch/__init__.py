"""Operators that slide a window over an image, compiled and tuned with TVM."""

from . import _linux  # noqa: F401
from .api.attention import na1d, na1d_av, na1d_qk, na2d, na2d_av, na2d_qk, na3d, na3d_av, na3d_qk
from .api.blocks import CorrBlock, CorrBlock1D
from .api.columns import deformable_unfold
from .api.convolution import deform_conv2d
from .api.correlation import correlation, correlation_grad, spatial_correlation_sample
from .api.deformable import multi_scale_deformable_attn
from .api.flow import local_correlation_with_flow
from .api.moving import lookup, sample, splat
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
from .api.warping import grid_sample, softsplat
from .deploy.bundle import load
from .deploy.exporter import export
from .tiling.mapping import map_tiles
from .workloads import recording

__all__ = [
    "CorrBlock",
    "CorrBlock1D",
    "SlidingWindow",
    "aggregate",
    "combine",
    "correlation",
    "correlation_grad",
    "cost_volume",
    "deform_conv2d",
    "deformable_unfold",
    "export",
    "extract",
    "extract_image_patches",
    "fold",
    "grid_sample",
    "im2sequence",
    "im2sequence_grad",
    "load",
    "local_correlation_with_flow",
    "lookup",
    "map_tiles",
    "multi_scale_deformable_attn",
    "na1d",
    "na1d_av",
    "na1d_qk",
    "na2d",
    "na2d_av",
    "na2d_qk",
    "na3d",
    "na3d_av",
    "na3d_qk",
    "pack_col2patch",
    "sample",
    "sliding_window",
    "sliding_window_transpose",
    "softsplat",
    "spatial_correlation_sample",
    "splat",
    "unfold",
    "unpack_patch2col",
]

recording.start_if_asked()
