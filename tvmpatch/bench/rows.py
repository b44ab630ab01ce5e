"""One row of the benchmark: check the results, then time everything in turn."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import jit
from ..api import plan
from ..api.entries import PLANNER_OF, Entry
from ..core import targets
from ..core.dtypes import DTYPES
from ..core.targets import Target
from ..core.workload import Workload
from ..runtime import arrays
from ..runtime.arrays import Array
from . import data, limits
from .peers import EAGER, peers
from .timing import Call, race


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


def reference(w: Workload, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """The result of the plain CPU schedule."""
    kernel, result = w.exact, data.poisoned(w.output.shape, w.result_type)
    data.bound(jit.load(kernel, targets.host(), plain=True), w, kernel, [*inputs, result])()
    return result


def measure(entry: Entry, target: Target, rounds: int) -> Row:
    jit.forget()  # or an earlier row's sizes would count as this one's changing
    w, on_gpu, inputs = entry.workload, target.is_cuda, data.inputs_of(entry.workload)
    expected = reference(w, inputs)
    tensors = [data.to_tensor(x, on_gpu) for x in inputs] if data.has_torch() else []
    own = tensors if on_gpu else inputs

    calls: dict[Any, Call] = {"tvmpatch": _public(entry, *own)}
    rivals = peers(w, on_gpu, data.has_torch())
    calls |= {name: functools.partial(peer, *(inputs if "NumPy" in name else tensors)) for name, peer in rivals.items()}
    wrong = [name for name, call in calls.items() if not data.agrees(call(), expected)]
    for name, kernel in (("into_out", w.exact), ("generic", w.generic)):
        out: Array = data.poisoned(w.output.shape, w.result_type)
        out = data.to_tensor(out, True) if on_gpu else out
        calls[name] = data.bound(jit.load(kernel, target), w, kernel, [*own, out])
        calls[name]()
        wrong += [name] * (not data.agrees(out, expected))
    if wrong:
        raise RuntimeError(f"{entry.name}: a wrong result from {', '.join(wrong)}")

    moves = w.op in ("extract", "combine")
    bounds, products = (limits.copies(w, on_gpu), 0) if moves else limits.matrix_products(on_gpu)
    calls |= {("limit", name): call for name, call in bounds.items()}
    times = race(calls, rounds, on_gpu, apart=[] if moves else [("limit", "NumPy")])
    limit = min(times["limit", name] for name in bounds) * (1 if moves else w.products / products)
    trains = EAGER in rivals and "grad" not in entry.fields and DTYPES[w.dtype].kind == "float"
    training = _training(entry, rivals[EAGER], tensors, rounds) if trains else {}
    by_peer = {name: times[name] for name in rivals}
    return Row(
        entry.name, entry.fields["op"], times["tvmpatch"], by_peer, times["into_out"], times["generic"], limit, training
    )


def _public(entry: Entry, *inputs: Array) -> Call:
    """The entry's call, on the kernel's inputs."""
    if "grad" not in entry.fields:
        shaped = {name: x.reshape(spec.shape) for (name, spec), x in zip(entry.inputs.items(), inputs)}
        return functools.partial(plan.FUNCTIONS[PLANNER_OF[entry.fields["op"]]], **shaped, **entry.options)

    def gradient() -> Array:
        library, _ = arrays.adopt("d_out", inputs[0])
        result = arrays.result(library, entry.plan.shape, entry.workload.result_type, inputs, None)
        jit.run(entry.workload, library, inputs, result)
        return result

    return gradient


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
    return race(calls, max(rounds // 2, 1), result.is_cuda)
