"""From an operator to a library: define it, schedule it, and have the target's backend generate and link its code.

Importing this package imports TVM, so a program's calls reach it through `jit.worker`. Every function here takes the
`decisions` of a tuning record. Choices that they leave open take their defaults, and None asks for the plain schedule.
"""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..backends import backend_of
from ..backends.base import Scheduled
from ..core.op import Op
from ..core.targets import Target
from ..runtime.library import SYMBOL

_hook = sys.excepthook
importlib.import_module("tvm")
sys.excepthook = _hook  # TVM installs one that ends the program's child processes.

from .defining import define, schedule
from .targets import parse_target

__all__ = ["build", "decide", "define", "emit", "listing", "parse_target", "schedule", "scheduler", "script"]

Decisions = Mapping[str, Any] | None


def build(kernel: Op, target: Target, decisions: Decisions, folder: Path) -> Path:
    """Build a library of one kernel in `folder`."""
    library = folder / "kernel.so"
    files = emit(kernel, target, decisions, folder / SYMBOL)
    backend_of(target).toolchain(target).link(files, library)
    return library


def emit(kernel: Op, target: Target, decisions: Decisions, stem: Path) -> list[Path]:
    """Write the files of one kernel, whose entry point is named like `stem`."""
    return backend_of(target).codegen.emit(kernel, target, scheduler(kernel, target, decisions), stem)


def listing(kernel: Op, target: Target, decisions: Decisions) -> str:
    """The kernel's assembly, or its CUDA source."""
    return backend_of(target).codegen.listing(kernel, target, scheduler(kernel, target, decisions))


def script(kernel: Op, target: Target, decisions: Decisions) -> str:
    """The kernel's scheduled loops, as TVMScript."""
    return schedule(kernel, target, decisions).sch.mod.script()


def decide(kernel: Op, target: Target, decisions: Decisions) -> dict[str, Any]:
    """All the decisions that the schedule takes, given these."""
    return schedule(kernel, target, decisions).decisions


def scheduler(kernel: Op, target: Target, decisions: Decisions) -> Scheduled:
    """A backend may schedule a kernel more than once, so it is handed this function."""

    def scheduled(least_tasks: int = 1) -> Any:
        return schedule(kernel, target, decisions, least_tasks=least_tasks).sch.mod["main"]

    return scheduled
