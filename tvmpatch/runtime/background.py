"""Work that must never be left half done, as an import or a compilation would be by Ctrl-C or by a fork.

It runs on a thread of its own. Ctrl-C reaches the caller at once while the work goes on, and a fork waits for it.
The caller uses no `Thread`, `Event` or `Future`: a Ctrl-C in their Python code breaks their locks, or is swallowed.
"""

import _thread
import functools
import importlib
import math
import os
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic, Self, TypeVar

Result = TypeVar("Result")

SLICE = 0.05  # A wait lasts so many seconds, as a signal that arrives just before it is noticed only when it ends.

_gate = threading.RLock()  # It is held to begin work, and across a fork.
_working: set["Work[Any]"] = set()
_this_thread = threading.local()


class Work(Generic[Result]):
    """One call of a function, which any threads may wait for. After a Ctrl-C in a method, it can be called again."""

    def __init__(self, function: Callable[..., Result], *arguments: Any) -> None:
        self._untaken = [functools.partial(function, *arguments)]
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._finished = False
        self.error: BaseException | None = None

    def begin(self) -> Self:
        with _gate:
            if self._untaken:
                _working.add(self)
                _thread.start_new_thread(self._run, ())
        return self

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether it has finished by then."""
        end = time.monotonic() + seconds
        while not self._finished:
            left = end - time.monotonic()
            if left <= 0:
                break
            if self._unfinished.acquire(timeout=min(left, SLICE)):
                self._unfinished.release()
        return self._finished

    def result(self) -> Result:
        self.wait()
        if self.error:
            raise self.error
        return self._result

    def _run(self) -> None:
        try:
            function = self._untaken.pop()
        except IndexError:  # It was begun twice.
            return
        _this_thread.is_background = True
        try:
            self._result = function()
        except BaseException as error:
            self.error = error
        self._finished = True
        self._unfinished.release()
        _working.discard(self)


def _before_fork() -> None:
    _gate.acquire()
    for work in list(_working):
        work.begin().wait()


os.register_at_fork(before=_before_fork, after_in_parent=_gate.release, after_in_child=_gate.release)


def run(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function in the background, and wait for its result."""
    if hasattr(_this_thread, "is_background"):
        return function(*arguments)
    return Work(function, *arguments).begin().result()


@functools.cache
def imported(name: str) -> ModuleType:
    """A module that is slow to import, or that loading a bundle must do without."""
    return run(importlib.import_module, name)
