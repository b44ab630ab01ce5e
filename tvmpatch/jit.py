"""Finding the kernel for a call: in this process, on disk, or by compiling it."""

import importlib
import json
import math
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from . import records
from .core import targets
from .core.targets import Target
from .core.workload import Workload
from .runtime import arrays, cache, gpu, toolchain, worker
from .runtime.arrays import Array
from .runtime.shelter import sheltered

Kernel = Callable[..., None]

EXACT_SIZES = 3  # image sizes of one window that get a kernel of their own; later ones share a size-generic kernel
REMEMBERED = 4096

use_records = True  # the benchmark turns this off to time the default schedules
observers: list[Callable[[Workload], None]] = []  # told of every kernel that runs
_calls: dict[tuple[Workload, int | None], tuple[Kernel, tuple[int, ...], list[str]]] = {}
_kernels: dict[tuple[Workload, Target], Kernel] = {}
_exact: dict[tuple[Workload, int, Target], set[Workload]] = {}
_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)  # the thread that held it is gone


def run(workload: Workload, library: arrays.NumPy, inputs: Sequence[Array], result: Array) -> None:
    """Fill `result`, which is dense and as large as the workload's output."""
    if 0 in result.shape:
        return
    key = workload, library.gpu(result)
    kernel, sizes, dtypes = _calls.get(key) or _prepare(*key)
    dense = list(map(library.dense, inputs, dtypes))
    kernel(*map(library.address, dense), library.address(result), *sizes, library.context(result))
    for observer in observers:
        observer(workload)


def forget() -> None:
    """Choose kernels anew, as the tuning records have changed."""
    with _lock:
        for table in (_calls, _kernels, _exact):
            table.clear()


def compiler() -> ModuleType:
    """For the commands, whose process is their own."""
    return importlib.import_module("tvmpatch.compiler")


def decisions_for(kernel: Workload, target: Target, record: records.Record | None) -> dict[str, Any]:
    """What `record` decides for `kernel`. A record whose choices the schedule no longer offers is skipped."""
    if record is None:
        return {}
    if records.is_exact(record, kernel):
        taken = worker.call("tvmpatch.compiler:decide", kernel, target, record.decisions)
        if stale := [name for name, value in record.decisions.items() if taken.get(name) != value]:
            records.skip(record.path, f"the schedule does not offer its choice of {stale[0]}")
            return {}
    return record.decisions


def load(kernel: Workload, target: Target, plain: bool = False) -> Kernel:
    return sheltered(_load, kernel, target, plain)


def _load(kernel: Workload, target: Target, plain: bool) -> Kernel:
    record = records.find(kernel, target) if use_records and not plain else None

    def build(folder: Path) -> Path:
        if not target.is_cuda:
            toolchain.tool("gcc", target)  # fail before the slow import
        decisions = None if plain else decisions_for(kernel, target, record)
        return worker.call("tvmpatch.compiler:build", kernel, target, decisions, folder)

    tools = toolchain.version(target) if target.is_cuda else None
    return cache.fetch(json.dumps([kernel.key, target, plain, record and record.decisions, tools]), build).function()


def loaded(kernel: Workload, device: int | None) -> Kernel:
    """This very kernel, for the CPU or for a GPU."""
    key = kernel, _target(device)
    with _lock:
        if key not in _kernels:
            _kernels[key] = load(*key)
        return _kernels[key]


def _target(device: int | None) -> Target:
    return targets.host() if device is None else gpu.target(device)


def _prepare(workload: Workload, device: int | None) -> tuple[Kernel, tuple[int, ...], list[str]]:
    with _lock:
        kernel = _kernel_for(workload, _target(device))
        if len(_calls) >= REMEMBERED:
            _calls.clear()
        call = loaded(kernel, device), workload.scalars(kernel), [buffer.dtype for buffer in workload.inputs]
        _calls[workload, device] = call
        return call


def _kernel_for(workload: Workload, target: Target) -> Workload:
    """The batch is always free. So are the axes that keep changing, unless this very size was tuned."""
    exact = workload.exact
    seen = _exact.setdefault((workload.family, workload.channels, target), set())
    if exact in seen or len(seen) < EXACT_SIZES:
        seen.add(exact)
        return exact
    # A generic adjoint tries every tap, even where a few windows nearly fill the image.
    in_vain = math.prod(max(axis.taps_per_phase / axis.windows, 1) for axis in workload.axes)
    record = records.find(exact, target)
    if (record and records.is_exact(record, exact)) or (workload.op in ("combine", "aggregate") and in_vain > 64):
        return exact
    axes = []
    for i, axis in enumerate(exact.axes):
        if any(other.axes[i] != axis for other in seen):
            steady = all(other.axes[i].before == axis.before for other in seen)
            axis = axis._replace(size=None, windows=None, before=axis.before if steady else None)
        axes.append(axis)
    return exact._replace(axes=tuple(axes))
