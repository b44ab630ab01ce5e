"""Where candidates are drawn and built, several at a time, and then timed with nothing else running."""

import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ..core.targets import Target
from ..jit.records import Record
from . import candidates, drawing
from .candidates import Built
from .history import Decisions
from .remote import Remote
from .task import Task
from .workers import Workers

SLOW = 0.02  # A call of so many seconds averages out the noise by itself, and needs fewer rounds.
TIME_LIMIT = 60  # A candidate may take so many seconds, besides what the default's time explains.
BUILD_LIMIT = 300


class Laboratory:
    def __init__(self, target: Target, remote: Remote | None, servers: int, folder: Path) -> None:
        self.target = target
        self.remote = remote
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.closed = False
        self._builders = Workers(min(len(os.sched_getaffinity(0)), 4))
        self._timers = Workers(servers)
        self._numbers = itertools.count()

    def draw(self, task: Task, parents: Sequence[Decisions], count: int, seed: int) -> list[Decisions]:
        arguments = task.entry.op, self.target, parents, [trial.decisions for trial in task.known], count, seed
        return self._builders.submit(BUILD_LIMIT, drawing.draw, *arguments).result()

    def finalists(self, task: Task, in_use: Record | None, count: int) -> list[Decisions]:
        arguments = task.entry.kernel, self.target, in_use, [trial.decisions for trial in task.best(count)]
        return self._builders.submit(BUILD_LIMIT, drawing.finalists, *arguments).result()

    def to_record(self, task: Task, decisions: Decisions) -> Decisions:
        return self._builders.submit(BUILD_LIMIT, drawing.to_record, task.entry.kernel, self.target, decisions).result()

    def build(self, task: Task, decisions: Decisions) -> Future[Built]:
        folder = self.folder / str(next(self._numbers))
        return self._builders.submit(
            BUILD_LIMIT, candidates.build, task.entry, self.target, decisions, folder, bool(self.remote)
        )

    def measure(self, task: Task, field: Sequence[Any], rounds: int) -> Future[list[float]]:
        function = self.remote.measure if self.remote else candidates.measure
        if task.default_seconds > SLOW:
            rounds = rounds // 3 + 1
        # Each worker first computes the reference, on the plain schedule, which may be 200 times slower.
        limit = TIME_LIMIT + (200 + 10 * rounds * len(field)) * task.default_seconds
        return self._timers.submit(
            3600 if math.isnan(limit) else limit, function, task.entry, self.target, field, rounds
        )

    def discard(self, built: Built) -> None:
        shutil.rmtree(built.library.parent)

    def close(self) -> None:
        """Jobs that are under way, and all later ones, fail."""
        self.closed = True
        self._builders.close()
        self._timers.close()
