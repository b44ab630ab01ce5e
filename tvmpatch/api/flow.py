"""`lookup` in the convention of UniMatch, which puts x before y.

It works in float32 at least, and rounds once: in a half type, a sum could overflow before it is scaled.
"""

import math
import numbers
from typing import Any

from ..core.plan import explaining
from ..frontends.libraries import Array
from . import array_ops, checks
from .keywords import with_synonyms
from .moving import lookup

GRID_SAMPLE_MODES = {"zeros": "zeros", "border": "replicate", "reflection": "reflect"}


@with_synonyms
def local_correlation_with_flow(
    feature0: Array, feature1: Array, flow: Any, local_radius: int, padding_mode: str = "zeros", dilation: int = 1
) -> Array:
    """UniMatch's: two `(N, C, H, W)` compared around `p + flow[p]`, as `(N, (2r+1)**2, H, W)` with the y shift slower.
    `flow` may be one number, such as 0."""
    with explaining("local_correlation_with_flow"):
        first, second = array_ops.of_one_type(
            feature0=array_ops.adopted("feature0", feature0, 4), feature1=array_ops.adopted("feature1", feature1, 4)
        )
        batch, channels, height, width = first.shape
        dtype = first.dtype
        first, second = array_ops.precise(first), array_ops.precise(second)
        if isinstance(flow, numbers.Real):
            flow = array_ops.filled((batch, 2, height, width), float(flow), first)
        flow = array_ops.precise(array_ops.shaped("flow", flow, batch, 2, height, width))
        reach = checks.integer("local_radius", local_radius, 0)
        step = checks.integer("dilation", dilation)
        mode = GRID_SAMPLE_MODES[checks.word("padding_mode", padding_mode, list(GRID_SAMPLE_MODES))]
        rows = array_ops.counting(height, flow)[:, None]
        columns = array_ops.counting(width, flow)
        centres = array_ops.joined([flow[:, 1:] + rows, flow[:, :1] + columns], 1)
        costs = lookup(first, second, centres, range(-reach * step, reach * step + 1, step), pad_mode=mode)
        return array_ops.rounded(
            costs.reshape(batch, (2 * reach + 1) ** 2, height, width) / math.sqrt(int(channels)), dtype
        )
