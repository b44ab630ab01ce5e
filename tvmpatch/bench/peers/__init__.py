"""What people use today: the same results from NumPy and PyTorch. No public function ever calls these.

A peer works out its arguments beforehand, so that a small call costs only what a user's own lines would.
"""

from typing import Any

from . import patches, shifts
from .steps import EAGER, Peer, Way

__all__ = ["EAGER", "Peer", "peers", "plain"]

WAYS = {
    "extract": patches.extracting,
    "combine": patches.combining,
    "cost_volume": shifts.comparing,
    "aggregate": shifts.aggregating,
}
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


def _ways(w: Any, device: str | None) -> dict[str, Way]:
    """With no device, NumPy's."""
    return {way.name: way for way in (WAYS[w.name](w, device) if w.name in WAYS else ()) if way.steps <= MOST_STEPS}
