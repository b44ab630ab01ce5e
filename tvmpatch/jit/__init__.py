"""Finding the kernel for a call: in this process, in the disk cache, or by compiling it in a worker process.

A call has an operator with all its sizes. Its kernel is that operator with some sizes left dynamic: see `kernel_for`.
"""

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
from typing import Any

from ..backends import Device, backend_of
from ..core.op import Op
from ..core.plan import REMEMBERED
from ..core.targets import Target
from ..runtime import background, cache
from ..runtime.library import Function
from . import records, worker
from .launch import Launch, Observer, bind

EXACT_SIZES = 3  # So many image sizes of one window get a kernel of their own. Later ones share a size-generic kernel.
PATIENCE = 2  # A caller waits so many seconds before it is told why.

use_records = True  # The benchmark turns this off to time the default schedules.
observers: list[Observer] = []  # Each is told of every kernel that runs.
waited = 0.0  # Calls have spent so many seconds waiting for kernels.

# The key is an operator's identity, as plans are remembered and hashing is slow. The value keeps the operator alive.
_launches: dict[tuple[int, Device], tuple[Op, Launch]] = {}
_kernels: dict[tuple[Op, Target], background.Work[Function]] = {}
_exact: dict[tuple[Op, Target], set[Op]] = {}  # For each family, these kernels have exact sizes.
dependents: list[dict[Any, Any]] = [_launches, _kernels, _exact]  # `forget` clears these tables.
_lock = threading.RLock()
_first_process = os.getpid()


def _new_lock() -> None:
    """After a fork, the thread that held the lock is gone."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


def prepared(op: Op, device: Device) -> Launch:
    """The launch that runs a call."""
    key = id(op), device
    known = _launches.get(key)
    if known is None:
        kernel = kernel_for(op, device.target)
        known = op, bind(loaded(kernel, device.target), kernel, op, device, observers)
        if len(_launches) >= REMEMBERED:
            _launches.clear()
        _launches[key] = known
    return known[1]


def start(ops: Iterable[Op], target: Target) -> None:
    """Begin to load the kernels of calls that are to come."""
    for op in ops:
        _loading(kernel_for(op, target), target)


def loaded(kernel: Op, target: Target) -> Function:
    """This very kernel, which is loaded only once."""
    global waited
    loading = _loading(kernel, target)
    begun = time.monotonic()
    if not loading.wait(PATIENCE):
        _explain_the_wait()
        loading.wait()
    waited += time.monotonic() - begun
    if loading.error:
        _kernels.pop((kernel, target), None)  # The next call may find a compiler.
    return loading.result()


def provide(kernel: Op, target: Target, function: Function) -> None:
    """Serve calls with a kernel that was built elsewhere."""
    _exact.setdefault((_family(kernel), target), set()).add(kernel)
    _kernels[kernel, target] = background.Work(lambda: function)


def forget() -> None:
    """Choose kernels anew, as the tuning records have changed."""
    with _lock:
        for table in dependents:
            table.clear()


def _loading(kernel: Op, target: Target) -> background.Work[Function]:
    return _kernels.setdefault((kernel, target), background.Work(_load, kernel, target, False)).begin()


@functools.cache
def _explain_the_wait() -> None:
    logging.getLogger("tvmpatch").warning(
        "tvmpatch is compiling a kernel, which takes some seconds once. `tvmpatch compile` can do it beforehand."
    )


# Which kernel serves a call


def kernel_for(op: Op, target: Target) -> Op:
    """A short-lived process would compile in vain, so there a size-generic kernel from the cache stands in."""
    if op.needs_exact_sizes:
        return op.exact
    kernel = _preferred(op, target)
    if not _is_short_lived() or (kernel, target) in _kernels or _is_tuned(kernel, target):
        return kernel
    candidates = [kernel, *op.generalisations]
    in_memory = (each for each in candidates if (each, target) in _kernels)
    on_disk = (each for each in candidates if cache.holds(_recipe(each, target, False)[0]))
    return next(itertools.chain(in_memory, on_disk), kernel)


def kernels_for(ops: Sequence[Op], target: Target) -> list[Op]:
    """The kernels that a program may use for these calls: each one's own, and those that they share in this order."""
    return list(dict.fromkeys([*(op.exact for op in ops), *(kernel_for(op, target) for op in ops)]))


def _preferred(op: Op, target: Target) -> Op:
    """The batch is always dynamic. So are the sizes that keep changing, unless these very ones were tuned."""
    exact = op.exact
    with _lock:
        seen = _exact.setdefault((_family(op), target), set())
        if exact in seen or len(seen) < EXACT_SIZES:
            seen.add(exact)
            return exact
    return exact if _is_tuned(exact, target) else op.generalised(seen)


def _family(op: Op) -> Op:
    return op.family.replace(**{name: getattr(op, name) for name in op.fixed})


def _is_short_lived() -> bool:
    """Whether this is a forked child or a pool's worker. A DataLoader starts new ones for every epoch."""
    return os.getpid() != _first_process or multiprocessing.current_process().daemon


def _is_tuned(kernel: Op, target: Target) -> bool:
    record = records.find(kernel, target)
    return record is not None and records.is_exact(record, kernel)


# Building a kernel


def load(kernel: Op, target: Target, plain: bool = False) -> Function:
    """Load a kernel anew from the disk cache, after compiling it if need be."""
    return background.run(_load, kernel, target, plain)


def fill_cache(kernel: Op, target: Target) -> None:
    """This does not load the kernel, so it may be another machine's."""
    background.run(lambda: cache.fill(*_recipe(kernel, target, False)))


def decisions_for(kernel: Op, target: Target, record: records.Record | None) -> dict[str, Any]:
    """What `record` decides for `kernel`.

    A record is skipped if the schedule does not offer its choices. One for an earlier version of the schedule is kept,
    and the schedule passes over the choices that it has replaced.
    """
    if record is None:
        return {}
    if records.is_exact(record, kernel) and not record.version:
        taken = worker.call("tvmpatch.compiler:decide", kernel, target, record.decisions)
        stale = [name for name, value in record.decisions.items() if taken.get(name) != value]
        if stale:
            records.skip(record.path, f"the schedule does not offer its choice of {stale[0]}")
            return {}
    return record.decisions


def _load(kernel: Op, target: Target, plain: bool) -> Function:
    return cache.fetch(*_recipe(kernel, target, plain)).function()


def _recipe(kernel: Op, target: Target, plain: bool) -> tuple[str, Callable[[Path], Path]]:
    """A description of all that shapes the kernel's library, and a function that builds it in a folder."""
    backend = backend_of(target)
    record = records.find(kernel, target) if use_records and not plain else None

    def build(folder: Path) -> Path:
        backend.toolchain(target)  # With no compiler, this fails before the slow import of TVM.
        decisions = None if plain else decisions_for(kernel, target, record)
        return worker.call("tvmpatch.compiler:build", kernel, target, decisions, folder)

    source = Path(inspect.getfile(type(kernel))).read_text()  # The operator may be defined outside tvmpatch.
    description = json.dumps([kernel.key, target, plain, record and record.decisions, source])
    return description + backend.cache_tag(target, lambda tag: cache.holds(description + tag)), build
