"""Spending a budget of trials on workloads, and keeping the winners."""

import collections
import functools
import itertools
import json
import math
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from .. import (
    compiler,  # noqa: F401  # It imports TVM with care.
    jit,
)
from ..backends import backend_of
from ..core.targets import Target
from ..jit import records, worker
from ..measure import data
from ..measure.contest import Machine
from ..workloads.entries import Entry
from . import loop
from .history import History
from .keeping import MARGIN, keep
from .laboratory import Laboratory
from .remote import Remote
from .task import Task

FINALISTS = 3
NEGLIGIBLE = 0.02  # The least workloads, up to this share of a recorded program's time in tvmpatch, get no trials.


class Tuner:
    def __init__(
        self,
        listed: Sequence[Entry],
        target: Target,
        logs: Path,
        remote: Remote | None = None,
        seed: int | None = None,
        guided: bool = True,
    ) -> None:
        backend = backend_of(target)
        if remote is None and not backend.can_run(target):
            raise ValueError(f"this machine cannot run kernels for {target.name}; measure them elsewhere with --rpc")
        if remote is None and Machine(backend).needs_torch and not data.has_torch():
            raise ValueError("tuning this machine's GPU needs PyTorch, for its memory and its timers")
        backend.compiler_version(target)  # With no compiler, this fails now and not in every candidate.
        self.target = target
        self.logs = logs
        self.remote = remote
        self.workers = remote.servers() if remote else 1
        self.hardware = f"RPC servers with the key {remote.key}" if remote else backend.hardware()
        # Batch sizes share a kernel, which is tuned at the one that does the most work.
        same_kernel = collections.defaultdict(list)
        for entry in listed:
            same_kernel[entry.kernel].append(entry)
        self.tasks = [self._task(number, group) for number, group in enumerate(same_kernel.values())]
        self.weighted = any("calls" in entry.fields for entry in listed)
        self.random = random.Random(seed)
        self.guided = guided

    def _task(self, number: int, group: list[Entry]) -> Task:
        def images(entry: Entry) -> int:
            return entry.fields.get("calls", 1) * entry.op.batch

        entry = max(group, key=images)
        history = History(entry.op, self.target, self.hardware, self.logs)
        return Task(number, entry, round(sum(map(images, group)) / entry.op.batch), history, measured=history.read())

    def run(
        self,
        trials: float,
        seconds: float = math.inf,
        on_trial: Callable[[Task], None] = lambda _: None,
        on_survey: Callable[[], None] = lambda: None,
    ) -> None:
        """Measure until `trials` or `seconds` are spent. On Ctrl-C, the winners so far are still confirmed and kept."""
        deadline = time.monotonic() + seconds
        with worker.scratch() as scratch:
            opened = functools.partial(Laboratory, self.target, self.remote, self.workers, scratch)
            self._laboratory = opened()
            try:
                self._survey()
                on_survey()
                self._search(trials, deadline, on_trial)
                self._conclude_all()
            except KeyboardInterrupt:
                self._laboratory.close()  # Its workers were interrupted too.
                self._laboratory = opened()
                self._conclude_all()
                raise
            finally:
                self._laboratory.close()
                jit.forget()

    def _survey(self) -> None:
        """Time the defaults, to learn where the time goes."""
        built = [future.result() for future in [self._laboratory.build(task, {}) for task in self.tasks]]
        for task, default in zip(self.tasks, built):
            task.default = default
            task.seconds = task.default_seconds = self._laboratory.measure(task, [task.default], 3).result()[0]
        total = sum(task.calls * task.default_seconds for task in self.tasks)
        for task in self.tasks:
            task.share = task.calls * task.default_seconds / total

    def _search(self, trials: float, deadline: float, on_trial: Callable[[Task], None]) -> None:
        """A recorded program's trials go where its time does; otherwise all workloads count alike."""
        tasks = self.tasks
        if self.weighted:
            tasks = sorted(tasks, key=lambda task: -task.share)
            before = itertools.accumulate((task.share for task in tasks), initial=0)
            tasks = [task for task, share in zip(tasks, before) if share < 1 - NEGLIGIBLE]
        weights = [task.calls if self.weighted else 1 / task.default_seconds for task in tasks]

        def allowance(task: Task) -> int:
            if self._laboratory.closed or time.monotonic() > deadline:
                return 0
            left = trials - sum(each.trials for each in tasks)
            first = max(trials * (task.share if self.weighted else 1 / len(tasks)), 1)  # All get a first round.
            return int(min(left, max(loop.ROUND, self.workers), math.inf if task.trials else first))

        # Ctrl-C must not land in meta-schedule's C++, so the loop has a thread, and ends when the laboratory closes.
        with ThreadPoolExecutor(1) as thread:
            try:
                tuning = thread.submit(
                    loop.tune, tasks, weights, self._laboratory, allowance, on_trial, self.random, self.guided
                )
                while not wait([tuning], 0.2).done:  # A wait with no limit may miss the signal.
                    pass
                tuning.result()
            except KeyboardInterrupt:
                self._laboratory.close()
                raise

    def _conclude_all(self) -> None:
        for task in self.tasks:
            if task.outcome == "not tried" and task.measured and not math.isnan(task.default_seconds):
                self._conclude(task)

    def _conclude(self, task: Task) -> None:
        """Time the best few again, beside the default and the record in use, with a fresh check of their results."""
        in_use = records.find(task.entry.kernel, self.target, self.logs)
        keys = list(map(json.dumps, self._laboratory.finalists(task, in_use, FINALISTS)))
        try:
            building = {key: self._laboratory.build(task, json.loads(key)) for key in dict.fromkeys(keys)}
            field = {key: future.result() for key, future in building.items()}
            times = self._laboratory.measure(task, list(field.values()), 9).result()
            default = field[keys[0]]
            current = field[keys[1]]
            winner = list(field.values())[times.index(min(times))]
            # The best of several is partly luck, so it must win once more.
            task.default_seconds, incumbent, seconds = self._laboratory.measure(
                task, [default, current, winner], 15
            ).result()
        except (ArithmeticError, ChildProcessError, TimeoutError) as error:
            raise RuntimeError(f"{task.entry.name}: a finalist failed when run again: {error!r}") from None
        if current == default:
            task.seconds = task.default_seconds
            task.outcome = "the default is best"
        else:
            task.seconds = incumbent
            task.outcome = "its record is best"
        to_beat = incumbent if winner == default else min(incumbent, task.default_seconds)
        if winner != current and seconds < MARGIN * to_beat:
            timed = self._laboratory.to_record(task, winner.decisions), seconds, task.default_seconds, self.hardware
            if keep(records.Record(task.entry.op, self.target.name, *timed), self.logs, beaten=in_use):
                task.seconds = seconds
                task.outcome = "new record"
