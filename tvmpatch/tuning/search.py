"""Choosing what to measure next: meta-schedule samples the schedule, and its XGBoost model ranks the samples."""

import contextlib
import json
import random
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import tvm
from tvm.s_tir import meta_schedule as ms

from tvmpatch import schedules

from .. import compiler
from ..core.targets import Target
from ..core.workload import Workload
from .history import Decisions, Trial

POOL = 6  # samples drawn for each one that is measured
FAILED = 1e3  # the cost of a candidate that did not run, where the default's is 1


class Search:
    """A decision may change the loops that later ones apply to, so a trace cannot be replayed with other decisions.
    Samples therefore come from running the schedule function again: meta-schedule's `ReplayFunc`."""

    def __init__(self, workload: Workload, target: Target, seed: int | None = None) -> None:
        self.workload, self.target, self.random = workload, target, random.Random(seed)
        self.trials: list[Trial] = []
        self._unlearned: list[Trial] = []
        self._parents: list[Decisions] = []
        self._drawn: list[Decisions] = []
        self._model = ms.cost_model.XGBModel(num_warmup_samples=8, adaptive_training=False)
        with _without_intrinsics():
            self._context = ms.TuneContext(
                _without_scalars(compiler.new_schedule(workload).mod["main"]),
                target=tvm.target.Target(target.tvm),
                space_generator=ms.space_generator.ScheduleFn(
                    self._sample, sch_rules=[], postprocs=[], mutator_probs={}
                ),
                search_strategy=ms.search_strategy.ReplayFunc(),
                rand_state=self.random.randrange(1, 2**31),
                num_threads=1,
            )

    def _sample(self, sch: tvm.s_tir.Schedule) -> None:
        """Most samples keep all but one or two decisions of a good candidate."""
        kept = dict(self.random.choice(self._parents)) if self.random.random() < 0.85 else {}
        for name in self.random.sample(sorted(kept), min(len(kept), self.random.choice((1, 2, 2, 3)))):
            del kept[name]
        sch.seed(self.random.randrange(1, 2**31))
        space = schedules.Space(sch, self.workload, self.target, kept, sample=True)
        schedules.apply(space)
        self._drawn.append(space.decisions)

    def propose(self, count: int, start: Decisions) -> list[Decisions]:
        """Up to `count` candidates that were not tried; none once the space is used up."""
        self._train()
        best = sorted((trial for trial in self.trials if trial.ratio), key=lambda trial: trial.ratio or 0)
        self._parents = [trial.decisions for trial in best[:4]] or [start]
        seen = {_key(decisions) for decisions in (start, *(trial.decisions for trial in self.trials))}
        fresh = {_key(d): (d, candidate) for d, candidate in self._draw(POOL * count) if _key(d) not in seen}
        if not fresh:
            return []
        decisions, candidates = zip(*fresh.values())
        scores = self._model.predict(self._context, list(candidates))
        ranked = [each for _, each in sorted(zip(scores, decisions), key=lambda pair: -pair[0])]
        trusted = count - count // 4  # the rest are taken at random, in case the model is wrong
        return ranked[:trusted] + self.random.sample(ranked[trusted:], min(count - trusted, len(ranked[trusted:])))

    def _draw(self, count: int) -> Iterator[tuple[Decisions, Any]]:
        self._drawn.clear()
        self._context.pre_tuning(count, count, design_spaces=[])
        candidates = self._context.generate_measure_candidates() or []
        self._context.post_tuning()
        return zip(self._drawn, candidates, strict=True)

    def learn(self, trials: Sequence[Trial]) -> None:
        self.trials += trials
        self._unlearned += trials

    def _train(self) -> None:
        candidates = [
            ms.MeasureCandidate(compiler.schedule(self.workload, self.target, t.decisions).sch, [])
            for t in self._unlearned
        ]
        results = [ms.runner.RunnerResult([trial.ratio or FAILED], None) for trial in self._unlearned]
        self._model.update(self._context, candidates, results)
        self._unlearned = []


def _without_scalars(function: tvm.tirx.PrimFunc) -> tvm.tirx.PrimFunc:
    """Meta-schedule takes only arrays as arguments, and a constant's value changes no decision."""
    scalars = [parameter for parameter in function.params if not tvm.tirx.is_buffer_var(parameter)]
    return function.specialize({scalar: tvm.tirx.const(0, "uint64") for scalar in scalars})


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


def _key(decisions: Decisions) -> str:
    return json.dumps(decisions, sort_keys=True)
