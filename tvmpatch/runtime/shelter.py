"""Work that must never be left half done, as an import or a compilation would be by Ctrl-C or by a fork.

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

_gate = threading.RLock()  # held to start a shelter, and across a fork
_working: set["_Shelter"] = set()


class _Shelter(threading.Thread):
    pass


def _before_fork() -> None:
    _gate.acquire()
    for thread in [*_working]:
        if thread.is_alive():
            thread.join()
    _working.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_gate.release, after_in_child=_gate.release)


def begin(outcome: Future[Result], function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Start to fulfil `outcome`, unless that is under way. After a Ctrl-C in here, it is safe to call again."""

    def work() -> None:
        if vars(outcome).setdefault("taken_by", thread) is thread:
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

    if "taken_by" not in vars(outcome):
        thread = _Shelter(target=work, name="tvmpatch", daemon=True)
        with _gate:
            _working.difference_update([each for each in _working if not each.is_alive()])
            _working.add(thread)
            thread.start()
    return outcome


def sheltered(function: Callable[..., Result], *arguments: Any) -> Result:
    if isinstance(threading.current_thread(), _Shelter):
        return function(*arguments)
    return begin(Future(), function, *arguments).result()


@functools.cache
def imported(name: str) -> ModuleType:
    """A module that is slow to import, or that loading a bundle must do without."""
    return sheltered(importlib.import_module, name)
