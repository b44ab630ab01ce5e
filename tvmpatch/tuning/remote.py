"""Measuring on other machines, through TVM's RPC tracker and servers. A candidate travels as a bundle's library."""

import contextlib
import functools
import json
import re
import socket
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tvm
from tvm import rpc

from ..api import entries
from ..bench import data
from ..core.targets import Target
from ..deploy import exporter
from .history import Decisions
from .measure import WRONG, problem

PATIENCE = 4  # seconds to wait for a tracker
SESSION = 120  # seconds after which a server gives up on a candidate


class Remote(NamedTuple):
    host: str
    port: int
    key: str

    @classmethod
    def parse(cls, text: str) -> "Remote":
        if not (match := re.fullmatch(r"(.+):(\d{1,5})/(.+)", text)) or int(match[2]) > 65535:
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

    def measure(self, fields: Decisions, target: Target, candidates: Sequence[Decisions], rounds: int) -> list[float]:
        """Like `measure.measure`. All the candidates run on one server, and on another if that one stops."""
        libraries = [_library(json.dumps(fields), target, json.dumps(each)) for each in candidates]
        attempt = functools.partial(self._measure, entries.parse(fields), target, libraries, rounds)
        for _ in range(2):
            with contextlib.suppress(RuntimeError, OSError):
                return attempt()
            time.sleep(0.5)  # for the tracker to notice
        return attempt()

    def _measure(self, entry: entries.Entry, target: Target, libraries: list[bytes], rounds: int) -> list[float]:
        self.servers()
        session = rpc.connect_tracker(self.host, self.port).request(self.key, session_timeout=SESSION)
        device = session.cuda() if target.is_cuda else session.cpu()
        operands, expected = problem(entry.workload)
        inputs = [tvm.runtime.tensor(x, device) for x in data.arguments(entry, operands)]
        out, timers = tvm.runtime.empty(entry.plan.shape, expected.dtype.name, device), []
        for i, library in enumerate(libraries):
            session.upload(bytearray(library), f"candidate{i}.so")
            module = session.load_module(f"candidate{i}.so")
            module["run"](*inputs, out.copyfrom(data.poisoned(entry.plan.shape, expected.dtype.name)))
            if not data.agrees(out.numpy(), expected):
                raise ArithmeticError(WRONG)
            cold = {"cache_flush_bytes": 2**28} if target.is_cuda else {"min_repeat_ms": 8}
            timers.append(module.time_evaluator("run", device, number=1, **cold))
        times = [[timer(*inputs, out).mean for timer in timers] for _ in range(rounds)]
        return [statistics.median(column) for column in zip(*times)]


@functools.lru_cache(8)
def _library(fields: str, target: Target, decisions: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tvmpatch-") as scratch:
        entry = entries.parse(json.loads(fields) | {"name": "run"})
        exporter.write([entry], [[json.loads(decisions)]], [target], Path(scratch), "candidate", served=True)
        return next(Path(scratch).glob("*.so")).read_bytes()
