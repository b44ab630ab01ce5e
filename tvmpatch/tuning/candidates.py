"""Building candidates, and timing them on this machine. This runs in worker processes, which may crash."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import compiler
from ..backends import backend_of
from ..core.targets import Target
from ..deploy import exporter
from ..measure import contest
from ..measure.timing import race
from ..runtime.library import Library
from ..workloads.entries import Entry
from .history import Decisions

WRONG = "a candidate gave a wrong result"


class Built(NamedTuple):
    decisions: Decisions
    library: Path


def build(entry: Entry, target: Target, decisions: Decisions, folder: Path, served: bool) -> Built:
    """The very library that a call would load; or for an RPC server, a bundle's. With no decisions, the default's."""
    folder.mkdir()
    decisions = decisions or compiler.decide(entry.kernel, target, {})
    if not served:
        return Built(decisions, compiler.build(entry.kernel, target, decisions, folder))
    exporter.write([entry._replace(name="run")], [[decisions]], [target], folder, "candidate", served=True)
    return Built(decisions, next(folder.glob("*.so")))


def measure(entry: Entry, target: Target, candidates: Sequence[Built], rounds: int) -> list[float]:
    """The seconds of each."""
    entrants = {
        i: contest.entrant(_loaded(each.library).function(), entry.op, entry.kernel)
        for i, each in enumerate(candidates)
    }
    return timed(entrants, contest.problem(entry.op), contest.Machine(backend_of(target)), rounds)


def timed(
    entrants: Mapping[int, contest.Entrant], posed: contest.Problem, machine: contest.Machine, rounds: int
) -> list[float]:
    calls, wrong = contest.qualify(entrants, posed, machine)
    if wrong:
        raise ArithmeticError(WRONG)
    return list(race(calls, rounds, machine.clock, turn=0.008).values())


_loaded = functools.lru_cache(8)(Library)
