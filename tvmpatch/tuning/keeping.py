"""Writing a tuning record, in a folder that other tuners may share."""

import json
from pathlib import Path

from ..jit import records
from ..jit.records import Record
from ..runtime.files import locked, write_whole

MARGIN = 0.98  # A winner takes at most this much of its rival's time; anything closer is noise.


def keep(record: Record, logs: Path, beaten: Record | None = None) -> bool:
    """Store `record` unless the stored one is faster. `beaten` was timed beside it, and lost; any other is compared by
    its gain over the default, as times from different runs or batch sizes are not comparable."""
    path = records.path_for(record.workload, record.target, logs)
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path):
        stored = records.read(path)
        if (
            stored
            and stored != beaten
            and (record.version or not stored.version)  # An earlier schedule's gain is over another default.
            and stored.seconds / stored.default_seconds <= record.seconds / record.default_seconds
        ):
            return False
        if stored is None and path.exists():  # It may be a newer tvmpatch's record.
            path.replace(path.with_suffix(f".{path.stat().st_mtime_ns}.skipped"))
        write_whole(path, (json.dumps(record.to_json(), indent=1) + "\n").encode())
    return True
