"""Writing a bundle."""

import os
import platform
import shutil
import signal
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import jit
from ..backends.cpu.processors import X86_LEVELS
from ..core.targets import Target
from ..jit import records, worker
from ..runtime.files import locked_folder
from ..workloads import entries
from ..workloads.entries import Entry
from . import dispatch, interface
from .bundle import MANIFEST, Choices, digest, read_manifest
from .selection import deployable


def export(
    workloads: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    directory: str | os.PathLike[str],
    target: str | None = None,
    *,
    name: str | None = None,
    dynamic: bool = False,
) -> Path:
    """Write a bundle of a workload file, or of a list of its entries, into `directory`.

    Without `target`, an x86-64 bundle runs on any such processor. `name`, by default the directory's, is part of the
    bundle's file names and C names. With `dynamic`, each kernel serves any batch and image size.
    """
    if isinstance(workloads, str | os.PathLike):
        listed = entries.read(workloads)
    else:
        listed = entries.parse_all(workloads, "export")
    return export_entries(deployable(listed, dynamic), Path(directory), target, name)


def export_entries(listed: Sequence[Entry], directory: Path, target: str | None, name: str | None) -> Path:
    portable = target is None and platform.machine() == "x86_64"
    targets = X86_LEVELS if portable else (worker.call("tvmpatch.compiler:parse_target", target or "cpu"),)
    choices = [[jit.decisions_for(e.kernel, t, records.find(e.kernel, t)) for t in targets] for e in listed]
    write(listed, choices, targets, directory, directory.resolve().name if name is None else name)
    return directory


def write(
    listed: Sequence[Entry],
    choices: Sequence[Choices],
    targets: Sequence[Target],
    directory: Path,
    name: str,
    served: bool = False,
) -> None:
    """Compile the entries for each target, and replace the bundle of that `name` in `directory`."""
    if not listed:
        raise ValueError("there are no workloads to export")
    prefix = f"tvmpatch_{interface.identifier(name)}"
    _old_files(directory, prefix)  # This fails before the slow part.
    with worker.scratch() as scratch:
        # The baseline goes first: each object has its own copy of TVM's float16 helpers; the linker keeps the first.
        calls = [
            (entry.kernel, target, decisions[level], scratch / dispatch.kernel_symbol(i, level))
            for level, target in reversed(list(enumerate(targets)))
            for i, (entry, decisions) in enumerate(zip(listed, choices))
        ]
        arguments = listed, choices, targets, worker.emit(calls), scratch, prefix, served
        files = worker.call("tvmpatch.deploy.building:build", *arguments)
        directory.mkdir(parents=True, exist_ok=True)
        with locked_folder(directory):
            _install(files, directory, _old_files(directory, prefix))


def _old_files(directory: Path, prefix: str) -> dict[str, str]:
    """The files of the bundle that is being replaced, with their checksums."""
    if not (directory / MANIFEST).exists():
        return {}
    manifest = read_manifest(directory)
    other = str(manifest.get("prefix"))
    if other != prefix:
        raise ValueError(
            f"{directory} holds the bundle {other.removeprefix('tvmpatch_')!r}, and a folder holds one bundle: "
            "export into another folder, or give that name to replace it"
        )
    return manifest["files"]


def _install(files: Sequence[Path], directory: Path, old: dict[str, str]) -> None:
    """Everything is built and copied first. What is left is a few renames, undone if one fails."""
    names = [file.name for file in files]
    foreign = [name for name in names[:-1] if name not in old and os.path.lexists(directory / name)]
    if foreign:
        raise ValueError(f"{directory / foreign[0]} is not part of a bundle, and export will not replace it")
    stale = [directory / name for name in old if name not in names]
    with tempfile.TemporaryDirectory(prefix=".export-", dir=directory) as scratch:
        for file in files:
            shutil.copy(file, scratch)
            if (directory / file.name).exists():
                shutil.copy2(directory / file.name, Path(scratch, f"{file.name}.old"))
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
        try:
            for name in names:
                os.replace(Path(scratch, name), directory / name)
        except BaseException:
            for name in (name for name in names if not Path(scratch, name).exists()):
                backup = Path(scratch, f"{name}.old")
                backup.rename(directory / name) if backup.exists() else (directory / name).unlink()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
    for file in stale:
        if file.is_file() and digest(file) == old[file.name]:
            file.unlink()
