"""Schedules. Each is also its own search space: see `Space.choose`."""

from collections.abc import Callable

from tvm import s_tir

from . import cpu, cuda
from .margins import Margins
from .space import Space
from .sums import finish_sums

__all__ = ["Space", "apply"]


def apply(space: Space, define: Callable[[str, Margins], s_tir.Schedule], plain: bool = False) -> None:
    """Choose the operator's algorithm, `define` it, and schedule it for the target: by its own rule, or else by the
    general one. The `plain` rule on the first algorithm is the tuner's reference."""
    target, (algorithm, *others) = cuda if space.target.is_cuda else cpu, space.op.algorithms
    if others and not plain:
        algorithm = space.choose("algorithm", algorithm, others)
    rule = target.PLAIN if plain else target.RULES.get((space.op.name, algorithm), target.GENERAL)
    space.sch = define(algorithm, rule.margins(space.op))
    if "degenerate" in space.sch.mod["main"].attrs:  # it lacks stages that its own rule expects
        rule, space.sch = target.PLAIN, define(algorithm, {})
    rule.schedule(space)
    finish_sums(space)
