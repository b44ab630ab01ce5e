"""Schedules. Each is also its own search space: see `Space.choose`."""

from collections.abc import Callable

from tvm import s_tir

from . import cpu, cuda
from .margins import Margins
from .space import Space
from .sums import finish_sums

__all__ = ["Space", "apply"]


def apply(space: Space, define: Callable[[str | None, Margins], s_tir.Schedule], plain: bool = False) -> None:
    """Choose the operator's algorithm, `define` it, and schedule it for the target: by its own rule, or else by the
    general one. The `plain` rule, on the operator's `define`, is the tuner's reference."""
    target, op = cuda if space.target.is_cuda else cpu, space.op
    rules = {each: target.RULES[op.name, each] for each in op.algorithms if (op.name, each) in target.RULES}
    rules = {each: rule for each, rule in rules.items() if rule.applies(op)}
    first, *others = rules or op.algorithms
    space.algorithm = None if plain else space.choose("algorithm", first, others) if others else first
    rule = rules.get(space.algorithm, target.GENERAL) if space.algorithm else target.PLAIN
    space.sch = define(space.algorithm, rule.margins(op))
    if "degenerate" in space.sch.mod["main"].attrs:  # it lacks stages that its own rule expects
        rule, space.sch = target.PLAIN, define(space.algorithm, {})
    rule.schedule(space)
    finish_sums(space)
