"""Running a kit on a machine that has no compiler: check its kernels, time its candidates, and write a report.

`tvmpatch.tuning.kit` builds the kit, and turns the report into tuning records.
"""

import functools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..api import entries
from ..core import targets
from ..deploy.bundle import Kernel, load
from ..runtime import arrays
from . import data, limits
from .peers import peers
from .timing import race

FORMAT = 1


def run(folder: Path, rounds: int = 7) -> dict[str, Any]:
    kit, kernels = json.loads((folder / "kit.json").read_bytes()), load(folder / "bundle")
    target = targets.Target(*kit["target"])
    hardware = data.hardware(target)
    with np.load(folder / "cases.npz") as stored:
        failed = [name for name in kit["cases"] if not _conforms(kernels[name], stored)]
    print(f"conformance: {len(kit['cases']) - len(failed)} of {len(kit['cases'])} right", *failed)
    rows = [_time(workload, kernels, target.is_cuda, rounds) for workload in kit["workloads"]]
    fields = {"target": target.name, "hardware": hardware, "cases": len(kit["cases"]), "failed": failed}
    return {"format": FORMAT, **fields, "workloads": rows}


def _placed(x: np.ndarray, on_gpu: bool) -> Any:
    return data.to_tensor(x, True) if on_gpu else x


def _conforms(kernel: Kernel, stored: Any) -> bool:
    inputs = [_placed(stored[f"{kernel.name}.{i}"], kernel.on_gpu) for i in range(len(kernel.inputs))]
    expected = stored[f"{kernel.name}.expected"]
    out = _placed(data.poisoned(expected.shape, expected.dtype.name), kernel.on_gpu)
    return data.agrees(kernel(*inputs, out=out), expected)


def _time(workload: dict[str, Any], kernels: dict[str, Kernel], on_gpu: bool, rounds: int) -> dict[str, Any]:
    """A workload's first kernel has the plain schedule, and its second the default one."""
    entry = entries.parse(workload["entry"])
    w, operands = entry.workload, data.inputs_of(entry.workload)
    inputs = [_placed(x, on_gpu) for x in data.arguments(entry, operands)]
    plain, *candidates = workload["kernels"]
    expected, poison = arrays.as_numpy(kernels[plain](*inputs)), data.poisoned(entry.plan.shape, w.result_type)
    out, calls, wrong = _placed(poison.copy(), on_gpu), {}, []
    for name in candidates:
        out[...] = _placed(poison, on_gpu)
        if data.agrees(kernels[name](*inputs, out=out), expected):
            calls[name] = functools.partial(kernels[name], *inputs, out=out)
        else:
            wrong.append(name)
    tensors = [data.to_tensor(x, on_gpu) for x in operands] if data.has_torch() else []
    rivals = peers(w, on_gpu, data.has_torch())
    others = {
        name: functools.partial(peer, *(operands if "NumPy" in name else tensors)) for name, peer in rivals.items()
    }
    wrong += [name for name, call in others.items() if not data.agrees(call(), expected)]
    copies = {f"copy by {name}": call for name, call in limits.copies(w, on_gpu).items()}
    times = race({**calls, **others, **copies}, rounds, on_gpu)
    best = min(calls, key=times.__getitem__, default=None)
    again = race({name: calls[name] for name in (candidates[0], best) if name in calls}, 2 * rounds, on_gpu)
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
