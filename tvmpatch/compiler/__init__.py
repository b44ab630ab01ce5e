"""From an operator to a library. Importing this package imports TVM, so calls use it through `runtime.worker`."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.op import Op
from ..core.targets import Target
from ..runtime import toolchain
from ..runtime.library import SYMBOL

_hook = sys.excepthook
importlib.import_module("tvm")
sys.excepthook = _hook  # TVM installs one that ends the program's child processes

from . import cpu, cuda
from .defining import define, schedule
from .targets import parse_target

__all__ = ["build", "decide", "define", "emit", "listing", "parse_target", "schedule", "script"]


def decide(kernel: Op, target: Target, decisions: Mapping[str, Any]) -> dict[str, Any]:
    """All the decisions that the schedule takes, given these."""
    return schedule(kernel, target, decisions).decisions


def emit(kernel: Op, target: Target, decisions: Mapping[str, Any] | None, stem: Path) -> list[Path]:
    """Write the files of one kernel, whose entry point is named like `stem`. See `schedule` for `decisions`."""
    return (cuda if target.is_cuda else cpu).emit(kernel, target, decisions, stem)


def script(kernel: Op, target: Target, decisions: Mapping[str, Any]) -> str:
    """The kernel's scheduled TIR."""
    return schedule(kernel, target, decisions).sch.mod.script()


def listing(kernel: Op, target: Target, decisions: Mapping[str, Any]) -> str:
    """The kernel's assembly, or its CUDA source."""
    return (cuda if target.is_cuda else cpu).listing(kernel, target, decisions)


def build(kernel: Op, target: Target, decisions: Mapping[str, Any] | None, folder: Path) -> Path:
    """Build a library of one kernel in `folder`."""
    library = folder / "kernel.so"
    toolchain.link(emit(kernel, target, decisions, folder / SYMBOL), target, library)
    return library
