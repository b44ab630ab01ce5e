"""Processes that run candidates, and are replaced when one crashes or hangs."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cloudpickle

from ..jit.worker import Worker


class Workers:
    """A pool of `count` processes, each with a thread here that waits for its answers."""

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count)
        self._lock = threading.Lock()
        self._closed = False
        self._all = [Worker(detached=False) for _ in range(count)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._all:
            self._idle.put(worker)

    def submit(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Call `function` in an idle process. The job fails if it takes longer than `seconds`."""

        def job() -> Any:
            worker = self._idle.get()
            try:
                # The first question waits for the process to start, which must not count against the job.
                worker.ask("os:getpid", cloudpickle.dumps(()))
                return worker.ask("operator:call", cloudpickle.dumps((function, *arguments)), seconds)
            except (ChildProcessError, TimeoutError, RuntimeError):  # A fault on a GPU spoils its process for good.
                with self._lock:
                    if not self._closed:
                        worker.kill()
                        worker.start()
                raise
            finally:
                self._idle.put(worker)

        return self._threads.submit(job)

    def close(self) -> None:
        """Jobs that are under way, and all later ones, fail."""
        with self._lock:
            self._closed = True
            for worker in self._all:
                worker.kill()
