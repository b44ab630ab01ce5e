"""Strategies, and how a table of them picks one.

A strategy is one way to schedule one of an operator's algorithms. A table lists them with the most special first. The
first legal one that pays decides the algorithm, unless the tuner's decision "algorithm" names another. That algorithm's
first legal strategy then runs. A strategy with a `switch` is optional: it runs by default only if it pays, and the
tuner turns it on or off by the decision of that name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tvmpatch.core.op import OPS, Op
from tvmpatch.ops.algorithms import Algorithm

from .margins import Margins, no_margins
from .space import Space


def always(_: Any) -> bool:
    return True


def no_parameters(_: Any) -> dict[str, Any]:
    return {}


class Strategy(NamedTuple):
    """Its functions take the `Space`. All but the first run before there are loops."""

    schedule: Callable[[Any], Any]
    margins: Callable[[Any], Margins] = no_margins
    algorithm: str = Algorithm.DIRECT
    is_legal: Callable[[Any], Any] = always
    pays: Callable[[Any], Any] = always
    switch: str | None = None
    parameters: Callable[[Any], dict[str, Any]] = no_parameters  # The algorithm takes these as keywords.


Table = Sequence[Strategy]


def first_chosen(space: Space, table: Table, subject: Any) -> Strategy:
    """The first strategy that is legal for the `subject`, and not switched off."""
    for strategy in table:
        if not strategy.is_legal(subject):
            continue
        if strategy.switch is None or space.choose(strategy.switch, int(bool(strategy.pays(subject))), [0, 1]):
            return strategy
    raise LookupError(f"no strategy is legal for {space.op}")


class Schedules(NamedTuple):
    """All that one backend knows of scheduling."""

    tables: Mapping[type[Op], Table]
    general: Strategy  # It serves any algorithm of an operator that has no legal strategy of its own.
    plain: Strategy  # It shares little with the others, so that its results can check theirs.

    def pick(self, space: Space) -> Strategy:
        """This also sets `space.algorithm`."""
        algorithms = space.op.algorithms
        table = [each for each in self.tables.get(OPS[space.op.name], ()) if each.algorithm in algorithms]
        legal = [each for each in table if each.switch is None and each.is_legal(space)]
        if not legal:
            table = legal = [self.general._replace(algorithm=algorithm) for algorithm in algorithms]
        default = str(next((each for each in legal if each.pays(space)), legal[-1]).algorithm)
        others = [str(each.algorithm) for each in legal if each.algorithm != default]
        space.algorithm = space.choose("algorithm", default, others) if others else default
        return first_chosen(space, [each for each in table if each.algorithm == space.algorithm], space)
