"""`TVMPATCH_RECORD=calls.json`: a running program writes its calls, and how often it made them, as a workload file."""

import atexit
import collections
import itertools
import json
import os
import threading
import time
import warnings
from pathlib import Path
from typing import Any

from .. import jit
from ..core import plan
from ..core.op import Op
from ..runtime.files import locked, write_whole
from . import entries
from .naming import Calls

COUNTS = ("name", "calls", "program_seconds")  # These keys do not describe the call.


def start_if_asked() -> None:
    path = os.environ.get("TVMPATCH_RECORD")
    if path:
        recorder = Recorder(Path(path).expanduser().absolute())
        plan.observers.append(recorder.calls.add)
        jit.observers.append(recorder.ran)
        os.register_at_fork(after_in_child=recorder.reset)
        atexit.register(recorder.save)


class Recorder:
    """Counts kernels as they run, which also sees gradients, compiled graphs and loaded programs. An entry names the
    planned call that provably gives its kernel, or else holds the kernel's own fields."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.calls = Calls()
        self.fields: dict[Op, dict[str, Any]] = {}
        self.in_blocks: set[Op] = set()  # The entry of a block stands for these kernels too.
        self.reset()

    def reset(self) -> None:
        self.counts: collections.Counter[Op] = collections.Counter()
        self.lock = threading.RLock()
        self.last = 0.0
        self.seconds = 0.0  # The program has run so long since its first call, without its waits for kernels.

    def ran(self, op: Op) -> None:
        op = op.without_constants
        now = time.monotonic() - jit.waited
        with self.lock:
            self.seconds += max(now - (self.last or now), 0)
            self.last = now
            self.counts[op] += 1
            new = op not in self.fields
            if new:
                self.fields[op], others = self.calls.block(op) or (self.calls.fields(op), [])
                self.in_blocks.update(others)
            if new or self.counts[op] >= 1000:  # A program that is killed, or a worker, skips atexit.
                self.save()

    def save(self) -> None:
        """Add the counts to the file, which other processes may be adding to."""
        with self.lock:
            counts, seconds = self.counts, self.seconds
            self.counts = collections.Counter()
            self.seconds = 0
            try:
                if counts:
                    with locked(self.path):
                        self._merge(counts, seconds)
            except (OSError, ValueError) as error:
                warnings.warn(f"tvmpatch: cannot record calls in {self.path}: {error}", stacklevel=1)

    def _merge(self, counts: collections.Counter[Op], seconds: float) -> None:
        listed = json.loads(self.path.read_bytes() or "[]") if self.path.exists() else []
        if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
            raise ValueError("it is not a workload file")
        # A block prepares its features before its first lookup tells what they are for.
        prepared = [self.fields[op] for op in self.in_blocks if op in self.fields]
        seconds += sum(entry.get("program_seconds", 0) for entry in listed if _call_of(entry) in prepared)
        listed = [entry for entry in listed if _call_of(entry) not in prepared]
        for op, count in counts.items():
            if op in self.in_blocks:
                continue
            fields = self.fields[op]
            entry = _find(listed, fields)
            if entry is None:
                entry = {"name": _new_name(listed, fields, op), **fields}
                listed.append(entry)
            entry["calls"] = entry.get("calls", 0) + count
        if listed:
            listed[0]["program_seconds"] = round(listed[0].get("program_seconds", 0) + seconds, 6)
        write_whole(self.path, ("[\n" + ",\n".join(f" {json.dumps(each)}" for each in listed) + "\n]\n").encode())


def _find(listed: list[dict[str, Any]], fields: dict[str, Any]) -> dict[str, Any] | None:
    return next((entry for entry in listed if _call_of(entry) == fields), None)


def _call_of(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key not in COUNTS}


def _new_name(listed: list[dict[str, Any]], fields: dict[str, Any], op: Op) -> str:
    """A gradient is named after its forward call."""
    stem = op.name if fields["op"] == entries.KERNEL else fields["op"]
    taken = {each.get("name") for each in listed}
    suffix = f"-grad{fields['grad']}" if "grad" in fields else ""
    forward = _find(listed, {key: value for key, value in fields.items() if key != "grad"})
    stems = itertools.chain([forward.get("name")] if forward else [], (f"{stem}-{i}" for i in itertools.count(1)))
    names = (f"{each}{suffix}" for each in stems)
    return next(name for name in names if name not in taken)
