"""The arguments that several commands share."""

import ast
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from ..backends import HOST
from ..core import targets
from ..jit import worker
from ..workloads import arguments, entries
from ..workloads.entries import Entry

DEFAULT_TARGET = "cpu"  # It is known without starting TVM.

Source = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE | OP KEY=VALUE...", help="A workload file, or one workload with --shape.", show_default=False
    ),
]
Shape = Annotated[str | None, typer.Option(help="The image's shape for an inline workload, such as 1,96,28,64.")]
Only = Annotated[list[str] | None, typer.Option(help="Take only the workload of this name. Repeatable.")]
TargetName = Annotated[str, typer.Option(help="cpu, cuda, cuda:sm_90, aarch64, or a TVM target in JSON.")]
Logs = Annotated[Path | None, typer.Option(help="The folder for records. Default: TVMPATCH_LOGS, or your data folder.")]
Plot = Annotated[Path | None, typer.Option(help="Draw a chart into this file.")]


def console() -> Console:
    """Names come from users' files, so nothing in them is markup. A pipe gets whole lines."""
    terminal = Console(markup=False, emoji=False, highlight=False)
    return terminal if terminal.is_terminal else Console(markup=False, emoji=False, highlight=False, width=240)


def target(name: str) -> targets.Target:
    return HOST.target if name == DEFAULT_TARGET else worker.call("tvmpatch.compiler:parse_target", name)


def workloads(source: list[str] | None, shape: str | None, only: list[str] | None = None) -> list[Entry]:
    if not source:
        raise ValueError("give a workload file, or a function's name with --shape")
    if shape is None:
        if len(source) > 1 or (source[0] in arguments.functions() and not Path(source[0]).exists()):
            raise ValueError(f"an inline workload needs --shape; got {' '.join(source)}")
        return selected(entries.read(source[0]), only)
    fields: dict[str, Any] = {"name": source[0], "op": source[0], "shape": _value(f"[{shape.strip('[]()')}]")}
    for setting in source[1:]:
        key, equals, value = setting.partition("=")
        if not equals:
            raise ValueError(f"an argument looks like kernel_size=3, got {setting!r}")
        fields[key] = value if key == "name" else _value(value)
    return selected(entries.parse_all([fields], "the command line"), only)


def selected(listed: list[Entry], only: list[str] | None) -> list[Entry]:
    names = [entry.name for entry in listed]
    unknown = [name for name in only or () if name not in names]
    if unknown:
        raise ValueError(f"no workload is named {unknown[0]!r}; there are {', '.join(names)}")
    if not listed:
        raise ValueError("the file holds no workloads")
    return [entry for entry in listed if not only or entry.name in only]


def timeable(listed: list[Entry]) -> list[Entry]:
    free = [entry.name for entry in listed if entry.free]
    if free:
        raise ValueError(f"{free[0]!r} has a dynamic size, and only exact shapes can be timed or compiled ahead")
    return listed


def _value(text: str) -> Any:
    """JSON, or a Python literal such as 3,3 or False, or else a word."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError):
            continue
    return text


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.3f}"
