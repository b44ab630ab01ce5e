"""The process that compiles. TVM takes seconds to import and brings PyTorch along, so the caller is spared it."""

import contextlib
import multiprocessing
import multiprocessing.spawn
import os
import pkgutil
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

from .shelter import sheltered

IDLE = 60  # seconds after which it ends, and gives its memory back

# It forks at once, so that a program which waits for all its children does not wait for this one.
MAIN = """
import os, sys
if os.fork():
    os._exit(0)
sys.path[:], sys.modules["torch"] = sys.argv[2:], None
from tvmpatch.runtime.worker import serve
serve(int(sys.argv[1]))
"""

_connections: list[Connection] = []  # to the worker, if there is one
os.register_at_fork(after_in_child=_connections.clear)


def call(function: str, *arguments: Any) -> Any:
    """Run a function that needs TVM, named like "tvmpatch.compiler:build". A process that has the compiler, such as
    the tuner's, runs it itself."""
    if "tvmpatch.compiler" in sys.modules:
        return pkgutil.resolve_name(function)(*arguments)
    return sheltered(_ask, function, arguments)


def _ask(function: str, arguments: tuple[Any, ...]) -> Any:
    for _ in range(len(_connections) + 1):  # one that was idle may have ended
        connection = _connections.pop() if _connections else _start()
        try:
            connection.send((dict(os.environ), function, arguments))
            error, value = connection.recv()
        except (EOFError, OSError):
            continue
        _connections.append(connection)
        if error:
            raise error(value)
        return value
    raise RuntimeError("tvmpatch's compiler process ended with no answer")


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
            environment, function, arguments = connection.recv()
            os.environ.clear()
            os.environ.update(environment)
            try:
                answer = None, pkgutil.resolve_name(function)(*arguments)
            except Exception as error:  # one of TVM's own classes would import it in the caller
                plain = type(error) in (ValueError, TypeError, MemoryError) or isinstance(error, OSError)
                answer = type(error) if plain else RuntimeError, str(error)  # type: ignore[assignment]
            connection.send(answer)
    os._exit(0)
