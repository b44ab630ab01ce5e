"""Processes that run candidates, and are replaced when one crashes or hangs."""

import queue
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tvm.support.popen_pool import PopenWorker


class Workers:
    """TVM's own pool has one time limit for all jobs, and a candidate's depends on its workload."""

    def __init__(self, count: int) -> None:
        options = {"initializer": _find_modules, "initargs": (sys.path,), "stderr": subprocess.DEVNULL}
        self._all = [PopenWorker(**options) for _ in range(count)]
        self._idle: queue.LifoQueue[PopenWorker] = queue.LifoQueue()
        self._threads, self._closed = ThreadPoolExecutor(count), False
        for worker in self._all:
            self._idle.put(worker)

    def submit(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        def job() -> Any:
            worker = self._idle.get()
            try:
                if self._closed:
                    raise ChildProcessError("the workers have been stopped")
                worker.send(function, arguments, timeout=seconds)
                return worker.recv()
            except RuntimeError:  # a fault on a GPU spoils its process for good
                worker.kill()
                raise
            finally:
                self._idle.put(worker)

        return self._threads.submit(job)

    def close(self) -> None:
        self._closed = True
        for worker in self._all:
            if process := worker._proc:
                process.kill()  # `PopenWorker.kill` would wait for the pipe that a job is reading
        taken = [self._idle.get() for _ in self._all]
        for worker in taken:
            worker.kill()
            self._idle.put(worker)


def _find_modules(path: list[str]) -> None:
    """An operator may be defined outside tvmpatch."""
    sys.path[:] = path
