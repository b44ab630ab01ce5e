"""What people use today: the same results from NumPy and PyTorch. No public function ever calls these.

A baseline works out its arguments beforehand, so that a small call costs only what a user's own lines would.
"""

from typing import Any

import numpy as np

from ...frontends import arrays
from ...frontends.libraries import Array
from ...measure import data
from ...measure.contest import Machine
from . import moving, patches, shifts
from .steps import EAGER, Baseline, Way

__all__ = ["EAGER", "ROUNDING", "Baseline", "agrees", "baselines", "plain"]

WAYS = {
    "extract": patches.extracting,
    "combine": patches.combining,
    "cost_volume": shifts.comparing,
    "aggregate": shifts.aggregating,
    "lookup": moving.looking_up,
    "sample": moving.sampling,
    "grid_sample": moving.at_a_grid,
    "attention": moving.attending,
}
ROUNDING = "lookup", "sample", "grid_sample"  # `grid_sample` rounds each position to a fraction of the image's size.
MOST_COMPILED = 100  # torch.compile takes minutes over a loop of more steps.
MOST_STEPS = 4096  # Nobody writes a longer loop.


def plain(op: Any, device: str = "cpu") -> dict[str, Baseline]:
    """The baselines that use PyTorch with no compiler."""
    return {name: way.baseline for name, way in _ways(op, device).items()}


def baselines(op: Any, machine: Machine, with_torch: bool = True) -> dict[str, Baseline]:
    """All the baselines by name. Those named NumPy take arrays, and the others take tensors."""
    found = {}
    if not machine.needs_torch and op.dtype != "bfloat16":
        found = {name: way.baseline for name, way in _ways(op, None).items()}
    if with_torch:
        import torch

        torch.compiler.reset()
        for name, way in _ways(op, machine.backend.name).items():
            found[name] = way.baseline
            if way.compiled and way.steps <= MOST_COMPILED:
                found[way.compiled] = torch.compile(way.baseline, dynamic=False, fullgraph=True)
    return found


def agrees(op: Any, result: Array, expected: np.ndarray) -> bool:
    """Whether a baseline has computed the same."""
    if op.name not in ROUNDING:
        return data.agrees(result, expected)
    return np.allclose(arrays.as_numpy(result).reshape(expected.shape), expected, 0, 1e-3 * abs(expected).max())


def _ways(op: Any, device: str | None) -> dict[str, Way]:
    """PyTorch's ways on that device, or with no device NumPy's."""
    return {way.name: way for way in (WAYS[op.name](op, device) if op.name in WAYS else ()) if way.steps <= MOST_STEPS}
