"""Schedules: how each operator's loops are laid out on each target.

`cpu` and `cuda` each have a table of strategies for every operator: see `strategy`. A strategy works on a `Space`,
which is also the tuner's search space.
"""

from collections.abc import Callable

from tvm import s_tir

from .space import Space
from .strategy import Schedules
from .sums import finish_sums

__all__ = ["Schedules", "Space", "apply"]

Define = Callable[..., s_tir.Schedule]  # It takes an algorithm, its margins, and its parameters.


def apply(space: Space, schedules: Schedules, define: Define, plain: bool = False) -> None:
    """Pick a strategy, `define` its algorithm, and schedule that. The `plain` one is the tuner's reference."""
    strategy = schedules.plain if plain else schedules.pick(space)
    space.start(define(space.algorithm, strategy.margins(space.op), **strategy.parameters(space)))
    if "degenerate" in space.sch.mod["main"].attrs:  # It lacks stages that its strategy expects.
        strategy = schedules.plain
        space.start(define(space.algorithm, {}))
    strategy.schedule(space)
    finish_sums(space)
