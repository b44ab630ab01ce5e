"""`tvmpatch tune`, and `kit` and `adopt`, which tune for a machine that has no compiler."""

import importlib.util
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from ..bench import suites
from ..jit import records
from ..tuning import kit as kits
from ..workloads.entries import Entry
from . import charts, options
from .options import Logs, Only, Plot, Shape, Source, TargetName, milliseconds

if TYPE_CHECKING:
    from ..tuning.task import Task

USUAL_TRIALS = 32
QUIET = 10  # With no progress bar, so many seconds pass between lines.
# The modules that a search needs, each with a package that has it. Any build of XGBoost serves.
NEEDS = {"xgboost": "xgboost-cpu", "cloudpickle": "cloudpickle", "psutil": "psutil", "tornado": "tornado"}


def _check_installed() -> None:
    missing = [package for module, package in NEEDS.items() if importlib.util.find_spec(module) is None]
    if missing:
        raise RuntimeError(f"tuning needs the packages of the `tune` extra: pip install {' '.join(missing)}")


def tune(
    source: Source = None,
    shape: Shape = None,
    only: Only = None,
    target: TargetName = "cpu",
    trials: Annotated[
        int | None, typer.Option(min=1, help="Candidates to measure for each workload, on average. Default: 32.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(min=0, help="Stop measuring after this long.")] = None,
    logs: Logs = None,
    rpc: Annotated[
        str | None, typer.Option(metavar="HOST:PORT/KEY", help="Measure on the servers of a TVM RPC tracker.")
    ] = None,
    plot: Plot = None,
) -> None:
    """Search with meta-schedule, and keep the winners. Later calls use them."""
    listed = options.timeable(options.workloads(source, shape, only))
    _check_installed()
    from ..tuning.remote import Remote
    from ..tuning.tuner import Tuner

    folder = logs or records.user_folder()
    console = options.console()
    tuner = Tuner(listed, options.target(target), folder, Remote.parse(rpc) if rpc else None)
    total = math.inf if trials is None and minutes is not None else (trials or USUAL_TRIALS) * len(tuner.tasks)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal)
    bar = progress.add_task("timing the defaults", total=None if math.isinf(total) else total)
    told = time.monotonic()

    def on_trial(task: "Task") -> None:
        nonlocal told
        progress.update(bar, advance=1, description=task.entry.name)
        if not console.is_terminal and time.monotonic() > told + QUIET:
            told = time.monotonic()
            console.print(f"{sum(each.trials for each in tuner.tasks)} trials done, the last of {task.entry.name}")

    console.print(f"Timing the default schedules. Workloads: {len(tuner.tasks)}.")
    try:
        with progress:
            seconds = math.inf if minutes is None else 60 * minutes
            tuner.run(total, seconds, on_trial, lambda: console.print(_to_win(listed, tuner.tasks)))
    except KeyboardInterrupt:
        console.print("Interrupted. What was measured is kept, and the same command carries on from it.")
        raise
    finally:
        measured = [task for task in tuner.tasks if not math.isnan(task.seconds)]
        if measured:
            console.print(_table(measured))
    console.print(
        f"Records are in {folder}" + (". Set TVMPATCH_LOGS to use them." if folder != records.user_folder() else "")
    )
    if plot:
        charts.tuning({task.entry.name: (task.default_seconds, task.measured) for task in measured}, plot)


def _to_win(listed: list[Entry], tasks: list["Task"]) -> str:
    spent = sum(task.calls * task.default_seconds for task in tasks)
    program = sum(entry.fields.get("program_seconds", 0) for entry in listed)
    if not program:
        return f"With the default schedules these calls take {milliseconds(spent)} ms in all: the most there is to win."
    return (
        f"With the default schedules these calls take {milliseconds(spent)} ms of the {milliseconds(program)} ms "
        f"that the program ran, so tuning can win at most {min(spent / program, 1):.1%} of its time."
    )


def _table(tasks: list["Task"]) -> Table:
    headings = (
        "workload",
        "call",
        "share",
        "trials",
        "earlier",
        "failed",
        "default ms",
        "tuned ms",
        "speed-up",
        "outcome",
    )
    table = Table(*headings, box=None)
    for task in sorted(tasks, key=lambda task: -task.share):
        counts = task.trials, len(task.measured) - task.trials, sum(trial.ratio is None for trial in task.measured)
        tuned = milliseconds(task.seconds), f"{task.default_seconds / task.seconds:.2f}x"
        times = milliseconds(task.default_seconds), *(("-", "-") if task.outcome == "not tried" else tuned)
        table.add_row(task.entry.name, task.entry.summary, f"{task.share:.1%}", *map(str, counts), *times, task.outcome)
    return table


def kit(
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder for the kit.")],
    target: TargetName,
    source: Source = None,
    shape: Shape = None,
    only: Only = None,
    candidates: Annotated[int, typer.Option(min=2, help="Schedules to build for each workload.")] = 8,
    conformance: Annotated[
        Path | None, typer.Option(help="A folder of conformance cases, such as tests/conformance.")
    ] = None,
    cases: Annotated[int, typer.Option(min=0, help="The most conformance cases to take along.")] = 2000,
) -> None:
    """Build candidates for a machine that has no compiler. There, `python KIT` checks and times them.

    With no workloads, it takes the benchmark's model layers and moving windows, and their gradients.
    """
    if source or shape:
        listed = options.workloads(source, shape, only)
    else:
        shipped = suites.shipped()
        listed = options.selected(suites.with_gradients(shipped["model layers"] + shipped["moving windows"]), only)
    kits.build(options.timeable(listed), options.target(target), output, candidates, conformance, cases)
    size = sum(file.stat().st_size for file in output.rglob("*")) / 1e6
    print(f"Wrote {output} ({size:.1f} MB). Run `python {output.name}` there, then `tvmpatch adopt report.json` here.")


def adopt(report: Path, logs: Logs = None) -> None:
    """Turn the winners in a kit's report into tuning records."""
    kept = kits.adopt(report, logs or records.user_folder())
    print(f"Kept {len(kept)} records in {logs or records.user_folder()}", *kept, sep="\n  ")
