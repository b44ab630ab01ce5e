"""Writing files that other processes may be reading or writing."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .background import imported


def own_folder(variable: str, usual: Callable[[Any], Path]) -> Path:
    """The folder that an environment variable names, or else the `usual` one, given the module `platformdirs`."""
    try:
        return Path(os.environ.get(variable) or usual(imported("platformdirs"))).expanduser()
    except RuntimeError:  # This happens in a container that runs under a bare user number.
        raise FileNotFoundError(f"this user has no home folder, so name a folder in {variable}") from None


def write_whole(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A reader sees the old file or the new one, even if the writer is killed."""
    part = path.with_name(f"{path.stem}.{secrets.token_hex(6)}.part")
    try:
        with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
        os.replace(part, path)
    finally:
        part.unlink(missing_ok=True)


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """This leaves no file behind."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems lock only files.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # A forked child may hold the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def locked(path: Path) -> contextlib.AbstractContextManager[Any]:
    return imported("filelock").FileLock(path.with_name(f".{path.name}.lock"))
