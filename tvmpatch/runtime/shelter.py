"""Work that must never be left half done, as an import or a first call would be by Ctrl-C or by a fork.

It runs on a thread of its own. Ctrl-C reaches the caller at once while the work goes on, and a fork waits for it.
"""

import functools
import importlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any, TypeVar

Result = TypeVar("Result")

_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Shelter(threading.Thread):
    pass


def sheltered(function: Callable[..., Result], *arguments: Any) -> Result:
    if isinstance(threading.current_thread(), _Shelter):
        return function(*arguments)
    outcome: Future[Result] = Future()

    def work() -> None:
        with _lock:
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

    thread = _Shelter(target=work, name="tvmpatch", daemon=True)
    thread.start()
    outcome.exception()
    thread.join()  # so that a fork that follows finds no other thread
    return outcome.result()


@functools.cache
def imported(name: str) -> ModuleType:
    """A module that is slow to import, or that loading a bundle must do without."""
    return sheltered(importlib.import_module, name)
