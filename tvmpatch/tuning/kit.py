"""Tuning for a machine that has no compiler. A kit holds candidates built beforehand; its report names the winners."""

import json
import random
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import compiler
from ..core.plan import PLANNERS
from ..core.targets import Target
from ..deploy import exporter
from ..measure.contest import REPORT_FORMAT
from ..runtime import records
from ..workloads import arguments, entries
from ..workloads.entries import Entry
from .keeping import MARGIN, keep
from .search import draw

MAIN = """from pathlib import Path

from tvmpatch.bench.kit import main

main(Path(__file__).parent)
"""

Case = tuple[dict[str, Any], list[np.ndarray], np.ndarray]


def build(
    listed: Sequence[Entry], target: Target, folder: Path, candidates: int, conformance: Path | None, cases: int
) -> None:
    """`python FOLDER` then runs it, with only NumPy and, for a GPU, PyTorch."""
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty")
    kernels: list[tuple[Entry, dict[str, Any] | None]] = []
    workloads = []
    for i, entry in enumerate(listed):
        default = compiler.schedule(entry.kernel, target, {}).decisions
        drawn = draw(entry.op, target, [default], [default], 4 * candidates, random.Random(i))[: candidates - 1]
        field = [None, default, *(compiler.decide(entry.kernel, target, space.decisions) for space in drawn)]
        named = {f"workload{i}_{j}": decisions for j, decisions in enumerate(field)}
        kernels += [(entry._replace(name=name), decisions) for name, decisions in named.items()]
        workloads.append({"entry": entry.fields, "kernels": named})
    available = list(conformance_cases(conformance)) if conformance else []
    chosen = random.Random(0).sample(available, min(cases, len(available)))
    stored: dict[str, Any] = {}
    for fields, inputs, expected in chosen:
        kernels.append((entries.parse(fields), {}))
        stored |= {f"{fields['name']}.{i}": x for i, x in enumerate(inputs)} | {f"{fields['name']}.expected": expected}

    exporter.write(
        [entry for entry, _ in kernels], [[decisions] for _, decisions in kernels], [target], folder / "bundle", "kit"
    )
    np.savez_compressed(folder / "cases.npz", **stored)
    kit: dict[str, Any] = {
        "target": target,
        "cases": [fields["name"] for fields, _, _ in chosen],
        "workloads": workloads,
    }
    kit["schedule_versions"] = records.SCHEDULE_VERSIONS
    (folder / "kit.json").write_text(json.dumps(kit))
    (folder / "__main__.py").write_text(MAIN)
    unused = shutil.ignore_patterns("__pycache__", "compiler", "schedules", "tuning", "tuning_logs", "cli")
    shutil.copytree(Path(__file__).parents[1], folder / "tvmpatch", ignore=unused)


def conformance_cases(folder: Path) -> Iterator[Case]:
    """Each stored result and gradient that is one kernel: its entry, its inputs and the expected array."""
    if not (files := sorted(folder.glob("*.npz"))):
        raise ValueError(f"{folder} holds no conformance files")
    for file in files:
        with np.load(file) as stored:
            for case in json.loads(str(stored["cases"])):
                if "real_sizes" in case["kwargs"]:
                    continue
                arrays = {key.split(".")[1]: stored[key] for key in stored.files if key.startswith(f"{case['id']}.")}
                inputs, result = [arrays[name] for name in case["inputs"]], arrays[case["outputs"][0]]
                adjoint = PLANNERS[arguments.planner_of(file.stem)].form.implied
                options = {key: value for key, value in case["kwargs"].items() if key not in (*adjoint, "out_stride")}
                image = result if adjoint else inputs[0]
                name = f"{file.stem}_{case['id']}"
                fields = {
                    "name": name,
                    "op": file.stem,
                    "shape": list(image.shape),
                    "dtype": image.dtype.name,
                    **options,
                }
                yield fields, inputs, result
                for i, gradient in enumerate(case["grads"]):
                    operands = [arrays["dy"], *(inputs if len(inputs) > 1 else [])]
                    yield fields | {"name": f"{name}_grad{i}", "grad": i}, operands, arrays[gradient]


def adopt(path: Path, logs: Path) -> list[str]:
    """Keep a report's winners as records, and name their workloads."""
    try:
        report = json.loads(path.read_bytes())
        if report["format"] != REPORT_FORMAT:
            raise ValueError(f"its format is {report['format']}")
        if wrong := report["failed"] + [name for row in report["workloads"] for name in row["wrong"]]:
            raise ValueError(f"it found wrong results, from {', '.join(wrong)}")
        winners = {}
        for row in report["workloads"]:
            entry, default, best = entries.parse(row["entry"]), row["default_and_best"][0], row["default_and_best"][-1]
            if best["seconds"] < MARGIN * default["seconds"]:
                timed = best["decisions"], best["seconds"], default["seconds"]
                record = records.Record(entry.op, Path(report["target"]).name, *timed, report["hardware"])
                schedule = records.schedule_name(record.workload, record.target)
                version = records.earlier(schedule, report.get("schedule_versions", {}).get(schedule, 1))
                winners[entry.name] = record._replace(version=version)
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"{path} is not a report that can be adopted: {error}") from None
    return [name for name, record in winners.items() if keep(record, logs)]
