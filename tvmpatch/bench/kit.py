"""Running a kit on a machine that has no compiler: check its kernels, time its candidates, and write a report.

`tvmpatch.tuning.kit` builds the kit, and turns the report into tuning records.
"""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import jit
from ..backends import backend_of
from ..backends.cpu import processors
from ..core.op import Op
from ..core.targets import Target
from ..deploy.bundle import Kernel, load
from ..frontends.base import returned
from ..measure import conformance, contest, data
from ..measure.timing import race
from ..ops.moving.multilinear import Multilinear
from ..runtime.clock import Call
from ..runtime.library import Library
from ..workloads import entries
from . import limits
from .baselines import agrees, baselines


def run(folder: Path, rounds: int) -> dict[str, Any]:
    """With no rounds, nothing is timed."""
    kit = json.loads((folder / "kit.json").read_bytes())
    kernels = load(folder / "bundle")
    target = Target(*kit["target"])
    backend = backend_of(target)
    missing = set(target.features) - processors.cpu_features()
    if missing:
        raise RuntimeError(f"this kit needs a processor with {', '.join(sorted(missing))}")
    hardware = backend.hardware()
    for symbol, fields in kit["kernels"].items():
        function = _library(folder).function(symbol)
        jit.provide(Op.from_json(fields), backend.target(), function)  # The kit's own target may be an older one.
    stored = conformance.read(folder / "cases") if kit["cases"] else []
    cases = [case for case in stored if case.name in kit["cases"]]
    failed = list(conformance.failures(cases, backend))
    print(f"conformance: {len(cases) - len({name.split()[0] for name in failed})} of {len(cases)} right", *failed)
    rows = [_row(workload, kernels, contest.Machine(backend), rounds) for workload in kit["workloads"]]
    fields = {"target": target.name, "hardware": hardware, "cases": len(cases), "failed": failed}
    return {"format": contest.REPORT_FORMAT, **fields, "schedule_versions": kit["schedule_versions"], "workloads": rows}


@functools.cache
def _library(folder: Path) -> Library:
    return Library(folder.absolute() / "kernels.so")


def _entrant(kernel: Kernel) -> contest.Entrant:
    return lambda inputs, results: functools.partial(kernel, *inputs, out=returned(results))


def _row(workload: dict[str, Any], kernels: dict[str, Kernel], machine: contest.Machine, rounds: int) -> dict[str, Any]:
    """A workload's first kernel has the plain schedule, and its second the default one."""
    entry = entries.parse(workload["entry"])
    op = entry.op
    operands = data.inputs_of(entry.op)
    plain, *candidates = workload["kernels"]
    shapes = [spec.shape for spec in entry.plan.results]
    posed = contest.solved(data.arguments(entry, operands), op, shapes, _entrant(kernels[plain]), machine)
    calls, wrong = contest.qualify({name: _entrant(kernels[name]) for name in candidates}, posed, machine)
    row = {"entry": workload["entry"], "wrong": wrong}
    if not (rounds and calls):
        print(f"{entry.name}: {len(calls)} of {len(candidates)} right", *wrong)
        return row
    others, left_out = _baselines(op, operands, posed.expected[0], machine)
    copies = {f"copy by {name}": call for name, call in limits.copies(op, machine).items()}
    times = race({**calls, **others, **copies}, rounds, machine.clock)
    best = min(calls, key=times.__getitem__)
    again = race({name: calls[name] for name in (candidates[0], best) if name in calls}, 2 * rounds, machine.clock)
    print(f"{entry.name}:", ", ".join(f"{name} {1000 * seconds:.3f} ms" for name, seconds in times.items()), *wrong)
    timed = [{"decisions": workload["kernels"][name], "seconds": seconds} for name, seconds in again.items()]
    ratios = {"over the fastest baseline": others, "of the copy rate": {} if op.products else copies}
    speed = {key: min(map(times.__getitem__, names)) / again[best] for key, names in ratios.items() if names}
    return row | {"seconds": times, "default_and_best": timed, "speed": speed, "left_out": left_out}


def _baselines(
    op: Op, operands: Sequence[np.ndarray], expected: np.ndarray, machine: contest.Machine
) -> tuple[dict[str, Call], dict[str, str]]:
    """The baselines that work here, and why the others do not. `torch.compile` needs tools that this machine may
    lack."""
    tensors = [data.to_tensor(x, machine.backend) for x in operands] if data.has_torch() else []
    calls: dict[str, Call] = {}
    left_out = {}
    for name, baseline in baselines(op, machine, data.has_torch()).items():
        try:
            call = functools.partial(baseline, *(operands if "NumPy" in name else tensors))
            if not agrees(op, call(), expected):
                raise ArithmeticError("its result differs from the plain schedule's")
            calls[name] = call
        except (RuntimeError, ArithmeticError, MemoryError) as error:
            left_out[name] = str(error).partition("\n")[0]
            print(f"{name} is left out: {left_out[name]}")
    return calls, left_out


def _summary(rows: Sequence[dict[str, Any]]) -> None:
    ratios: dict[str, list[float]] = {}
    for row in rows:
        op = entries.parse(row["entry"]).op
        kind = "correlation" if op.products else "gathers and adjoints"
        kind = "moving windows" if isinstance(op, Multilinear) else kind
        for name, ratio in row.get("speed", {}).items():
            ratios.setdefault(f"{kind}, {name}", []).append(ratio)
    for name, each in ratios.items():
        print(f"{name}: {statistics.geometric_mean(each):.2f}x in geometric mean, {min(each):.2f}x at least")


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description="Check this kit's kernels, time them, and write a report.")
    parser.add_argument("report", nargs="?", type=Path, default="report.json")
    parser.add_argument("--check", action="store_true", help="time nothing and write nothing, as for a sanitizer")
    options = parser.parse_args()
    report = run(folder, 0 if options.check else 7)
    if not options.check:
        _summary(report["workloads"])
        options.report.write_text(json.dumps(report, indent=1))
        print(f"wrote {options.report}")
    sys.exit(bool(report["failed"] or any(row["wrong"] for row in report["workloads"])))
