"""`tvmpatch tune`, and `kit` and `adopt`, which tune for a machine that has no compiler."""

import importlib.util
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from .. import jit, records
from . import charts, options
from .options import Logs, Only, Plot, Shape, Source, TargetName, milliseconds

if TYPE_CHECKING:
    from ..tuning.tuner import Task

USUAL_TRIALS = 32
# The modules that a search needs, each with a package that has it. Any build of XGBoost serves.
NEEDS = {"xgboost": "xgboost-cpu", "cloudpickle": "cloudpickle", "psutil": "psutil", "tornado": "tornado"}


def _check_installed() -> None:
    if missing := [package for module, package in NEEDS.items() if importlib.util.find_spec(module) is None]:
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

    folder, console = logs or records.user_folder(), options.console()
    tuner = Tuner(listed, jit.compiler().parse_target(target), folder, Remote.parse(rpc) if rpc else None)
    total = math.inf if trials is None and minutes is not None else (trials or USUAL_TRIALS) * len(tuner.tasks)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    try:
        with Progress(*columns, console=console, refresh_per_second=2) as progress:
            bar = progress.add_task("tuning", total=None if math.isinf(total) else total)
            seconds = math.inf if minutes is None else 60 * minutes
            tuner.run(total, seconds, lambda task: progress.update(bar, advance=1, description=task.entry.name))
    except KeyboardInterrupt:
        console.print("Interrupted. What was measured is kept, and the same command carries on from it.")
        raise
    finally:
        if measured := [task for task in tuner.tasks if not math.isnan(task.seconds)]:
            console.print(_table(measured))
    console.print(
        f"Records are in {folder}" + (". Set TVMPATCH_LOGS to use them." if folder != records.user_folder() else "")
    )
    if plot:
        charts.tuning({task.entry.name: (task.default_seconds, task.search.trials) for task in measured}, plot)


def _table(tasks: list["Task"]) -> Table:
    table = Table("workload", "trials", "earlier", "failed", "default ms", "tuned ms", "speed-up", "record", box=None)
    for task in tasks:
        trials = task.search.trials
        counts = task.trials, len(trials) - task.trials, sum(trial.ratio is None for trial in trials)
        times = (
            milliseconds(task.default_seconds),
            milliseconds(task.seconds),
            f"{task.default_seconds / task.seconds:.2f}x",
        )
        table.add_row(task.entry.name, *map(str, counts), *times, "new" if task.kept else "nothing faster")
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
    cases: Annotated[int, typer.Option(min=0, help="The most conformance results to take along.")] = 2000,
) -> None:
    """Build candidates for a machine that has no compiler. There, `python KIT` checks and times them."""
    listed = options.timeable(options.workloads(source, shape, only))
    _check_installed()
    from ..tuning.kit import build

    build(listed, jit.compiler().parse_target(target), output, candidates, conformance, cases)
    size = sum(file.stat().st_size for file in output.rglob("*")) / 1e6
    print(f"Wrote {output} ({size:.1f} MB). Run `python {output.name}` there, then `tvmpatch adopt report.json` here.")


def adopt(report: Path, logs: Logs = None) -> None:
    """Turn the winners in a kit's report into tuning records."""
    from ..tuning.kit import adopt

    kept = adopt(report, logs or records.user_folder())
    print(f"Kept {len(kept)} records in {logs or records.user_folder()}", *kept, sep="\n  ")
