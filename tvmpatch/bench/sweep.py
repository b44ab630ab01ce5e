"""One drawn call beside the best plain PyTorch, and beside the limit."""

import contextlib
import functools
import time
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import DTYPES
from ..core.op import Op
from ..core.targets import Target
from ..frontends import arrays
from ..frontends.base import Array
from ..measure import data
from ..measure.contest import Machine
from ..measure.timing import Call, race
from ..runtime import jit
from . import calls, limits, peers
from .draws import Draw

HOPELESS = 3  # a peer that first takes this many times the best one's time is not timed again
MOST_STORED = 2**29  # bytes of a peer that stores every product


class Result(NamedTuple):
    """Times are in seconds."""

    call: str
    tvmpatch: float
    peer: str
    peer_seconds: float
    limit: float  # of its kernels: that of their bytes or of their multiply-adds, whichever is longer
    waited: float  # for the kernels, on the first call

    @property
    def speedup(self) -> float:
        return self.peer_seconds / self.tvmpatch

    @property
    def is_fast(self) -> bool:
        return self.speedup >= 1.5 or self.limit >= 0.8 * self.tvmpatch


def measure(drawn: Draw, rounds: int, target: Target) -> Result:
    on_gpu, waited = target.is_cuda, jit.waited
    drawn = drawn._replace(tensors=True) if on_gpu else drawn
    kernels = [drawn.entry.op, *_gradients(drawn, on_gpu)]
    jit.forget()
    if drawn.changing:
        jit.kernels_for([_grown(each, more) for more in (1, 2, 3) for each in kernels], target)
    rivals = _calls(drawn, kernels[0], on_gpu)
    first = _check(drawn, rivals, on_gpu)
    best = min(seconds for name, seconds in first.items() if name != "tvmpatch")
    timed: dict[Any, Call] = {name: call for name, call in rivals.items() if first[name] < HOPELESS * best + 1e-3}
    bounds = [limits.copies(each, True) if on_gpu else limits.traffic(each) for each in kernels]
    timed |= {"tvmpatch": rivals["tvmpatch"]} | {(i, way): ways[way] for i, ways in enumerate(bounds) for way in ways}
    times = race(timed, rounds, Machine(on_gpu).clock, turn=0.005)
    moving = [min(times[i, way] for way in ways) for i, ways in enumerate(bounds)]
    limit = sum(max(least, each.products * _seconds_per_product(on_gpu)) for least, each in zip(moving, kernels))
    peer = min((name for name in rivals if name in times and name != "tvmpatch"), key=times.__getitem__)
    return Result(drawn.description, times["tvmpatch"], peer, times[peer], limit, jit.waited - waited)


def _gradients(drawn: Draw, on_gpu: bool) -> list[Op]:
    op = drawn.entry.op
    if not drawn.training:
        return []
    at_once = op.all_gradients if op.all_gradients_pay(on_gpu) else None
    return [each.op for each in ([at_once] if at_once else op.gradients.values())]


def _grown(w: Any, more: int) -> Op:
    if not hasattr(w, "axes"):
        return w.with_dims([w.batch, *(dim + more for dim in w.dims[1:])])
    return w.replace(axes=tuple(a._replace(size=a.size + more * a.stride, windows=a.windows + more) for a in w.axes))


def _calls(drawn: Draw, w: Op, on_gpu: bool) -> dict[str, Call]:
    """Each returns the result, or in training the gradients. `w` may be the draw's operator in a wider type."""
    import torch

    entry, rivals = drawn.entry, peers.plain(w, "cuda" if on_gpu else "cpu")
    if 4 * w.products > MOST_STORED:
        rivals.pop("PyTorch view", None)
    tensors = [data.to_tensor(x, on_gpu).to(getattr(torch, w.dtype)) for x in data.inputs_of(entry.op)]
    if w.name in peers.ROUNDING:  # on a pixel, a position may round to either slope
        tensors[-1] += 1 / 8
    if drawn.last_format:
        tensors = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]
    if drawn.training:
        d_out = data.to_tensor(data.sample(entry.plan.shape, w.output.dtype), on_gpu)
        return calls.training(entry, rivals, tensors, d_out)
    own = calls.public(entry, *(tensors if drawn.tensors else map(arrays.as_numpy, tensors)))
    return {"tvmpatch": own} | {name: functools.partial(peer, *tensors) for name, peer in rivals.items()}


def _check(drawn: Draw, rivals: dict[str, Call], on_gpu: bool) -> dict[str, float]:
    """Run each once, and give its time. The peers of half types round as they sum, so float32 ones judge those."""
    w, results, seconds = drawn.entry.op, {}, {}
    for name, call in [*rivals.items()]:
        with contextlib.suppress(NotImplementedError):  # PyTorch lacks it for this type
            start = time.perf_counter()
            results[name] = call()
            seconds[name] = 0 if on_gpu else time.perf_counter() - start  # a GPU's first call tells little
        if name not in results:
            del rivals[name]
    own = results.pop("tvmpatch")
    if DTYPES[w.dtype].size == 2:
        fastest = min(results, key=seconds.__getitem__)
        results = {fastest: _calls(drawn, w.replace(dtype="float32"), on_gpu)[fastest]()}
    # `grid_sample` rounds a position to about 2**-23 of the image's size.
    close = functools.partial(_close, least=2**-20 * max(w.dims[2:]) if w.name in peers.ROUNDING else 0)
    for name, theirs in results.items():
        if not all(map(close, *([each] if not drawn.training else each for each in (own, theirs)))):
            raise RuntimeError(f"{drawn.description}: tvmpatch and {name} disagree")
    return seconds


def _close(own: Array, theirs: Array, least: float) -> bool:
    """To within the rounding of the largest element, as a peer's long sums are less accurate than ours."""
    own, theirs = arrays.as_numpy(own), arrays.as_numpy(theirs)
    if np.array_equal(own.reshape(theirs.shape), theirs):
        return True
    rounding = {"float16": 1e-3, "bfloat16": 8e-3}.get(own.dtype.name, 1e-4)
    own, theirs = (x.ravel().astype(np.float32) for x in (own, theirs))
    most = 65504 if rounding == 1e-3 else np.inf  # float16 overflows there
    return abs(own.clip(-most, most) - theirs.clip(-most, most)).max() <= max(rounding, least) * abs(theirs).max()


@functools.cache
def _seconds_per_product(on_gpu: bool) -> float:
    call, products = limits.matrix_product_on_gpu() if on_gpu else limits.peak()
    return race({"peak": call}, 3, Machine(on_gpu).clock)["peak"] / products
