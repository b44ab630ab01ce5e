"""`TVMPATCH_RECORD=calls.json`: a running program writes its calls, and how often it made them, as a workload file."""

import atexit
import collections
import contextlib
import itertools
import json
import math
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import jit
from ..core.workload import Workload
from ..runtime.files import locked, write_whole
from . import entries, plan


def start_if_asked() -> None:
    if path := os.environ.get("TVMPATCH_RECORD"):
        recorder = Recorder(Path(path).expanduser().absolute())
        plan.observers.append(recorder.planned)
        jit.observers.append(recorder.ran)
        os.register_at_fork(after_in_child=recorder.reset)
        atexit.register(recorder.save)


class Recorder:
    """Counts kernels as they run, which also sees gradients and compiled graphs, and names each by a planned call."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.origins: dict[str, dict[str, Any]] = {}
        self.fields: dict[Workload, dict[str, Any] | None] = {}
        self.reset()

    def reset(self) -> None:
        self.counts: collections.Counter[Workload] = collections.Counter()
        self.lock = threading.RLock()

    def planned(self, planner: str, options: dict[str, Any], w: Workload) -> None:
        if planner == "correlation_gradient":
            planner, options = "correlation", options["options"]
        origin: dict[str, Any] = {"op": next(name for name, each in entries.PLANNER_OF.items() if each == planner)}
        origin |= {key: _plain(value) for key, value in options.items() if key not in entries.ADJOINTS.get(planner, ())}
        if planner == "combine":
            origin |= {"kernel_size": list(w.along("k").values()), "weights": w.weights}
        if planner == "aggregate":
            origin["groups"] = _plain(w.groups)
        constants = {key: origin[key] is None for key in ("pad_value", "fill") if key in origin}
        self.origins.setdefault(json.dumps(origin | constants), origin)  # one kernel serves all their values

    def ran(self, w: Workload) -> None:
        w = _without_constants(w)
        with self.lock:
            self.counts[w] += 1
            if new := w not in self.fields:
                self.fields[w] = next(self._descriptions(w), None)
            if new or self.counts[w] >= 1000:  # a program that is killed, or a worker, skips atexit
                self.save()

    def _descriptions(self, w: Workload) -> Iterator[dict[str, Any]]:
        image = {"shape": list(w.image.values())} | ({} if w.dtype == "float32" else {"dtype": w.dtype})
        for grad, origin in itertools.product(({}, {"grad": 0}, {"grad": 1}), reversed(list(self.origins.values()))):
            fields = {"op": origin["op"], **image, **origin, **grad}
            with contextlib.suppress(TypeError, ValueError):
                if _without_constants(entries.parse({"name": "call", **fields}).workload) == w:
                    yield fields

    def save(self) -> None:
        """Add the counts to the file, which other processes may be adding to."""
        with self.lock:
            counts, self.counts = self.counts, collections.Counter()
            try:
                if counts:
                    with locked(self.path):
                        self._merge(counts)
            except (OSError, ValueError) as error:
                warnings.warn(f"tvmpatch: cannot record calls in {self.path}: {error}", stacklevel=1)

    def _merge(self, counts: collections.Counter[Workload]) -> None:
        listed = json.loads(self.path.read_bytes() or "[]") if self.path.exists() else []
        if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
            raise ValueError("it is not a workload file")
        for w, count in counts.items():
            if (fields := self.fields[w]) is None:
                continue
            same = (each for each in listed if {k: v for k, v in each.items() if k not in ("name", "calls")} == fields)
            if (entry := next(same, None)) is None:
                taken = {each.get("name") for each in listed}
                names = (f"{fields['op']}{'-grad' * ('grad' in fields)}-{i}" for i in itertools.count(1))
                listed.append(entry := {"name": next(name for name in names if name not in taken), **fields})
            entry["calls"] = entry.get("calls", 0) + count
        write_whole(self.path, ("[\n" + ",\n".join(f" {json.dumps(each)}" for each in listed) + "\n]\n").encode())


def _without_constants(w: Workload) -> Workload:
    return w.exact._replace(batch=w.batch)


def _plain(value: Any) -> Any:
    """An argument as a workload file has it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, range):
        return [value.start, value.stop, value.step]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str | int | None):
        return value
    if hasattr(value, "__index__"):
        return int(value)
    return float(value) if not isinstance(value, complex) and math.isfinite(value) else str(value)
