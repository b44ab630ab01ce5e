"""Drawing the decisions to try. This schedules, so it runs in worker processes: see `jit.worker`."""

import json
import random
from collections.abc import Sequence

from .. import compiler, jit
from ..core.op import Op
from ..core.targets import Target
from ..jit.records import Record
from ..workloads.entries import Entry
from .history import Decisions


def draw(
    op: Op, target: Target, parents: Sequence[Decisions], tried: Sequence[Decisions], count: int, seed: int
) -> list[Decisions]:
    """The distinct new schedules among `count` samples. Most cross two of the `parents`, and draw a few anew.

    A decision may change the loops that later ones apply to, so a trace cannot be replayed with other decisions.
    Each sample runs the schedule function again.
    """
    rng = random.Random(seed)
    drawn = {}
    for _ in range(count):
        pair = rng.choices(parents, k=2) if parents and rng.random() < 0.85 else [{}]
        kept = {name: rng.choice(pair).get(name, value) for name, value in pair[0].items()}
        for name in rng.sample(sorted(kept), min(len(kept), rng.choice((1, 1, 2, 3)))):
            del kept[name]
        decisions = compiler.schedule(op, target, kept, rng).decisions
        drawn[json.dumps(decisions, sort_keys=True)] = decisions
    return [decisions for decisions in drawn.values() if decisions not in tried]


def finalists(kernel: Op, target: Target, in_use: Record | None, best: Sequence[Decisions]) -> list[Decisions]:
    """The default, the record in use, and the `best`. A search fixes the batch size, which may offer choices that the
    kernel itself does not."""
    return [compiler.decide(kernel, target, each) for each in ({}, jit.decisions_for(kernel, target, in_use), *best)]


def to_record(kernel: Op, target: Target, decisions: Decisions) -> Decisions:
    """The decisions to store. Prefetch distances at their defaults are left out, as a record serves other processors,
    which have their own."""
    others = {name: value for name, value in decisions.items() if not name.endswith("_ahead")}
    defaults = compiler.decide(kernel, target, others)
    return {name: value for name, value in decisions.items() if name in others or defaults.get(name) != value}


def around_the_default(entry: Entry, target: Target, count: int, seed: int) -> list[Decisions]:
    """The default, and variations of it: `count` in all."""
    default = compiler.decide(entry.kernel, target, {})
    drawn = draw(entry.op, target, [default], [default], 4 * count, seed)[: count - 1]
    return [default, *(compiler.decide(entry.kernel, target, each) for each in drawn)]
