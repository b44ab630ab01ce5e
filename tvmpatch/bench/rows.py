"""One row of the benchmark: check the results, then time everything in turn."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..api.function import FUNCTIONS
from ..core.dtypes import DTYPES
from ..core.targets import Target
from ..frontends import arrays
from ..frontends.base import Array
from ..measure import contest, data
from ..measure.timing import Call, race
from ..runtime import jit
from ..workloads import arguments
from ..workloads.entries import KERNEL, Entry
from . import limits
from .peers import EAGER, peers


class Row(NamedTuple):
    """Times are in seconds."""

    name: str
    op: str
    tvmpatch: float  # the public function, allocating its result
    peers: dict[str, float]
    into_out: float  # the kernel, into an existing result
    generic: float  # likewise, the size-generic kernel
    limit: float
    training: dict[str, float]  # forward plus backward on tensors, and "forward" alone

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

    calls: dict[Any, Call] = {"tvmpatch": _public(entry, *(tensors if on_gpu else inputs))}
    rivals = peers(w, on_gpu, data.has_torch())
    calls |= {name: functools.partial(peer, *(inputs if "NumPy" in name else tensors)) for name, peer in rivals.items()}
    wrong = [
        name for name, call in calls.items() if not w.in_place and not data.agrees(_first(call()), posed.expected[0])
    ]
    kernels = {"into_out": w.exact, "generic": w.generic}
    entrants = {name: contest.entrant(jit.load(kernel, target), w, kernel) for name, kernel in kernels.items()}
    qualified, failed = contest.qualify(entrants, posed, machine)
    if wrong or failed:
        raise RuntimeError(f"{entry.name}: a wrong result from {', '.join(wrong + failed)}")

    calls, moves = calls | qualified, not w.products
    bounds, products = (limits.copies(w, on_gpu), 0) if moves else limits.matrix_products(on_gpu)
    calls |= {("limit", name): call for name, call in bounds.items()}
    times = race(calls, rounds, machine.clock, apart=[] if moves else [("limit", "NumPy")])
    limit = min(times["limit", name] for name in bounds) * (1 if moves else w.products / products)
    trains = EAGER in rivals and "grad" not in entry.fields and DTYPES[w.dtype].kind == "float"
    training = _training(entry, rivals[EAGER], tensors, rounds) if trains else {}
    by_peer = {name: times[name] for name in rivals}
    return Row(
        entry.name, entry.fields["op"], times["tvmpatch"], by_peer, times["into_out"], times["generic"], limit, training
    )


def _first(results: Any) -> Array:
    return results[0] if isinstance(results, tuple) else results


def _public(entry: Entry, *inputs: Array) -> Call:
    """The entry's call, on the kernel's inputs."""
    if "grad" not in entry.fields and entry.fields["op"] != KERNEL:
        shaped = {name: x.reshape(spec.shape) for (name, spec), x in zip(entry.inputs.items(), inputs)}
        return functools.partial(FUNCTIONS[arguments.planner_of(entry.fields["op"])], **shaped, **entry.options)

    def kernel() -> Array:
        library, _ = arrays.adopt("the input", inputs[0])
        library.run(entry.op, inputs, results := arrays.results(library, entry.plan.results, inputs, None))
        return arrays.returned(results)

    return kernel


def _training(entry: Entry, eager: Callable[..., Array], inputs: list[Array], rounds: int) -> dict[str, float]:
    import torch

    def own(*tensors: Array) -> Array:
        return _public(entry, *tensors)()

    leaves = [x.detach().requires_grad_() for x in inputs]
    result = own(*inputs)
    d_out = data.to_tensor(data.sample(result.shape, arrays.TORCH.dtype(result)), result.is_cuda)

    def step(function: Callable[..., Array]) -> Sequence[Array]:
        result = function(*leaves)
        return torch.autograd.grad(result, leaves, d_out.view(result.shape))

    if not all(data.agrees(a, arrays.as_numpy(b)) for a, b in zip(step(own), step(eager))):
        raise RuntimeError(f"{entry.name}: tvmpatch and PyTorch disagree on a gradient")
    calls = {"tvmpatch": lambda: step(own), EAGER: lambda: step(eager), "forward": lambda: own(*leaves)}
    return race(calls, max(rounds // 2, 1), contest.Machine(result.is_cuda).clock)
