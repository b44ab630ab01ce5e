"""Choosing what to measure next: meta-schedule's search strategy, and the features for its cost model."""

import functools
import json
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from .history import Decisions, Trial
from .laboratory import Laboratory

POOL = 8  # So many samples are drawn for each one that is measured.
SURVEY = 8  # The first trials are drawn at random, as each then tells the model about every choice.
# The features have so many columns. A decision's name, or a word that it may take, keeps one for the whole search.
COLUMNS = 128


def candidate(definition: tvm.IRModule, task: int, decisions: Decisions) -> ms.MeasureCandidate:
    """A label follows it through meta-schedule, in its module and in its trace, to the worker that schedules it."""
    sch = s_tir.Schedule(definition)
    sch.annotate(sch.get_sblock("root"), "label", json.dumps([task, decisions]))
    return ms.MeasureCandidate(sch, [])


def label(module: tvm.IRModule) -> tuple[int, Decisions]:
    return tuple(json.loads(str(module["main"].body.block.annotations["label"])))


@derived_object
class Strategy(ms.search_strategy.PySearchStrategy):
    """Varies a task's best candidates, and lets the model rank those. Unless `guided`, it samples at random."""

    def __init__(
        self, task: Any, laboratory: Laboratory, allowance: Callable[[Any], int], rng: random.Random, guided: bool
    ) -> None:
        self.task = task
        self.laboratory = laboratory
        self.allowance = allowance
        self.rng = rng
        self.guided = guided

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self.context = context

    def pre_tuning(self, max_trials: int, per_round: int, spaces: Any, database: Any = None, model: Any = None) -> None:
        self.model = model
        task = self.task
        earlier = [candidate(self.context.mod, task.number, trial.decisions) for trial in task.known]
        model.update(self.context, earlier, [result(trial, task.default_seconds) for trial in task.known])

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        count = self.allowance(self.task)
        if not count:
            return None
        task = self.task
        guided = self.guided and len(self.task.measured) >= SURVEY
        parents, pool = ([trial.decisions for trial in task.best(4)], POOL * count) if guided else ([], 2 * count)
        draw = functools.partial(self.laboratory.draw, task, seed=self.rng.getrandbits(64))
        drawn = [candidate(self.context.mod, task.number, each) for each in draw(parents, pool) or draw([], 100)]
        if not (drawn and guided):
            return drawn[:count] or None
        ranked = [drawn[i] for i in np.argsort(-self.model.predict(self.context, drawn), kind="stable")]
        trusted = count - count // 4  # The rest are taken at random, in case the model is wrong.
        return ranked[:trusted] + self.rng.sample(ranked[trusted:], min(count - trusted, len(ranked[trusted:])))

    def notify_runner_results(self, candidates: Any, results: Any) -> None:
        pass

    def post_tuning(self) -> None:
        pass


def result(trial: Trial, default_seconds: float) -> ms.runner.RunnerResult:
    if trial.ratio is None:
        return ms.runner.RunnerResult(None, trial.error or "failed")
    return ms.runner.RunnerResult([trial.ratio * default_seconds], None)


@derived_object
class Features(ms.feature_extractor.PyFeatureExtractor):
    """The task and the decisions themselves. Features of the loops would miss those that the compiler carries out."""

    def __init__(self) -> None:
        self.columns: dict[str, int] = {"task": 0}

    def extract_from(self, context: ms.TuneContext, candidates: Sequence[ms.MeasureCandidate]) -> list[Any]:
        rows = np.zeros((len(candidates), 1, COLUMNS), np.float32)
        for (row,), each in zip(rows, candidates):
            row[0], decisions = label(each.sch.mod)
            for name, value in decisions.items():
                key, size = (f"{name}={value}", 1.0) if isinstance(value, str) else (name, math.log2(2 + value))
                row[self.columns.setdefault(key, len(self.columns)) % COLUMNS] = size
        return [tvm.runtime.tensor(row) for row in rows]
