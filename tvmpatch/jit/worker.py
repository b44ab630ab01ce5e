"""The processes that compile. TVM takes seconds to import and brings PyTorch along, so callers are spared it.

Nor does a command schedule in its own process: Z3, which TVM asks for proofs, swallows a Ctrl-C during one.
"""

import atexit
import contextlib
import fcntl
import functools
import multiprocessing
import multiprocessing.spawn
import os
import pickle
import pkgutil
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..runtime import background
from ..runtime.background import Work

MOST = min(len(os.sched_getaffinity(0)), 8)  # So many workers run at a time.
IDLE = 60  # After so many idle seconds a worker ends, and gives its memory back.
PLAIN = ValueError, TypeError, MemoryError, ArithmeticError  # These errors keep their types on the way to the caller.

MAIN = """
import os, sys
descriptor, detached, *sys.path[:] = sys.argv[1:]
if detached and os.fork():
    os._exit(0)
sys.modules["torch"] = None
import tvmpatch.compiler
del sys.modules["torch"]  # TVM has done without it, but an operator's own module may need it
from tvmpatch.jit.worker import serve
serve(int(descriptor), bool(detached))
"""


class Worker:
    """One compiling process. A `detached` one ends by itself, and is no child for a program to wait for. Any other is
    its owner's to kill."""

    def __init__(self, detached: bool) -> None:
        self._detached = detached
        self.start()

    def start(self) -> None:
        ours, theirs = (_descriptor_of(end) for end in multiprocessing.Pipe())
        self._connection = Connection(ours)
        self.ended = False
        self._has_answered = False
        # Its standard error goes to a file. A `Connection` only closes that when it is dropped, with no warning.
        self._errors = Connection(_descriptor_of(tempfile.TemporaryFile()))  # noqa: SIM115
        with Connection(theirs):
            arguments = str(theirs), "detached" if self._detached else "", *_search_path()
            self._process = subprocess.Popen(
                [multiprocessing.spawn.get_executable(), "-P", "-X", "faulthandler", "-c", MAIN, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors.fileno(),
                pass_fds=[theirs],
                cwd=_working_directory(),
                start_new_session=True,  # That is out of Ctrl-C's reach.
            )
        if self._detached:
            self._process.wait()

    def ask(self, function: str, pickled_arguments: bytes, seconds: float | None = None) -> Any:
        request = dict(os.environ), _search_path(), function, pickled_arguments
        earlier_errors = os.fstat(self._errors.fileno()).st_size if self._has_answered else 0
        try:
            self._connection.send(request)
            error, value = self._connection.recv() if self._connection.poll(seconds) else (TimeoutError, "no answer")
        except (EOFError, OSError):
            self.ended = True
            last_words = os.pread(self._errors.fileno(), 2**20, earlier_errors).decode(errors="replace").strip()
            raise ChildProcessError(last_words or "it left no message, as when it is killed for memory") from None
        self._has_answered = True
        if error:
            raise error(value)
        return value

    def kill(self) -> None:
        """Kill the worker, and the compilers that it has started."""
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def _descriptor_of(file: Any) -> int:
    """Close the file, and give a copy of its descriptor. That is above 2, as a program may have closed its standard
    streams, and those numbers mean something else to a new process."""
    with file:
        return fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted.
        return "/"


def _search_path() -> list[str]:
    """The caller's `sys.path`, but first the folders that Python's library and our packages came from. The caller may
    have put one with its own `logging.py` before them, after it had imported the real one."""
    library = os.path.dirname(os.__file__)
    packages = {str(Path(str(sys.modules[name].__file__)).parents[1]) for name in ("tvmpatch", "numpy")}
    folders = []
    for entry in sys.path:
        with contextlib.suppress(FileNotFoundError):  # It may be relative to a working directory that was deleted.
            folders.append(os.path.abspath(entry))
    own = library, os.path.join(library, "lib-dynload")
    return sorted(folders, key=lambda folder: (folder not in own, folder not in packages))


_idle: list[Worker] = []
_turns = threading.Semaphore(MOST)
_here = threading.RLock()  # TVM is not made for threads.
os.register_at_fork(after_in_child=_idle.clear)
atexit.register(_here.acquire)  # Python would end a thread in the midst of TVM's C++.


def call(function: str, *arguments: Any) -> Any:
    """Run a function that needs TVM, named like "tvmpatch.compiler:build". A process that has the compiler runs it
    itself."""
    return background.run(_run, function, arguments)


def each(function: str, calls: Iterable[tuple[Any, ...]]) -> list[Any]:
    """`call` with each of these arguments, on all cores."""
    return together(functools.partial(call, function), calls)


def emit(calls: Iterable[tuple[Any, ...]]) -> list[Path]:
    """The files that `tvmpatch.compiler.emit` writes for all of these."""
    return [file for files in each("tvmpatch.compiler:emit", calls) for file in files]


def together(function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Call a function that uses the workers with each of these arguments. Only a few calls wait their turn, so that
    Ctrl-C leaves the rest."""
    begun: list[Work[Any]] = []
    for arguments in calls:
        if len(begun) >= 4 * MOST:
            begun[-4 * MOST].result()
        begun.append(Work(function, *arguments).begin())
    return [work.result() for work in begun]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder for workers' files. After an error or a Ctrl-C, they may still be writing there."""
    with tempfile.TemporaryDirectory(prefix="tvmpatch-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _run(function: str, arguments: tuple[Any, ...]) -> Any:
    if "tvmpatch.compiler" not in sys.modules:
        return _ask(function, arguments)
    with _here:
        return pkgutil.resolve_name(function)(*arguments)


def _ask(function: str, arguments: tuple[Any, ...]) -> Any:
    with _turns:
        for worker in _workers():
            try:
                return worker.ask(function, pickle.dumps(arguments))
            except ChildProcessError as error:
                if not worker.ended:  # The function raised it.
                    raise
                reason = error
            finally:
                if not worker.ended:
                    _idle.append(worker)
    raise RuntimeError(f"tvmpatch's compiler process ended with no answer: {reason}")


def _workers() -> Iterator[Worker]:
    """The idle workers, which may have ended since, and then a new one."""
    with contextlib.suppress(IndexError):
        while True:
            yield _idle.pop()
    yield Worker(detached=True)


def serve(descriptor: int, detached: bool) -> None:
    """A worker's main loop: answer calls until the caller goes, or until a detached worker has long been idle."""
    connection = Connection(descriptor)
    threading.Thread(target=_end_with_the_caller, args=[descriptor], daemon=True).start()
    with contextlib.suppress(EOFError, OSError):  # The caller has gone.
        while connection.poll(IDLE if detached else None):
            environment, sys.path[:], function, arguments = connection.recv()
            os.environ.clear()
            os.environ.update(environment)
            try:
                answer = None, pkgutil.resolve_name(function)(*pickle.loads(arguments))
            except Exception as error:  # One of TVM's own classes would import it in the caller.
                plain = type(error) in PLAIN or isinstance(error, OSError)
                answer = type(error) if plain else RuntimeError, str(error)  # type: ignore[assignment]
            connection.send(answer)
    os._exit(0)


def _end_with_the_caller(descriptor: int) -> None:
    """Without this, a candidate that hangs would outlive a tuner that was killed."""
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLHUP)
    hang_up.poll()
    os.killpg(0, signal.SIGKILL)
