"""Every measurement, appended as it is made, so that a later run carries on from it. These are working files."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from ..core.op import Op
from ..core.targets import Target
from ..jit import records
from ..runtime.files import locked

Decisions = dict[str, Any]


class Trial(NamedTuple):
    decisions: Decisions
    # This is its time over the default's beside it, which cancels a busy spell. None means that it failed.
    ratio: float | None
    error: str | None = None


class History:
    def __init__(self, workload: Op, target: Target, hardware: str, logs: Path) -> None:
        version = records.SCHEDULE_VERSIONS.get(records.schedule_name(workload, target.name), 1)
        digest = hashlib.sha256(f"{workload.key} {target} {hardware} {version}".encode()).hexdigest()[:16]
        self.path = logs / target.name / "trials" / f"{workload.name}-{digest}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def read(self) -> list[Trial]:
        trials = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else []:
            with contextlib.suppress(ValueError, TypeError):  # Its writer was killed.
                trials.append(Trial(**json.loads(line)))
        return trials

    def add(self, trial: Trial) -> None:
        with locked(self.path), self.path.open("a") as file:
            file.write("\n" + json.dumps(trial._asdict()))
