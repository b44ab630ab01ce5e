"""Finding the kernel for a call: in this process, on disk, or by compiling it."""

import functools
import inspect
import itertools
import json
import logging
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..core import targets
from ..core.op import Op
from ..core.plan import REMEMBERED
from ..core.targets import Target
from . import cache, gpu, nvrtc, records, shelter, toolchain, worker
from .library import scratch_bytes

Kernel = Callable[..., None]


class Call(NamedTuple):
    kernel: Kernel
    scalars: tuple[int, ...]
    dtypes: list[str]  # of its inputs
    scratch_bytes: int  # on a GPU, for the kernel's keyword `scratch`


EXACT_SIZES = 3  # image sizes of one window that get a kernel of their own; later ones share a size-generic kernel
PATIENCE = 2  # seconds that a caller waits before it is told why

use_records = True  # the benchmark turns this off to time the default schedules
observers: list[Callable[[Op], None]] = []  # told of every kernel that runs
waited = 0.0  # seconds that calls have spent waiting for kernels
_calls: dict[tuple[int, int | None], tuple[Op, Call]] = {}  # by identity, as plans are remembered and hashing is slow
_kernels: dict[tuple[Op, Target], shelter.Work[Kernel]] = {}
_exact: dict[tuple[Op, Target], set[Op]] = {}
dependents: list[dict[Any, Any]] = [_calls, _kernels, _exact]  # the tables that follow from the records
_lock = threading.RLock()
_first_process = os.getpid()


def _new_lock() -> None:
    """A thread that held it is gone."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


def prepared(op: Op, device: int | None) -> Call:
    if (known := _calls.get((id(op), device))) is None:
        kernel = kernel_for(op, _target(device))
        function, scalars = loaded(kernel, device), op.scalars(kernel)
        known = op, Call(function, scalars, [buffer.dtype for buffer in op.inputs], scratch_bytes(function, scalars))
        if len(_calls) >= REMEMBERED:
            _calls.clear()
        _calls[id(op), device] = known
    return known[1]


def start(ops: Iterable[Op], device: int | None) -> None:
    """Begin to load the kernels of calls that are to come."""
    for op in ops:
        _loading(kernel_for(op, _target(device)), _target(device))


def loaded(kernel: Op, device: int | None) -> Kernel:
    """This very kernel, for the CPU or for a GPU."""
    global waited
    loading, begun = _loading(kernel, _target(device)), time.monotonic()
    if not loading.wait(PATIENCE):
        _explain_the_wait()
        loading.wait()
    waited += time.monotonic() - begun
    if loading.error:
        _kernels.pop((kernel, _target(device)), None)  # the next call may find a compiler
    function = loading.result()
    if device is None:
        return function

    @functools.wraps(function)
    def on_device(*words: int, scratch: int = 0) -> None:
        function(*words, device, scratch)

    return on_device


@functools.cache
def _explain_the_wait() -> None:
    logging.getLogger("tvmpatch").warning(
        "tvmpatch is compiling a kernel, which takes some seconds once. `tvmpatch compile` can do it beforehand."
    )


def provide(kernel: Op, device: int | None, function: Kernel) -> None:
    """Serve calls with a kernel that was built elsewhere."""
    _exact.setdefault((_family(kernel), _target(device)), set()).add(kernel)
    _kernels[kernel, _target(device)] = shelter.Work(lambda: function)


def forget() -> None:
    """Choose kernels anew, as the tuning records have changed."""
    with _lock:
        for table in dependents:
            table.clear()


def decisions_for(kernel: Op, target: Target, record: records.Record | None) -> dict[str, Any]:
    """What `record` decides for `kernel`. One whose choices the schedule does not offer is skipped, unless it is for an
    earlier version: then the schedule passes over those that it has replaced."""
    if record is None:
        return {}
    if records.is_exact(record, kernel) and not record.version:
        taken = worker.call("tvmpatch.compiler:decide", kernel, target, record.decisions)
        if stale := [name for name, value in record.decisions.items() if taken.get(name) != value]:
            records.skip(record.path, f"the schedule does not offer its choice of {stale[0]}")
            return {}
    return record.decisions


def load(kernel: Op, target: Target, plain: bool = False) -> Kernel:
    return shelter.sheltered(_load, kernel, target, plain)


def kernels_for(ops: Sequence[Op], target: Target) -> list[Op]:
    """Those that a program may use for these calls: each one's own, and the shared ones of the order given."""
    return list(dict.fromkeys([*(op.exact for op in ops), *(kernel_for(op, target) for op in ops)]))


def fill_cache(kernel: Op, target: Target) -> None:
    """Without loading the kernel, so that it may be another machine's."""
    shelter.sheltered(lambda: cache.fill(*_recipe(kernel, target, False)))


def _load(kernel: Op, target: Target, plain: bool) -> Kernel:
    return cache.fetch(*_recipe(kernel, target, plain)).function()


def _recipe(kernel: Op, target: Target, plain: bool) -> tuple[str, Callable[[Path], Path]]:
    """All that shapes the kernel's library, and how to build that."""
    record = records.find(kernel, target) if use_records and not plain else None

    def build(folder: Path) -> Path:
        toolchain.c_compiler(target)  # fail before the slow import
        decisions = None if plain else decisions_for(kernel, target, record)
        return worker.call("tvmpatch.compiler:build", kernel, target, decisions, folder)

    source = Path(inspect.getfile(type(kernel))).read_text()  # it may be defined outside tvmpatch
    description = json.dumps([kernel.key, target, plain, record and record.decisions, source])
    if target.is_cuda:  # any CUDA that the driver runs will do, so a stored kernel needs no NVRTC
        stored = (major for major in nvrtc.majors() if cache.holds(f"{description} {major}"))
        description = f"{description} {next(stored, None) or nvrtc.for_this_machine(target).major}"
    return description, build


def _loading(kernel: Op, target: Target) -> shelter.Work[Kernel]:
    return _kernels.setdefault((kernel, target), shelter.Work(_load, kernel, target, False)).begin()


def _target(device: int | None) -> Target:
    return targets.host() if device is None else gpu.target(device)


def _family(op: Op) -> Op:
    return op.family.replace(**{name: getattr(op, name) for name in op.fixed})


def kernel_for(op: Op, target: Target) -> Op:
    """A short-lived process would compile in vain, so there a size-generic kernel from the cache stands in."""
    if op.needs_exact_sizes:
        return op.exact
    kernel = _preferred(op, target)
    if not _is_short_lived() or (kernel, target) in _kernels or _is_tuned(kernel, target):
        return kernel
    candidates = [kernel, *op.generalisations]
    loaded = (each for each in candidates if (each, target) in _kernels)
    stored = (each for each in candidates if cache.holds(_recipe(each, target, False)[0]))
    return next(itertools.chain(loaded, stored), kernel)


def _is_short_lived() -> bool:
    """Whether this is a forked child or a pool's worker. A DataLoader starts new ones for every epoch."""
    return os.getpid() != _first_process or multiprocessing.current_process().daemon


def _is_tuned(kernel: Op, target: Target) -> bool:
    record = records.find(kernel, target)
    return record is not None and records.is_exact(record, kernel)


def _preferred(op: Op, target: Target) -> Op:
    """The batch is always free. So are the sizes that keep changing, unless these very ones were tuned."""
    exact = op.exact
    with _lock:
        seen = _exact.setdefault((_family(op), target), set())
        if exact in seen or len(seen) < EXACT_SIZES:
            seen.add(exact)
            return exact
    return exact if _is_tuned(exact, target) else op.generalised(seen)
