"""One row of the benchmark: check the results, then time everything in turn."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.dtypes import DTYPES
from ..core.targets import Target
from ..frontends import arrays
from ..frontends.base import Array
from ..measure import contest, data
from ..measure.timing import Call, race
from ..runtime import jit
from ..workloads.entries import KERNEL, Entry
from . import limits
from .calls import public, training
from .peers import ROUNDING, Peer, agrees, peers


class Row(NamedTuple):
    """Times are in seconds."""

    name: str
    op: str
    tvmpatch: float  # the public function, allocating its result
    peers: dict[str, float]
    into_out: float  # the kernel, into an existing result
    generic: float  # likewise, the size-generic kernel
    limit: float
    multiplies: bool  # whether that limit is the rate of multiply-adds
    training: dict[str, float]  # forward plus backward on tensors, by tvmpatch and by each peer

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return min(self.peers.values()) / self.tvmpatch if self.peers else None


def mean_speedup(rows: Sequence[Row]) -> float | None:
    speedups = [row.speedup for row in rows if row.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def measure(entry: Entry, target: Target, rounds: int) -> Row:
    jit.forget()  # or an earlier row's sizes would count as this one's changing
    w, on_gpu, posed, machine = entry.op, target.is_cuda, contest.problem(entry.op), contest.Machine(target.is_cuda)
    inputs, tensors = posed.inputs, [data.to_tensor(x, on_gpu) for x in posed.inputs] if data.has_torch() else []

    calls: dict[Any, Call] = {"tvmpatch": public(entry, *(tensors if on_gpu else inputs))}
    rivals = peers(w, on_gpu, data.has_torch())
    calls |= {name: functools.partial(peer, *(inputs if "NumPy" in name else tensors)) for name, peer in rivals.items()}
    wrong = [name for name in rivals if not agrees(w, calls[name](), posed.expected[0])]
    if not (w.in_place or data.agrees(_first(calls["tvmpatch"]()), posed.expected[0])):
        wrong.append("tvmpatch")
    kernels = {"into_out": w.exact, "generic": w.generic}
    entrants = {name: contest.entrant(jit.load(kernel, target), w, kernel) for name, kernel in kernels.items()}
    qualified, failed = contest.qualify(entrants, posed, machine)
    if wrong or failed:
        raise RuntimeError(f"{entry.name}: a wrong result from {', '.join(wrong + failed)}")

    bounds, factor = limits.ways(w, on_gpu)
    calls |= qualified | {("limit", name): call for name, call in bounds.items()}
    times = race(calls, rounds, machine.clock)
    limit = min(times["limit", name] for name in bounds) * factor
    # A position on a pixel may round to either slope, so those gradients could not be compared.
    trains = data.has_torch() and rivals and DTYPES[w.dtype].kind == "float" and w.name not in ROUNDING
    trains = trains and "grad" not in entry.fields and entry.fields["op"] != KERNEL
    steps = _training(entry, rivals, tensors, rounds) if trains else {}
    by_peer = {name: times[name] for name in rivals}
    return Row(
        entry.name,
        entry.fields["op"],
        times["tvmpatch"],
        by_peer,
        times["into_out"],
        times["generic"],
        limit,
        bool(w.products),
        steps,
    )


def _first(results: Any) -> Array:
    return results[0] if isinstance(results, tuple) else results


def _training(entry: Entry, rivals: dict[str, Peer], inputs: list[Array], rounds: int) -> dict[str, float]:
    d_out = data.to_tensor(data.sample(entry.plan.shape, entry.op.output.dtype), inputs[0].is_cuda)
    # PyTorch 2.13 compiles the gradient of a windowed view into code that can write outside its arrays.
    sound = {name: peer for name, peer in rivals.items() if name not in ("NumPy view", "torch.compile view")}
    steps = training(entry, sound, inputs, d_out)
    own = [*map(arrays.as_numpy, steps["tvmpatch"]())]
    if wrong := [name for name, step in steps.items() if not all(map(data.agrees, step(), own))]:
        raise RuntimeError(f"{entry.name}: tvmpatch and {wrong[0]} disagree on a gradient")
    return race(steps, max(rounds // 2, 1), contest.Machine(d_out.is_cuda).clock)
