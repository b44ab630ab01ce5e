"""Tuning records: small JSON files that say which decisions were fastest for a workload on an instruction set."""

import contextlib
import functools
import hashlib
import importlib.resources
import json
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ..backends import backend_of
from ..core.op import Op
from ..core.targets import Target
from ..runtime.files import own_folder

FORMAT = 1
# A schedule's version is 1 until it drops a choice for some kernels. An earlier version's record keeps the others.
SCHEDULE_VERSIONS = {
    **{f"cpu/{name}": 2 for name in ("extract", "cost_volume", "attention", "attention_gradients")},
    "cpu/combine": 3,
    **{f"cuda/{name}": 2 for name in ("extract", "cut", "combine", "cost_volume", "aggregate", "lookup", "sample")},
    "cuda/attention": 3,
    "cuda/attention_gradients": 3,
}
NEARBY = 2  # A record guides shapes whose every size is within this factor of its own.


class Record(NamedTuple):
    """The fastest decisions that tuning found for one workload and target."""

    workload: Op  # It has the batch size that was timed. The record serves them all.
    target: str
    decisions: dict[str, Any]
    seconds: float
    default_seconds: float
    hardware: str
    path: Path | None = None
    version: int | None = None  # This is its schedule's version, if that is an earlier one.

    def to_json(self) -> dict[str, Any]:
        name = schedule_name(self.workload, self.target)
        fields = {**self._asdict(), "workload": self.workload.to_json()}
        del fields["path"], fields["version"]
        version = self.version or SCHEDULE_VERSIONS.get(name, 1)
        return {"format": FORMAT, "schedule": name, "schedule_version": version, **fields}


def schedule_name(workload: Op, target: str) -> str:
    return f"{backend_of(target).name}/{workload.name}"


def earlier(schedule: str, version: int) -> int | None:
    """The `Record.version` for a stored version of a schedule."""
    latest = SCHEDULE_VERSIONS.get(schedule, 1)
    if version not in range(1, latest + 1):
        raise ValueError(f"it is for version {version} of the schedule {schedule}")
    return version if version < latest else None


def user_folder() -> Path:
    return own_folder("TVMPATCH_LOGS", lambda folders: folders.user_data_path("tvmpatch") / "tuning_logs")


def shipped_folder() -> Path:
    return Path(str(importlib.resources.files("tvmpatch.tuning_logs")))


def path_for(workload: Op, target: str, logs: Path) -> Path:
    """The file of the kernel's record: the one that holds it, or else a new name."""
    stored = (read(path) for path in sorted((logs / target).glob(f"{workload.name}-*.json")))
    holding = (record.path for record in stored if record and record.workload.exact == workload.exact)
    digest = hashlib.sha256(workload.exact.key.encode()).hexdigest()
    return next(holding, None) or logs / target / f"{workload.name}-{digest[:16]}.json"


def read(path: Path) -> Record | None:
    """The record in a file. If the file cannot be used, this warns once and gives None."""
    try:
        status = path.stat()
    except OSError:
        return None
    return _read(path, status.st_ino, status.st_mtime_ns)


@functools.cache
def _read(path: Path, *state: int) -> Record | None:
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] != FORMAT:
            raise ValueError(f"its format is {fields['format']}, and this tvmpatch reads {FORMAT}")
        version = earlier(fields["schedule"], fields["schedule_version"])
        workload = Op.from_json(fields["workload"])
        workload = workload.with_dims(map(int, workload.dims))
        times = float(fields["seconds"]), float(fields["default_seconds"])
        decisions = dict(fields["decisions"])
        hardware = str(fields["hardware"])
        return Record(workload, str(fields["target"]), decisions, *times, hardware, path, version)
    except (OSError, ValueError, TypeError, KeyError) as error:
        skip(path, f"it lacks {error}" if isinstance(error, KeyError) else str(error))
        return None


@functools.cache
def skip(path: Path | None, reason: str) -> None:
    warnings.warn(f"tvmpatch: skipping the tuning record {path}: {reason}", stacklevel=1)


def in_use(target: Target, logs: Path | None = None, op: str = "*") -> list[Record]:
    """The user's records, then the shipped ones."""
    folders = [shipped_folder()]
    with contextlib.suppress(FileNotFoundError):  # A user with no home folder has no records.
        folders.insert(0, logs or user_folder())
    found = (read(path) for folder in folders for path in sorted((folder / target.name).glob(f"{op}-*.json")))
    return [record for record in found if record is not None]


def find(workload: Op, target: Target, logs: Path | None = None) -> Record | None:
    """The record for `workload`, or else that of the nearest shape."""
    family = [record for record in in_use(target, logs, workload.name) if record.workload.family == workload.family]
    nearest = min(
        family, key=lambda record: (not is_exact(record, workload), _distance(record, workload)), default=None
    )
    return nearest if nearest and (is_exact(nearest, workload) or _distance(nearest, workload) <= NEARBY) else None


def is_exact(record: Record, workload: Op) -> bool:
    return record.workload.exact == workload.exact


def _distance(record: Record, workload: Op) -> float:
    pairs = zip(record.workload.extents, workload.extents)
    return max(max(a / b, b / a) if a and b else math.inf for a, b in pairs)
