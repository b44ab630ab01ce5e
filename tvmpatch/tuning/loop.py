"""Meta-schedule's tuning loop, with our builder, runner and database as its plug-ins."""

import contextlib
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from .. import compiler
from . import search
from .candidates import Built
from .history import Trial
from .laboratory import Laboratory
from .task import Task

ROUND = 4  # The cost model is updated after so many trials.
SHALLOW = ms.cost_model.xgb_model.XGBConfig(max_depth=2, gamma=0)  # Deeper trees would learn a few trials by heart.


def tune(
    tasks: Sequence[Task],
    weights: Sequence[float],
    laboratory: Laboratory,
    allowance: Callable[[Task], int],
    on_trial: Callable[[Task], None],
    rng: random.Random,
    guided: bool,
) -> None:
    """The task scheduler gives each round to the task that promises most, by its weight and its progress. A task ends
    when its `allowance` of trials for a round is 0."""
    with _without_intrinsics():
        contexts = [
            ms.TuneContext(
                compiler.define(task.entry.op).with_attr("task", task.number),
                target=tvm.target.Target(laboratory.target.tvm),
                space_generator=ms.space_generator.ScheduleFn(lambda sch: sch, [], [], {}),
                search_strategy=search.Strategy(task, laboratory, allowance, rng, guided),
                num_threads=1,
            )
            for task in tasks
        ]
    notes = Notes({task.number: task for task in tasks})
    with tempfile.TemporaryDirectory(prefix="tvmpatch-") as scratch:
        ms.tune_tasks(
            tasks=contexts,
            task_weights=list(weights),
            work_dir=scratch,
            max_trials_global=2**31 - 1,
            num_trials_per_iter=ROUND,
            builder=Builder(laboratory, notes),
            runner=Runner(laboratory, notes),
            database=Database(notes, on_trial),
            cost_model=ms.cost_model.XGBModel(
                extractor=search.Features(), config=SHALLOW, num_warmup_samples=4, adaptive_training=False
            ),
            measure_callbacks=[ms.measure_callback.AddToDatabase(), ms.measure_callback.UpdateCostModel()],
            task_scheduler=ms.task_scheduler.GradientBased(seed=rng.randrange(1, 2**31)),
        )
    if notes.fatal:
        raise notes.fatal


class Notes:
    """What meta-schedule's own objects have no room for."""

    def __init__(self, tasks: dict[int, Task]) -> None:
        self.tasks = tasks
        self.built: dict[str, tuple[Task, Built]] = {}  # The key is the library's path.
        self.trials: dict[str, Trial] = {}  # The key is the candidate's label.
        self.fatal: BaseException | None = None

    def note(self, task: Task, decisions: Any, laboratory: Laboratory, outcome: Callable[[], Any]) -> Trial:
        """An error is the candidate's fault, unless the laboratory has closed or cannot be reached."""
        try:
            trial = Trial(decisions, outcome())
        except Exception as error:
            trial = Trial(decisions, None, repr(error)[:300])
            if isinstance(error, ConnectionError) and not laboratory.closed:
                self.fatal = error
                laboratory.close()
            if laboratory.closed:
                return trial
        self.trials[json.dumps([task.number, decisions])] = trial
        return trial


@derived_object
class Builder(ms.builder.PyBuilder):
    def __init__(self, laboratory: Laboratory, notes: Notes) -> None:
        self.laboratory = laboratory
        self.notes = notes

    def build(self, inputs: Sequence[ms.builder.BuilderInput]) -> list[ms.builder.BuilderResult]:
        """All the builds are started before any is waited for."""
        started = []
        for candidate in inputs:
            number, decisions = search.label(candidate.mod)
            task = self.notes.tasks[number]
            started.append((task, decisions, self.laboratory.build(task, decisions)))
        results = []
        for task, decisions, future in started:
            if future.exception():
                trial = self.notes.note(task, decisions, self.laboratory, future.result)
                results.append(ms.builder.BuilderResult(None, trial.error))
            else:
                library = str(future.result().library)
                self.notes.built[library] = task, future.result()
                results.append(ms.builder.BuilderResult(library, None))
        return results


@derived_object
class Runner(ms.runner.PyRunner):
    """Checks each candidate, and times it in turns with the default, so that a busy spell falls on both."""

    def __init__(self, laboratory: Laboratory, notes: Notes) -> None:
        self.laboratory = laboratory
        self.notes = notes

    def run(self, inputs: Sequence[ms.runner.RunnerInput]) -> list[ms.runner.RunnerFuture]:
        jobs = [self.notes.built.pop(str(each.artifact_path)) for each in inputs]
        futures = [self.laboratory.measure(task, [task.default, built], 5) for task, built in jobs]
        return [self._finished(task, built, future) for (task, built), future in zip(jobs, futures)]

    def _finished(self, task: Task, built: Built, future: Any) -> ms.runner.RunnerFuture:
        trial = self.notes.note(task, built.decisions, self.laboratory, lambda: future.result()[1] / future.result()[0])
        self.laboratory.discard(built)
        return ms.runner.RunnerFuture(lambda: True, lambda: search.result(trial, task.default_seconds))


@derived_object
class Database(ms.database.PyDatabase):
    """Keeps each task's readable history. Meta-schedule's own would embed the IR, and ignore the target."""

    def __init__(self, notes: Notes, on_trial: Callable[[Task], None]) -> None:
        self.notes = notes
        self.on_trial = on_trial

    def commit_workload(self, mod: tvm.IRModule) -> ms.database.Workload:
        return ms.database.Workload(mod)

    def commit_tuning_record(self, record: ms.database.TuningRecord) -> None:
        label = str(record.trace.insts[-1].inputs[1])
        trial = self.notes.trials.pop(label, None)
        if trial:
            task = self.notes.tasks[json.loads(label)[0]]
            task.history.add(trial)
            task.measured.append(trial)
            task.trials += 1
            self.on_trial(task)


@contextlib.contextmanager
def _without_intrinsics() -> Iterator[None]:
    """A `TuneContext` imports TVM's tensor intrinsics, which takes half a minute; no schedule here uses one."""
    stand_in = ModuleType("tvm.s_tir.tensor_intrin")
    sys.modules.setdefault(stand_in.__name__, stand_in)
    try:
        yield
    finally:
        if sys.modules[stand_in.__name__] is stand_in:
            del sys.modules[stand_in.__name__]
