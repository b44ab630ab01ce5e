"""Running a kit on a machine that has no compiler: check its kernels, time its candidates, and write a report.

`tvmpatch.tuning.kit` builds the kit, and turns the report into tuning records.
"""

import functools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..core import targets
from ..deploy.bundle import Kernel, load
from ..frontends import arrays
from ..measure import contest, data
from ..measure.timing import race
from ..workloads import entries
from . import limits
from .peers import peers


def run(folder: Path, rounds: int = 7) -> dict[str, Any]:
    kit, kernels = json.loads((folder / "kit.json").read_bytes()), load(folder / "bundle")
    target = targets.Target(*kit["target"])
    hardware = data.hardware(target)
    with np.load(folder / "cases.npz") as stored:
        failed = [name for name in kit["cases"] if not _conforms(kernels[name], stored)]
    print(f"conformance: {len(kit['cases']) - len(failed)} of {len(kit['cases'])} right", *failed)
    rows = [_time(workload, kernels, target.is_cuda, rounds) for workload in kit["workloads"]]
    fields = {"target": target.name, "hardware": hardware, "cases": len(kit["cases"]), "failed": failed}
    return {"format": contest.REPORT_FORMAT, **fields, "schedule_versions": kit["schedule_versions"], "workloads": rows}


def _entrant(kernel: Kernel) -> contest.Entrant:
    return lambda inputs, results: functools.partial(kernel, *inputs, out=arrays.returned(results))


def _conforms(kernel: Kernel, stored: Any) -> bool:
    inputs = [stored[f"{kernel.name}.{i}"] for i in range(len(kernel.inputs))]
    posed = contest.Problem(inputs, [stored[f"{kernel.name}.expected"]])
    return not contest.qualify({kernel.name: _entrant(kernel)}, posed, contest.Machine(kernel.on_gpu))[1]


def _time(workload: dict[str, Any], kernels: dict[str, Kernel], on_gpu: bool, rounds: int) -> dict[str, Any]:
    """A workload's first kernel has the plain schedule, and its second the default one."""
    entry, machine = entries.parse(workload["entry"]), contest.Machine(on_gpu)
    w, operands, (plain, *candidates) = entry.op, data.inputs_of(entry.op), workload["kernels"]
    shapes = [spec.shape for spec in entry.plan.results]
    posed = contest.solved(data.arguments(entry, operands), w, shapes, _entrant(kernels[plain]), machine)
    calls, wrong = contest.qualify({name: _entrant(kernels[name]) for name in candidates}, posed, machine)
    tensors = [data.to_tensor(x, on_gpu) for x in operands] if data.has_torch() else []
    rivals = peers(w, on_gpu, data.has_torch())
    others = {
        name: functools.partial(peer, *(operands if "NumPy" in name else tensors)) for name, peer in rivals.items()
    }
    wrong += [name for name, call in others.items() if not data.agrees(call(), posed.expected[0])]
    copies = {f"copy by {name}": call for name, call in limits.copies(w, on_gpu).items()}
    times = race({**calls, **others, **copies}, rounds, machine.clock)
    best = min(calls, key=times.__getitem__, default=None)
    again = race({name: calls[name] for name in (candidates[0], best) if name in calls}, 2 * rounds, machine.clock)
    print(f"{entry.name}:", ", ".join(f"{name} {1000 * seconds:.3f} ms" for name, seconds in times.items()), *wrong)
    decisions = {name: workload["kernels"][name] for name in again}
    timed = [{"decisions": decisions[name], "seconds": seconds} for name, seconds in again.items()]
    return {"entry": workload["entry"], "wrong": wrong, "seconds": times, "default_and_best": timed}


def main(folder: Path) -> None:
    report = run(folder)
    path = Path(sys.argv[1] if len(sys.argv) > 1 else "report.json")
    path.write_text(json.dumps(report, indent=1))
    print(f"wrote {path}")
    sys.exit(bool(report["failed"] or any(row["wrong"] for row in report["workloads"])))
