"""Measuring on other machines, through TVM's RPC tracker and servers. A candidate travels as a bundle's library."""

import contextlib
import itertools
import re
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import compiler  # noqa: F401  # It imports TVM with care.

# isort: split
import tvm
from tvm import rpc

from ..backends import backend_of
from ..core.targets import Target
from ..measure import contest, data
from ..workloads.entries import Entry
from .candidates import Built, timed

PATIENCE = 4  # A tracker may take so many seconds to answer.
SESSION = 120  # A server gives up on a candidate after so many seconds.


class Remote(NamedTuple):
    """An RPC tracker, and the key under which its servers are registered."""

    host: str
    port: int
    key: str

    @classmethod
    def parse(cls, text: str) -> "Remote":
        match = re.fullmatch(r"(.+):(\d{1,5})/(.+)", text)
        if not match or int(match[2]) > 65535:
            raise ValueError(f"--rpc needs HOST:PORT/KEY, got {text!r}")
        return cls(match[1].strip("[]"), int(match[2]), match[3])

    def servers(self) -> int:
        """How many servers have this key; an error if there are none."""
        try:
            # TVM's own client would retry for a minute, and then wait for ever for an answer.
            with socket.create_connection((self.host, self.port), PATIENCE) as tracker:
                magic = rpc.base.RPC_TRACKER_MAGIC.to_bytes(4, "little")
                tracker.sendall(magic)
                if rpc.base.recvall(tracker, 4) != magic:
                    raise OSError("something else answers there")
                rpc.base.sendjson(tracker, [rpc.base.TrackerCode.SUMMARY])
                keys = [
                    server["key"].removeprefix("server:") for server in rpc.base.recvjson(tracker)[1]["server_info"]
                ]
        except OSError as error:
            raise ConnectionError(f"cannot reach an RPC tracker at {self.host}:{self.port}: {error}") from None
        if self.key not in keys:
            raise ConnectionError(
                f"the tracker at {self.host}:{self.port} has no server with the key {self.key!r}; it has {keys}"
            )
        return keys.count(self.key)

    def measure(self, entry: Entry, target: Target, candidates: Sequence[Built], rounds: int) -> list[float]:
        """Like `candidates.measure`. All the candidates run on one server, and on another if that one stops."""
        for _ in range(2):
            with contextlib.suppress(RuntimeError, OSError):
                return self._measure(entry, target, candidates, rounds)
            time.sleep(0.5)  # This gives the tracker time to notice.
        return self._measure(entry, target, candidates, rounds)

    def _measure(self, entry: Entry, target: Target, candidates: Sequence[Built], rounds: int) -> list[float]:
        self.servers()
        server = _Server(rpc.connect_tracker(self.host, self.port).request(self.key, session_timeout=SESSION), target)
        posed = contest.problem(entry.op)
        expected = [each.reshape(spec.shape) for each, spec in zip(posed.expected, entry.plan.results)]
        posed = posed._replace(inputs=data.arguments(entry, posed.inputs), expected=expected)
        return timed({i: server.entrant(each.library, i) for i, each in enumerate(candidates)}, posed, server, rounds)


class _Server(contest.Machine):
    """One RPC server's memory and clock."""

    def __init__(self, session: Any, target: Target) -> None:
        self.backend = backend_of(target)
        self.session = session
        self.device = session.device(self.backend.name)
        self.clock = lambda call, turn: [call()]  # The server does the timing.

    def put(self, array: np.ndarray) -> Any:
        return tvm.runtime.tensor(array, self.device)

    def fill(self, placed: Any, array: np.ndarray) -> None:
        placed.copyfrom(array)

    def get(self, placed: Any) -> np.ndarray:
        return placed.numpy()

    def entrant(self, library: Path, number: int) -> contest.Entrant:
        name = f"candidate{number}.so"
        self.session.upload(bytearray(library.read_bytes()), name)
        module = self.session.load_module(name)
        timer = module.time_evaluator("run", self.device, number=1, **self.backend.rpc_timer)

        def bound(inputs: Sequence[Any], results: Sequence[Any]) -> Callable[[], Any]:
            # The first call is the one that is checked, and must not add to a result twice.
            calls = itertools.chain([module["run"]], itertools.repeat(lambda *arrays: timer(*arrays).mean))
            return lambda: next(calls)(*inputs, *results)

        return bound
