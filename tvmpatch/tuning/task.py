"""One kernel to tune."""

import math
from dataclasses import dataclass, field

from ..workloads.entries import Entry
from .candidates import Built
from .history import History, Trial


@dataclass
class Task:
    number: int
    entry: Entry
    calls: int
    history: History
    default: Built | None = None
    default_seconds: float = math.nan
    seconds: float = math.nan  # The schedule that calls will use takes this long.
    share: float = 0  # It has this share of the time that all the tasks take.
    trials: int = 0  # This run has made so many.
    outcome: str = "not tried"
    measured: list[Trial] = field(default_factory=list)  # These include the trials of earlier runs.

    @property
    def known(self) -> list[Trial]:
        """With the default, which every ratio is measured against."""
        return [Trial(self.default.decisions, 1.0), *self.measured] if self.default else self.measured

    def best(self, count: int) -> list[Trial]:
        return sorted((trial for trial in self.known if trial.ratio), key=lambda trial: trial.ratio or 0)[:count]
