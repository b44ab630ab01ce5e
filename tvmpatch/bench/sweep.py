"""One drawn call beside the best plain PyTorch, and beside the limit."""

import contextlib
import functools
import time
from typing import Any, NamedTuple

import numpy as np

from .. import jit
from ..backends import Backend, backend_of
from ..core.dtypes import DTYPES
from ..core.op import Op
from ..core.targets import Target
from ..frontends import arrays
from ..frontends.libraries import Array
from ..measure import data
from ..measure.contest import Machine
from ..measure.timing import race
from ..runtime.clock import Call
from . import baselines, calls, limits
from .draws import Draw

HOPELESS = 3  # A baseline that first takes this many times the best one's time is not timed again.
MOST_STORED = 2**29  # A baseline that stores every product may take so many bytes.


class Result(NamedTuple):
    """Times are in seconds."""

    call: str
    tvmpatch: float
    baseline: str
    baseline_seconds: float
    limit: float  # Its kernels' bytes or their multiply-adds take this long, whichever is longer.
    waited: float  # The first call waited so long for its kernels.

    @property
    def speedup(self) -> float:
        return self.baseline_seconds / self.tvmpatch

    @property
    def is_fast(self) -> bool:
        return self.speedup >= 1.5 or self.limit >= 0.8 * self.tvmpatch


def measure(drawn: Draw, rounds: int, target: Target) -> Result:
    machine = Machine(backend_of(target))
    waited = jit.waited
    drawn = drawn._replace(tensors=True) if machine.needs_torch else drawn
    kernels = [drawn.entry.op, *_gradients(drawn, machine)]
    jit.forget()
    if drawn.changing:
        jit.kernels_for([_grown(each, more) for more in (1, 2, 3) for each in kernels], target)
    rivals = _calls(drawn, kernels[0], machine)
    first = _check(drawn, rivals, machine)
    best = min(seconds for name, seconds in first.items() if name != "tvmpatch")
    timed: dict[Any, Call] = {name: call for name, call in rivals.items() if first[name] < HOPELESS * best + 1e-3}
    bounds = [limits.moving(each, machine) for each in kernels]
    timed |= {"tvmpatch": rivals["tvmpatch"]} | {(i, way): ways[way] for i, ways in enumerate(bounds) for way in ways}
    times = race(timed, rounds, machine.clock, turn=0.005)
    moving = [min(times[i, way] for way in ways) for i, ways in enumerate(bounds)]
    limit = sum(
        max(least, each.products * _seconds_per_product(machine.backend)) for least, each in zip(moving, kernels)
    )
    baseline = min((name for name in rivals if name in times and name != "tvmpatch"), key=times.__getitem__)
    return Result(drawn.description, times["tvmpatch"], baseline, times[baseline], limit, jit.waited - waited)


def _gradients(drawn: Draw, machine: Machine) -> list[Op]:
    op = drawn.entry.op
    if not drawn.training:
        return []
    at_once = op.all_gradients if machine.backend.fuses_gradients(op) else None
    return [each.op for each in ([at_once] if at_once else op.gradients.values())]


def _grown(op: Any, more: int) -> Op:
    if not hasattr(op, "axes"):
        return op.with_dims([op.batch, *(dim + more for dim in op.dims[1:])])
    return op.replace(axes=tuple(a._replace(size=a.size + more * a.stride, windows=a.windows + more) for a in op.axes))


def _calls(drawn: Draw, op: Op, machine: Machine) -> dict[str, Call]:
    """Each returns the result, or in training the gradients. `op` may be the draw's operator in a wider type."""
    import torch

    entry = drawn.entry
    rivals = baselines.plain(op, machine.backend.name)
    if 4 * op.products > MOST_STORED:
        rivals.pop("PyTorch view", None)
    tensors = [data.to_tensor(x, machine.backend).to(getattr(torch, op.dtype)) for x in data.inputs_of(entry.op)]
    if op.name in baselines.ROUNDING:  # On a pixel, a position may round to either slope.
        tensors[-1] += 1 / 8
    if drawn.last_format:
        tensors = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]
    if drawn.training:
        d_out = data.to_tensor(data.sample(entry.plan.shape, op.output.dtype), machine.backend)
        return calls.training(entry, rivals, tensors, d_out)
    own = calls.public(entry, *(tensors if drawn.tensors else map(arrays.as_numpy, tensors)))
    return {"tvmpatch": own} | {name: functools.partial(baseline, *tensors) for name, baseline in rivals.items()}


def _check(drawn: Draw, rivals: dict[str, Call], machine: Machine) -> dict[str, float]:
    """Run each once, and give its time. The baselines of half types round as they sum, so float32 ones judge those."""
    op, results, seconds = drawn.entry.op, {}, {}
    for name, call in list(rivals.items()):
        with contextlib.suppress(NotImplementedError):  # PyTorch lacks it for this type.
            start = time.perf_counter()
            results[name] = call()
            # A call that only joins a stream tells nothing of its time.
            seconds[name] = 0 if machine.backend.has_streams else time.perf_counter() - start
        if name not in results:
            del rivals[name]
    own = results.pop("tvmpatch")
    if DTYPES[op.dtype].size == 2:
        fastest = min(results, key=seconds.__getitem__)
        results = {fastest: _calls(drawn, op.replace(dtype="float32"), machine)[fastest]()}
    # `grid_sample` rounds a position to about 2**-23 of the image's size.
    close = functools.partial(_close, least=2**-20 * max(op.dims[2:]) if op.name in baselines.ROUNDING else 0)
    for name, theirs in results.items():
        if not all(map(close, *([each] if not drawn.training else each for each in (own, theirs)))):
            raise RuntimeError(f"{drawn.description}: tvmpatch and {name} disagree")
    return seconds


def _close(own: Array, theirs: Array, least: float) -> bool:
    """Whether two results agree to within the rounding of the largest element. A baseline's long sums are less accurate
    than ours."""
    own, theirs = arrays.as_numpy(own), arrays.as_numpy(theirs)
    if np.array_equal(own.reshape(theirs.shape), theirs):
        return True
    rounding = {"float16": 1e-3, "bfloat16": 8e-3}.get(own.dtype.name, 1e-4)
    own, theirs = (x.ravel().astype(np.float32) for x in (own, theirs))
    most = 65504 if rounding == 1e-3 else np.inf  # Float16 overflows there.
    return abs(own.clip(-most, most) - theirs.clip(-most, most)).max() <= max(rounding, least) * abs(theirs).max()


@functools.cache
def _seconds_per_product(backend: Backend) -> float:
    call, products = limits.multiplying(Machine(backend))
    return race({"peak": call}, 3, Machine(backend).clock)["peak"] / products
