"""The charts of `--plot`."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..bench.rows import Row, mean_speedup

if TYPE_CHECKING:  # The tuner's package imports TVM.
    from ..tuning.history import Trial


def _axes(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    axes = Figure((width, height), dpi=120, layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _literal(name: str) -> str:
    return name.replace("$", r"\$")


def benchmark(rows: Sequence[Row], machine: str, path: Path) -> None:
    rows = [row for row in reversed(rows) if row.speedup]
    axes = _axes(8, 1.2 + 0.26 * len(rows))
    bars = axes.barh([_literal(row.name) for row in rows], [row.speedup for row in rows], color="#2a78b5")
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("speed-up over each row's fastest NumPy or PyTorch baseline, allocation included")
    axes.set_title(f"Geometric mean {mean_speedup(rows) or 0:.1f}x ({machine})")
    axes.figure.savefig(path)


def tuning(curves: Mapping[str, tuple[float, Sequence["Trial"]]], path: Path) -> None:
    axes = _axes(8, 4.5)
    for name, (default, trials) in curves.items():
        best = list(itertools.accumulate((trial.ratio or 1 for trial in trials), min, initial=1.0))
        axes.step(range(len(best)), [1000 * default * ratio for ratio in best], where="post", label=_literal(name))
    axes.set(xlabel="trials", ylabel="best time so far, ms", yscale="log" if len(curves) > 1 else "linear")
    axes.figure.legend(loc="outside right upper")
    axes.figure.savefig(path)
