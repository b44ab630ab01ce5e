"""Tuning for a machine that has no compiler. A kit holds candidates built beforehand; its report names the winners."""

import contextlib
import json
import random
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..backends import backend_of
from ..core.op import Op
from ..core.targets import Target
from ..deploy import exporter
from ..jit import records, worker
from ..measure import conformance
from ..measure.contest import REPORT_FORMAT
from ..workloads import entries
from ..workloads.entries import Entry
from .keeping import MARGIN, keep

MAIN = """from pathlib import Path

from tvmpatch.bench.kit import main

main(Path(__file__).parent)
"""


def build(
    listed: Sequence[Entry], target: Target, folder: Path, candidates: int, stored: Path | None, most: int
) -> None:
    """`python FOLDER` then runs it, with only NumPy and, for a GPU, PyTorch. It has `most` of the `stored` cases."""
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty")
    available = list(conformance.read(stored)) if stored else []
    cases = random.Random(0).sample(available, min(most, len(available)))
    kernels = {f"kernel{i}": op for i, op in enumerate(dict.fromkeys(op.exact for case in cases for op in case.ops))}
    workloads = _bundle(
        [_filling(entry, backend_of(target).busy_bytes) for entry in listed], target, folder, candidates
    )
    if stored and cases:
        _library(kernels, target, folder / "kernels.so")
        shutil.copytree(stored, folder / "cases")
    kit = {
        "target": target,
        "cases": [case.name for case in cases],
        "kernels": {symbol: op.to_json() for symbol, op in kernels.items()},
        "workloads": workloads,
    }
    (folder / "kit.json").write_text(json.dumps(kit | {"schedule_versions": records.SCHEDULE_VERSIONS}))
    (folder / "__main__.py").write_text(MAIN)
    unused = shutil.ignore_patterns(
        "__pycache__", "compiler", "lowering", "codegen", "schedules", "tuning", "tuning_logs", "cli"
    )
    shutil.copytree(Path(__file__).parents[1], folder / "tvmpatch", ignore=unused)


def _filling(entry: Entry, nbytes: int) -> Entry:
    """The same kernel on a batch of at least so many bytes."""
    if entry.op.nbytes >= nbytes:
        return entry
    with contextlib.suppress(KeyError, ValueError):
        batch, *others = entry.fields["shape"]
        larger = entries.parse(entry.fields | {"shape": [batch * -(-nbytes // max(entry.op.nbytes, 1)), *others]})
        return larger if larger.kernel == entry.kernel else entry
    return entry


def _bundle(listed: Sequence[Entry], target: Target, folder: Path, candidates: int) -> list[dict[str, Any]]:
    """Bundle each workload on the plain schedule, the default one, and some others. This gives their names and
    decisions."""
    kernels: list[tuple[Entry, dict[str, Any] | None]] = []
    workloads = []
    calls = [(entry, target, candidates, seed) for seed, entry in enumerate(listed)]
    for i, (entry, field) in enumerate(zip(listed, worker.each("tvmpatch.tuning.drawing:around_the_default", calls))):
        named = {f"workload{i}_{j}": decisions for j, decisions in enumerate([None, *field])}
        kernels += [(entry._replace(name=name), decisions) for name, decisions in named.items()]
        workloads.append({"entry": entry.fields, "kernels": named})
    choices = [[decisions] for _, decisions in kernels]
    exporter.write([entry for entry, _ in kernels], choices, [target], folder / "bundle", "kit")
    return workloads


def _library(kernels: Mapping[str, Op], target: Target, path: Path) -> None:
    """The kernels that the public functions would compile, by their symbols."""
    with worker.scratch() as scratch:
        emitted = worker.emit((op, target, {}, scratch / symbol) for symbol, op in kernels.items())
        toolchain = backend_of(target).toolchain(target)
        toolchain.link(toolchain.compile_all(emitted), scratch / path.name)
        shutil.copy(scratch / path.name, path)


def adopt(path: Path, logs: Path) -> list[str]:
    """Keep a report's winners as records, and name their workloads."""
    try:
        report = json.loads(path.read_bytes())
        if report["format"] != REPORT_FORMAT:
            raise ValueError(f"its format is {report['format']}")
        wrong = report["failed"] + [name for row in report["workloads"] for name in row["wrong"]]
        if wrong:
            raise ValueError(f"it found wrong results, from {', '.join(wrong)}")
        winners = {}
        for row in report["workloads"]:
            entry = entries.parse(row["entry"])
            default = row["default_and_best"][0]
            best = row["default_and_best"][-1]
            if best["seconds"] < MARGIN * default["seconds"]:
                timed = best["decisions"], best["seconds"], default["seconds"]
                record = records.Record(entry.op, Path(report["target"]).name, *timed, report["hardware"])
                schedule = records.schedule_name(record.workload, record.target)
                version = records.earlier(schedule, report.get("schedule_versions", {}).get(schedule, 1))
                winners[entry.name] = record._replace(version=version)
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"{path} is not a report that can be adopted: {error}") from None
    return [name for name, record in winners.items() if keep(record, logs)]
