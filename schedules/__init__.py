"""Schedules. Each is also its own search space: see `Space.choose`."""

from .cpu import SCHEDULES as CPU
from .cuda import SCHEDULES as CUDA
from .space import Space
from .sums import finish_sums

__all__ = ["Space", "apply"]


def apply(space: Space, plain: bool = False) -> None:
    """Schedule the workload for the target. The `plain` schedule applies to anything, and is the tuner's reference."""
    schedules = CUDA if space.target.is_cuda else CPU
    degenerate = "degenerate" in space.sch.mod["main"].attrs  # it lacks stages that its own schedule expects
    schedules["plain" if plain or degenerate else space.workload.op](space)
    finish_sums(space)
