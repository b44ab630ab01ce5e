"""The disk cache of compiled kernels. It is only ever a shortcut: a call works without it."""

import contextlib
import fnmatch
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from .files import own_folder, write_whole
from .library import Library

LIMIT = 256 * 2**20  # Beyond so many bytes, the least recently used libraries go.
LIBRARY, PART = ("[0-9a-f]" * 32 + ending for ending in (".so", ".*.part"))
CHECKSUM_BYTES = 32
COMPILER = "kernels-compiler"  # This folder lies beside that of the kernels.


def folder() -> Path:
    return own_folder("TVMPATCH_CACHE_DIR", lambda folders: folders.user_cache_path("tvmpatch")).absolute() / "kernels"


def compilers_folder() -> Path | None:
    """The folder for what a compiler keeps between runs and links into kernels, or None if the cache cannot be
    written."""
    with contextlib.suppress(OSError):
        path = folder().with_name(COMPILER)
        _make_private(path)
        return path if os.access(path, os.W_OK) else None
    return None


def libraries() -> list[Path]:
    return sorted(map(Path, _files(LIBRARY)))


def clear() -> int:
    found = libraries()
    for path in [*found, *map(Path, _files(PART))]:
        path.unlink(missing_ok=True)
    shutil.rmtree(folder().with_name(COMPILER), ignore_errors=True)
    return len(found)


@functools.cache
def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("tvmpatch", "apache-tvm", "apache-tvm-ffi")}


@functools.cache
def source_digest() -> str:
    """A digest of all the source that shapes a kernel. The schedules are found by import, as an editable install moves
    them."""
    package = Path(__file__).parents[1]
    schedules = importlib.util.find_spec("tvmpatch.schedules")
    assert schedules is not None and schedules.origin is not None
    roots = [
        *(package / name for name in ("core", "ops", "lowering", "backends", "compiler", "runtime")),
        Path(schedules.origin).parent,
    ]
    files = [file for root in roots for file in sorted(root.rglob("*")) if file.suffix in (".py", ".c", ".h")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def fetch(description: str, build: Callable[[Path], Path]) -> Library:
    """The library that `description` stands for. If it is not stored, `build` makes it in the folder it is given."""
    with contextlib.suppress(OSError):
        if holds(description):
            return Library(_path_for(description))
    with tempfile.TemporaryDirectory(prefix="tvmpatch-") as scratch:
        built = build(Path(scratch))
        with contextlib.suppress(OSError):
            path = _path_for(description)
            _publish(built.read_bytes(), path)
            return Library(path)
        return Library(built)


def fill(description: str, build: Callable[[Path], Path]) -> None:
    """Store a library without loading it. Here a cache that cannot be written is an error."""
    path = _path_for(description)
    if not _holds(path):
        with tempfile.TemporaryDirectory(prefix="tvmpatch-") as scratch:
            _publish(build(Path(scratch)).read_bytes(), path)


def holds(description: str) -> bool:
    with contextlib.suppress(OSError):
        return _holds(_path_for(description))
    return False


def _path_for(description: str) -> Path:
    return folder() / f"{hashlib.sha256(f'{description} {versions()} {source_digest()}'.encode()).hexdigest()[:32]}.so"


def _holds(path: Path) -> bool:
    if not (path.exists() and _is_private(path.parent) and _is_private(path) and _is_whole(path.read_bytes())):
        return False
    with contextlib.suppress(OSError):
        os.utime(path)
    return True


def _is_private(path: Path) -> bool:
    """Code that someone else could have written is never loaded."""
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _make_private(path: Path) -> None:
    """Make one of the cache's folders."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(path):
        raise PermissionError(path)


def _is_whole(content: bytes) -> bool:
    return hashlib.sha256(content[:-CHECKSUM_BYTES]).digest() == content[-CHECKSUM_BYTES:]


def _publish(content: bytes, path: Path) -> None:
    """The checksum follows the library, where the loader ignores it, so one rename publishes both."""
    _make_private(path.parent)
    _evict(LIMIT - len(content))
    write_whole(path, content + hashlib.sha256(content).digest(), 0o600)


def _evict(room: int) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another process is at it too.
        for part in _files(PART):
            if part.stat().st_mtime < time.time() - 3600:  # Its writer was killed.
                os.unlink(part)
        for library in sorted(_files(LIBRARY), key=lambda each: -each.stat().st_mtime):
            room = room - library.stat().st_size
            if room < 0:
                os.unlink(library)


def _files(pattern: str) -> list[os.DirEntry[str]]:
    """The cache's files that match. They are not `Path`s, as there are thousands, and each new kernel has them
    counted."""
    found = {entry.name: entry for entry in os.scandir(folder())} if folder().is_dir() else {}
    return [found[name] for name in fnmatch.filter(found, pattern)]
