"""`tvmpatch bench`."""

import json
import os
import random
import statistics
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from ..bench import suites
from ..bench.peers import EAGER
from ..bench.rows import Row, mean_speedup, measure
from ..core import targets
from ..measure import data
from ..runtime import cache, gpu, jit
from . import charts, options
from .options import Only, Plot, Shape, Source, TargetName, milliseconds


def bench(
    source: Source = None,
    shape: Shape = None,
    only: Only = None,
    target: TargetName = "cpu",
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Write every time, in seconds, into this file.")
    ] = None,
    plot: Plot = None,
    unseen: Annotated[
        bool, typer.Option("--unseen", help="Draw a dozen new shapes, and use no tuning records.")
    ] = False,
    seed: Annotated[int | None, typer.Option(help="For --unseen. Default: a new one.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each rival takes its turn.")] = 9,
) -> None:
    """Check each result, then time tvmpatch beside the installed peers and the machine's limit."""
    if unseen:
        seed, jit.use_records = random.randrange(10**6) if seed is None else seed, False
        groups = {f"unseen shapes, seed {seed}": suites.unseen(seed)}
    else:
        groups = {source[0]: options.workloads(source, shape)} if source else suites.shipped()
    wanted = options.timeable(options.selected([entry for group in groups.values() for entry in group], only))
    chosen = targets.host() if target == "cpu" else jit.compiler().parse_target(target)
    if chosen != (gpu.target() if chosen.is_cuda else targets.host()) or (chosen.is_cuda and not data.has_torch()):
        raise ValueError(f"bench times this machine's CPU, or with PyTorch its GPU; got the target {chosen.name}")

    console, results = options.console(), {}
    for title, group in groups.items():
        rows = []
        for entry in (entry for entry in group if entry in wanted):
            console.print(f"timing {entry.name}", style="dim")
            rows.append(measure(entry, chosen, rounds))
        if rows:
            results[title] = rows
    machine = f"{data.hardware(chosen)}, {chosen.name}, {len(os.sched_getaffinity(0))} cores"
    for title, rows in results.items():
        console.print(
            f"\n{title}: milliseconds on {machine}", _forward(rows), _summary(rows), *_training(rows), sep="\n"
        )
    if json_path:
        rows_out = [
            {"suite": title, **row._asdict(), "speedup": row.speedup} for title, rows in results.items() for row in rows
        ]
        json_path.write_text(json.dumps({"machine": machine, "versions": cache.versions(), "rows": rows_out}, indent=1))
    if plot:
        charts.benchmark(next(iter(results.values())), machine, plot)


def _forward(rows: list[Row]) -> Table:
    table = Table(
        "workload",
        "tvmpatch",
        EAGER,
        "fastest peer",
        "",
        "speed-up",
        "with out=",
        "limit",
        "of limit",
        "generic",
        box=None,
    )
    for row in rows:
        eager, peer = (
            milliseconds(row.peers[name]) if name in row.peers else "-" for name in (EAGER, row.fastest_peer or "")
        )
        versus = eager, peer, row.fastest_peer or "", f"{row.speedup:.1f}x" if row.speedup else "-"
        kernel = (
            milliseconds(row.into_out),
            milliseconds(row.limit),
            f"{row.limit / row.into_out:.0%}",
            milliseconds(row.generic),
        )
        table.add_row(row.name, milliseconds(row.tvmpatch), *versus, *kernel)
    return table


def _summary(rows: list[Row]) -> str:
    generic = statistics.geometric_mean(row.generic / row.into_out for row in rows)
    text = f"Size-generic kernels take {generic:.2f}x the time of exact ones."
    if (mean := mean_speedup(rows)) is None:
        return text
    least = min(row.speedup for row in rows if row.speedup)
    return f"Speed-up over the fastest peer: geometric mean {mean:.1f}x, least {least:.1f}x. {text}"


def _training(rows: list[Row]) -> list[Table]:
    table = Table("forward + backward", "tvmpatch", EAGER, "speed-up", "own forward", "times that", box=None)
    for row in (row for row in rows if row.training):
        own, eager, forward = (row.training[name] for name in ("tvmpatch", EAGER, "forward"))
        table.add_row(
            row.name,
            milliseconds(own),
            milliseconds(eager),
            f"{eager / own:.1f}x",
            milliseconds(forward),
            f"{own / forward:.1f}x",
        )
    return [table] if table.row_count else []
