"""What people use today: the same results from NumPy and PyTorch. No public function ever calls these.

A peer works out its arguments beforehand, so that a small call costs only what a user's own lines would.
"""

from typing import Any

import numpy as np

from ...frontends import arrays
from ...frontends.base import Array
from ...measure import data
from . import moving, patches, shifts
from .steps import EAGER, Peer, Way

__all__ = ["EAGER", "ROUNDING", "Peer", "agrees", "peers", "plain"]

WAYS = {
    "extract": patches.extracting,
    "combine": patches.combining,
    "cost_volume": shifts.comparing,
    "aggregate": shifts.aggregating,
    "lookup": moving.looking_up,
    "sample": moving.sampling,
    "attention": moving.attending,
}
ROUNDING = "lookup", "sample"  # `grid_sample` rounds each position to a fraction of the image's size
MOST_COMPILED = 100  # steps of a loop; torch.compile takes minutes over more
MOST_STEPS = 4096  # nobody writes a longer loop


def plain(w: Any, device: str = "cpu") -> dict[str, Peer]:
    """Those that are PyTorch with no compiler."""
    return {name: way.peer for name, way in _ways(w, device).items()}


def peers(w: Any, on_gpu: bool = False, with_torch: bool = True) -> dict[str, Peer]:
    """By name; those named NumPy take arrays and the others tensors."""
    found = {} if on_gpu or w.dtype == "bfloat16" else {name: way.peer for name, way in _ways(w, None).items()}
    if with_torch:
        import torch

        torch.compiler.reset()
        for name, way in _ways(w, "cuda" if on_gpu else "cpu").items():
            found[name] = way.peer
            if way.compiled and way.steps <= MOST_COMPILED:
                found[way.compiled] = torch.compile(way.peer, dynamic=False, fullgraph=True)
    return found


def agrees(w: Any, result: Array, expected: np.ndarray) -> bool:
    """Whether a peer has computed the same."""
    if w.name not in ROUNDING:
        return data.agrees(result, expected)
    return np.allclose(arrays.as_numpy(result).reshape(expected.shape), expected, 0, 1e-3 * abs(expected).max())


def _ways(w: Any, device: str | None) -> dict[str, Way]:
    """With no device, NumPy's."""
    return {way.name: way for way in (WAYS[w.name](w, device) if w.name in WAYS else ()) if way.steps <= MOST_STEPS}
