"""The processes that compile. TVM takes seconds to import and brings PyTorch along, so callers are spared it.

Nor does a command schedule in its own process: Z3, which TVM asks for proofs, swallows a Ctrl-C during one.
"""

import atexit
import contextlib
import multiprocessing
import multiprocessing.spawn
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .shelter import Work, sheltered

MOST = min(len(os.sched_getaffinity(0)), 8)  # at a time
IDLE = 60  # seconds after which one ends, and gives its memory back

# Each forks at once, so that a program which waits for all its children does not wait for this one.
MAIN = """
import os, sys
if os.fork():
    os._exit(0)
sys.path[:], sys.modules["torch"] = sys.argv[2:], None
import tvmpatch.compiler
del sys.modules["torch"]  # TVM has done without it, but an operator's own module may need it
from tvmpatch.runtime.worker import serve
serve(int(sys.argv[1]))
"""

_idle: list[Connection] = []
_turns = threading.Semaphore(MOST)
_here = threading.RLock()  # TVM is not made for threads
os.register_at_fork(after_in_child=_idle.clear)
atexit.register(_here.acquire)  # Python would end a thread in the midst of TVM's C++


def call(function: str, *arguments: Any) -> Any:
    """Run a function that needs TVM, named like "tvmpatch.compiler:build". A process that has the compiler runs it
    itself."""
    return sheltered(_run, function, arguments)


def each(function: str, calls: Iterable[tuple[Any, ...]]) -> list[Any]:
    """`call` with each of these arguments, on all cores. Only a few wait their turn, so that Ctrl-C leaves the rest."""
    begun: list[Work[Any]] = []
    for arguments in calls:
        if len(begun) >= 4 * MOST:
            begun[-4 * MOST].result()
        begun.append(Work(_run, function, arguments).begin())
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
    request = dict(os.environ), [*map(os.path.abspath, sys.path)], function, pickle.dumps(arguments)
    with _turns:
        for connection in _connections():
            with contextlib.suppress(EOFError, OSError):
                connection.send(request)
                error, value = connection.recv()
                break
        else:
            raise RuntimeError("tvmpatch's compiler process ended with no answer")
        _idle.append(connection)
    if error:
        raise error(value)
    return value


def _connections() -> Iterator[Connection]:
    """To the idle workers, which may have ended since, and then to a new one."""
    with contextlib.suppress(IndexError):
        while True:
            yield _idle.pop()
    yield _start()


def _start() -> Connection:
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        arguments = str(theirs.fileno()), *map(os.path.abspath, sys.path)
        subprocess.run(
            [multiprocessing.spawn.get_executable(), "-P", "-c", MAIN, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # out of Ctrl-C's reach
        )
    return ours


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):  # the caller has gone
        while connection.poll(IDLE):
            environment, sys.path[:], function, arguments = connection.recv()
            os.environ.clear()
            os.environ.update(environment)
            try:
                answer = None, pkgutil.resolve_name(function)(*pickle.loads(arguments))
            except Exception as error:  # one of TVM's own classes would import it in the caller
                plain = type(error) in (ValueError, TypeError, MemoryError) or isinstance(error, OSError)
                answer = type(error) if plain else RuntimeError, str(error)  # type: ignore[assignment]
            connection.send(answer)
    os._exit(0)
