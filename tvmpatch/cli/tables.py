"""What `tvmpatch bench` prints."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from rich.table import Table

from ..bench.baselines import EAGER
from ..bench.rows import Row, mean_speedup
from ..bench.sweep import Result
from .options import milliseconds


def _cell(value: float | str | None) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else milliseconds(value)


def _table(headers: Iterable[str], rows: Iterable[Iterable[float | str | None]]) -> Table:
    """Numbers are seconds."""
    table = Table(*headers, box=None)
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def forward(rows: Sequence[Row]) -> Table:
    baselines = EAGER, "fastest baseline", "", "speed-up"
    kernels = "with out=", "limit", "of limit", "generic"
    return _table(("workload", "tvmpatch", *baselines, *kernels), map(_forward_cells, rows))


def _forward_cells(row: Row) -> list[float | str | None]:
    return [
        row.name,
        row.tvmpatch,
        row.baselines.get(EAGER),
        min(row.baselines.values(), default=None),
        row.fastest_baseline or "",
        f"{row.speedup:.1f}x" if row.speedup else None,
        row.into_out,
        row.limit,
        f"{row.limit / row.into_out:.0%}",
        row.generic,
    ]


def summary(rows: Sequence[Row]) -> str:
    lines = []
    mean = mean_speedup(rows)
    if mean:
        least = min(row.speedup for row in rows if row.speedup)
        lines.append(f"Speed-up over the fastest baseline: geometric mean {mean:.1f}x, least {least:.1f}x.")
    for multiplies, kind in enumerate(("Copying kernels", "Kernels that multiply")):
        shares = [row.limit / row.into_out for row in rows if row.multiplies == multiplies]
        if shares:
            lines.append(
                f"{kind} run at {statistics.geometric_mean(shares):.0%} of the limit, least {min(shares):.0%}."
            )
    generic = statistics.geometric_mean(row.generic / row.into_out for row in rows)
    return "\n".join([*lines, f"Size-generic kernels take {generic:.2f}x the time of exact ones."])


def training(rows: Sequence[Row]) -> list[Table | str]:
    steps = []
    for row in (row for row in rows if row.training):
        baseline = min((name for name in row.training if name != "tvmpatch"), key=row.training.__getitem__)
        steps.append((row.name, row.training["tvmpatch"], row.training[baseline], baseline))
    if not steps:
        return []
    mean = statistics.geometric_mean(theirs / own for _, own, theirs, _ in steps)
    headers = "forward + backward", "tvmpatch", "fastest baseline", "", "speed-up"
    return [_table(headers, ((*step, f"{step[2] / step[1]:.1f}x") for step in steps)), f"Geometric mean {mean:.1f}x."]


def layers(rows: Sequence[Any]) -> list[Table | str]:
    """The table of `bench.layers.LayerRow`s."""
    cells, speedups = [], []
    for row in rows:
        cells.append([row.name])
        for times in (row.forward, row.training):
            baseline = min((name for name in times if name != "tvmpatch"), key=times.__getitem__)
            speedups.append(times[baseline] / times["tvmpatch"])
            cells[-1] += times["tvmpatch"], times[baseline], baseline, f"{speedups[-1]:.1f}x"
    compared = "fastest baseline", "", "speed-up"
    forward, training = (statistics.geometric_mean(speedups[i::2]) for i in (0, 1))
    return [
        _table(("layer", "forward", *compared, "training", *compared), cells),
        f"Geometric means: {forward:.1f}x forward, and {training:.1f}x in training.",
    ]


def swept(results: Sequence[Result]) -> list[Table | str]:
    """The table of a sweep, with the worst call first."""
    ranked = sorted(results, key=lambda each: each.speedup)
    table = _table(
        ("speed-up", "tvmpatch", "plain PyTorch", "", "of limit", "call"),
        (
            (f"{r.speedup:.2f}x", r.tvmpatch, r.baseline_seconds, r.baseline, f"{r.limit / r.tvmpatch:.0%}", r.call)
            for r in ranked
        ),
    )
    mean = statistics.geometric_mean(each.speedup for each in ranked)
    fast = sum(each.is_fast for each in ranked)
    return [
        table,
        f"Speed-up over the best plain PyTorch: geometric mean {mean:.1f}x, least {ranked[0].speedup:.2f}x; "
        f"{sum(each.speedup < 1 for each in ranked)} under 1x. "
        f"{fast / len(ranked):.0%} are at 1.5x or more, or within 80% of the limit. "
        f"The longest wait for a call's kernels was {max(each.waited for each in ranked):.1f} s.",
    ]
