"""`tvmpatch info`, `compile` and `cache`."""

import contextlib
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated

import typer

from .. import jit
from ..backends import BACKENDS
from ..core.op import Op
from ..core.targets import Target
from ..jit import records, worker
from ..runtime import cache as disk
from . import options
from .options import Only, Shape, Source, TargetName, milliseconds


def info(
    source: Source = None,
    shape: Shape = None,
    only: Only = None,
    target: TargetName = "cpu",
    tir: Annotated[bool, typer.Option("--tir", help="Print each workload's scheduled TIR.")] = False,
    asm: Annotated[bool, typer.Option("--asm", help="Print its assembly, or its CUDA source.")] = False,
) -> None:
    """Show versions, targets and records; or which schedule and record each workload uses."""
    listed = options.workloads(source, shape, only) if source or only or tir or asm else []
    chosen = options.target(target)
    if not listed:
        _overview(chosen)
    for entry in listed:
        record = records.find(entry.kernel, chosen)
        decisions = jit.decisions_for(entry.kernel, chosen, record)
        taken = worker.call("tvmpatch.compiler:decide", entry.kernel, chosen, decisions)
        origin = "none; the defaults run"
        if record and decisions:
            origin = str(record.path) + (
                "" if records.is_exact(record, entry.kernel) else f" (of the nearby {_shape(record.workload)})"
            )
        print(entry.name)
        print(f"  schedule: {records.schedule_name(entry.kernel, chosen.name)} for {chosen.name}")
        print(f"  record: {origin}")
        print("  decisions:", ", ".join(f"{name}={value}" for name, value in taken.items()))
        if tir:
            print(worker.call("tvmpatch.compiler:script", entry.kernel, chosen, decisions))
        if asm:
            print(worker.call("tvmpatch.compiler:listing", entry.kernel, chosen, decisions))


def _overview(target: Target) -> None:
    def found(describe: Callable[[], str]) -> str:
        with contextlib.suppress(RuntimeError):
            return describe()
        return "not found"

    lines = disk.versions() | {
        "target": f"{target.name} {target.options}",
        **{name: found(describe) for backend in BACKENDS.values() for name, describe in backend.overview.items()},
        "kernel cache": str(disk.folder()),
        "your records": str(records.user_folder()),
        "shipped records": str(records.shipped_folder()),
    }
    in_use = records.in_use(target)
    print(*(f"{name}: {value}" for name, value in lines.items()), f"records for this target: {len(in_use)}", sep="\n")
    for record in in_use:
        times = f"{milliseconds(record.seconds)} ms, default {milliseconds(record.default_seconds)} ms"
        print(f"  {record.workload.name} {_shape(record.workload)} {record.workload.dtype}: {times}, {record.path}")


def _shape(workload: Op) -> str:
    return "x".join(map(str, (workload.batch, *workload.extents)))


class Action(StrEnum):
    list = "list"
    clear = "clear"


def compile(source: Source = None, shape: Shape = None, only: Only = None, target: TargetName = "cpu") -> None:
    """Fill the cache with the kernels of these workloads, as for a container image."""
    listed = options.timeable(options.workloads(source, shape, only))
    chosen = options.target(target)
    kernels = jit.kernels_for([entry.op for entry in listed], chosen)
    worker.together(jit.fill_cache, [(kernel, chosen) for kernel in kernels])
    print(f"{len(kernels)} kernels are in {disk.folder()}")


def cache(
    action: Annotated[Action, typer.Argument()] = Action.list,
    clear: Annotated[bool, typer.Option("--clear", help="The same as the action clear.")] = False,
) -> None:
    """List or clear the compiled kernels. Tuning records stay."""
    if clear or action is Action.clear:
        print(f"Removed {disk.clear()} kernels from {disk.folder()}")
        return
    sizes = {path.name: path.stat().st_size for path in disk.libraries()}
    for name, size in sizes.items():
        print(f"{name} {size / 1024:6.0f} KiB")
    print(f"{len(sizes)} kernels in {disk.folder()}: {sum(sizes.values()) / 2**20:.1f} of {disk.LIMIT // 2**20} MiB")
