"""One row of the benchmark: check the results, then time everything in turn."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import jit
from ..backends import backend_of
from ..core.dtypes import DTYPES
from ..core.targets import Target
from ..frontends import arrays
from ..frontends.libraries import Array
from ..measure import contest, data
from ..measure.timing import race
from ..runtime.clock import Call
from ..workloads.entries import Entry
from . import limits
from .baselines import ROUNDING, Baseline, agrees, baselines
from .calls import public, training


class Row(NamedTuple):
    """Times are in seconds."""

    name: str
    op: str
    tvmpatch: float  # This times the public function, which allocates its result.
    baselines: dict[str, float]
    into_out: float  # This times the kernel, into an existing result.
    generic: float  # This times the size-generic kernel in the same way.
    limit: float
    multiplies: bool  # If so, that limit is the rate of multiply-adds.
    training: dict[str, float]  # These time both passes on tensors, for tvmpatch and for each baseline.

    @property
    def fastest_baseline(self) -> str | None:
        return min(self.baselines, key=self.baselines.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return min(self.baselines.values()) / self.tvmpatch if self.baselines else None


def mean_speedup(rows: Sequence[Row]) -> float | None:
    speedups = [row.speedup for row in rows if row.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def measure(entry: Entry, target: Target, rounds: int) -> Row:
    jit.forget()  # Otherwise an earlier row's sizes would count as this one's changing.
    op = entry.op
    posed = contest.problem(entry.op)
    machine = contest.Machine(backend_of(target))
    inputs = posed.inputs
    tensors = [data.to_tensor(x, machine.backend) for x in posed.inputs] if data.has_torch() else []

    calls: dict[Any, Call] = {"tvmpatch": public(entry, *(tensors if machine.needs_torch else inputs))}
    rivals = baselines(op, machine, data.has_torch())
    calls |= {
        name: functools.partial(baseline, *(inputs if "NumPy" in name else tensors))
        for name, baseline in rivals.items()
    }
    wrong = [name for name in rivals if not agrees(op, calls[name](), posed.expected[0])]
    if not (op.in_place or data.agrees(_first(calls["tvmpatch"]()), posed.expected[0])):
        wrong.append("tvmpatch")
    kernels = {"into_out": op.exact, "generic": op.generic}
    entrants = {name: contest.entrant(jit.load(kernel, target), op, kernel) for name, kernel in kernels.items()}
    qualified, failed = contest.qualify(entrants, posed, machine)
    if wrong or failed:
        raise RuntimeError(f"{entry.name}: a wrong result from {', '.join(wrong + failed)}")

    bounds, factor = limits.ways(op, machine)
    calls |= qualified | {("limit", name): call for name, call in bounds.items()}
    times = race(calls, rounds, machine.clock)
    limit = min(times["limit", name] for name in bounds) * factor
    # A position on a pixel may round to either slope, so those gradients could not be compared.
    trains = data.has_torch() and rivals and DTYPES[op.dtype].kind == "float" and op.name not in ROUNDING
    trains = trains and entry.is_a_call
    steps = _training(entry, rivals, tensors, machine, rounds) if trains else {}
    by_baseline = {name: times[name] for name in rivals}
    return Row(
        entry.name,
        entry.fields["op"],
        times["tvmpatch"],
        by_baseline,
        times["into_out"],
        times["generic"],
        limit,
        bool(op.products),
        steps,
    )


def _first(results: Any) -> Array:
    return results[0] if isinstance(results, tuple) else results


def _training(
    entry: Entry, rivals: dict[str, Baseline], inputs: list[Array], machine: contest.Machine, rounds: int
) -> dict[str, float]:
    d_out = data.to_tensor(data.sample(entry.plan.shape, entry.op.output.dtype), machine.backend)
    # PyTorch 2.13 compiles the gradient of a windowed view into code that can write outside its arrays.
    sound = {name: baseline for name, baseline in rivals.items() if name not in ("NumPy view", "torch.compile view")}
    steps = training(entry, sound, inputs, d_out)
    own = list(map(arrays.as_numpy, steps["tvmpatch"]()))
    wrong = [name for name, step in steps.items() if not all(map(data.agrees, step(), own))]
    if wrong:
        raise RuntimeError(f"{entry.name}: tvmpatch and {wrong[0]} disagree on a gradient")
    return race(steps, max(rounds // 2, 1), machine.clock)
