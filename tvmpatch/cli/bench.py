"""`tvmpatch bench`."""

import json
import os
import random
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import jit
from ..backends import backend_of
from ..bench import draws, suites, sweep
from ..bench.rows import measure
from ..core import targets
from ..measure import data, timing
from ..measure.contest import Machine
from ..runtime import cache
from . import charts, options, tables
from .options import Only, Plot, Shape, Source, TargetName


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
    layers: Annotated[
        bool, typer.Option("--layers", help="Time whole layers whose windows move, forwards and in training.")
    ] = False,
    count: Annotated[
        int | None, typer.Option("--sweep", min=1, help="Draw this many calls of every kind, and list the worst first.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="For --unseen and --sweep. Default: a new one.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each rival takes its turn.")] = 9,
) -> None:
    """Check each result, then time tvmpatch beside the installed baselines and the machine's limit."""
    seed = random.randrange(10**6) if seed is None else seed
    if layers:
        if source or unseen or plot or count:
            raise ValueError("--layers has its own rows, and takes no workload, --unseen, --sweep or --plot")
        return _layers(_own_target(target), only, rounds, json_path)
    if count:
        if source or unseen or plot:
            raise ValueError("--sweep draws its own calls, and takes no workload, --unseen or --plot")
        return _sweep(_own_target(target), count, seed, only, rounds, json_path)
    if unseen:
        jit.use_records = False
        groups = {f"unseen shapes, seed {seed}": suites.unseen(seed)}
    else:
        groups = {source[0]: options.workloads(source, shape)} if source else suites.shipped()
    wanted = options.timeable(options.selected([entry for group in groups.values() for entry in group], only))
    chosen = _own_target(target)

    timing.keep_freed_pages()
    console = options.console()
    results = {}
    for title, group in groups.items():
        rows = []
        for entry in (entry for entry in group if entry in wanted):
            console.print(f"timing {entry.name}", style="dim")
            rows.append(measure(entry, chosen, rounds))
        if rows:
            results[title] = rows
    machine = _machine(chosen)
    for title, rows in results.items():
        printed = tables.forward(rows), tables.summary(rows), *tables.training(rows)
        console.print(f"\n{title}: milliseconds on {machine}", *printed, sep="\n")
    listed = [{"suite": title, **row._asdict(), "speedup": row.speedup} for title in results for row in results[title]]
    _write(json_path, machine, listed)
    if plot:
        charts.benchmark(next(iter(results.values())), machine, plot)


def _own_target(name: str) -> targets.Target:
    chosen = options.target(name)
    backend = backend_of(chosen)
    if chosen != backend.target() or (Machine(backend).needs_torch and not data.has_torch()):
        raise ValueError(f"bench times this machine's CPU, or with PyTorch its GPU; got the target {chosen.name}")
    return chosen


def _layers(target: targets.Target, only: list[str] | None, rounds: int, json_path: Path | None) -> None:
    if not data.has_torch():
        raise ValueError("--layers compares with PyTorch, which is not installed")
    from ..bench import layers

    backend = backend_of(target)
    listed = layers.ROWS.get(backend.name, layers.ON_CPU)
    unknown = [name for name in only or () if name not in listed]
    if unknown:
        raise ValueError(f"no layer is named {unknown[0]!r}; there are {', '.join(listed)}")
    timing.keep_freed_pages()
    console = options.console()
    machine = _machine(target)
    rows = []
    for name in only or listed:
        console.print(f"timing {name}", style="dim")
        rows += layers.measure(name, layers.set_up(listed[name], backend), backend, rounds)
    for clock in dict.fromkeys(row.clock for row in rows):
        printed = tables.layers([row for row in rows if row.clock == clock])
        console.print(f"\nlayers: milliseconds by the {clock}'s clock on {machine}", *printed, sep="\n")
    _write(json_path, machine, [row._asdict() for row in rows])


def _sweep(
    target: targets.Target, count: int, seed: int, only: list[str] | None, rounds: int, json_path: Path | None
) -> None:
    if not data.has_torch():
        raise ValueError("--sweep compares with PyTorch, which is not installed")
    timing.keep_freed_pages()
    console = options.console()
    results = []
    drawn = [draws.draw(seed, number) for number in range(count)]
    wanted = options.selected([each.entry for each in drawn], only)
    for each in (each for each in drawn if each.entry in wanted):
        console.print(f"timing {each.entry.name}: {each.description}", style="dim")
        results.append(sweep.measure(each, rounds, target))
    machine = _machine(target)
    console.print(f"\nsweep, seed {seed}: milliseconds on {machine}", *tables.swept(results), sep="\n")
    _write(json_path, machine, [{**each._asdict(), "speedup": each.speedup} for each in results])


def _machine(target: targets.Target) -> str:
    return f"{backend_of(target).hardware()}, {target.name}, {len(os.sched_getaffinity(0))} cores"


def _write(path: Path | None, machine: str, rows: list[dict[str, Any]]) -> None:
    if path:
        path.write_text(json.dumps({"machine": machine, "versions": cache.versions(), "rows": rows}, indent=1))
