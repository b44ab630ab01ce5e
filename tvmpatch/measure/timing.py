"""Timing that holds up on a busy machine: the rivals take turns, so that a slow spell falls on them all."""

import ctypes
import functools
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

Call = Callable[[], Any]
Clock = Callable[[Any, float], list[float]]  # a call's times in one turn of about that many seconds
Key = TypeVar("Key")

REST = 0.2  # seconds
SHORTEST_FILL = 60e-6  # seconds that the fastest GPUs take to fill a buffer larger than their L2
MOST_FILLS = 400  # a GPU's queue must still have room for the call


def keep_freed_pages() -> None:
    """Give every rival in this process the terms that tvmpatch's NumPy results have: memory that was used before.
    By default glibc gives a large freed block back to the system, and fresh pages cost more than most kernels."""
    trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(most_mappings, 0)


def cpu_turn(call: Call, turn: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + turn
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return times


def gpu_turn(call: Call, turn: float) -> list[float]:
    """Filling a buffer larger than L2 before each call empties that cache. It is filled for as long as the host takes
    over a call, so that the GPU never waits for a launch."""
    import torch

    torch.cuda.synchronize()
    begun = time.perf_counter()
    call()
    fills = 1 + int(1.5 * (time.perf_counter() - begun) / SHORTEST_FILL)
    torch.cuda.synchronize()
    count = max(min(int(turn / (time.perf_counter() - begun)), 10), 3)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in events:
        for _ in range(min(fills, MOST_FILLS)):
            _larger_than_l2().zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in events]


def gpu_wall_turn(call: Call, turn: float) -> list[float]:
    """The mean of a loop of calls, with the host's time."""
    import torch

    torch.cuda.synchronize()
    begun = time.perf_counter()
    count = len(cpu_turn(call, turn / 4))
    torch.cuda.synchronize()
    return [(time.perf_counter() - begun) / count]


@functools.cache
def _larger_than_l2() -> Any:
    import torch

    return torch.empty(
        max(4 * torch.cuda.get_device_properties().L2_cache_size, 2**28), dtype=torch.uint8, device="cuda"
    )


def race(
    calls: Mapping[Key, Call], rounds: int, clock: Clock = cpu_turn, turn: float = 0.02, apart: Collection[Key] = ()
) -> dict[Key, float]:
    """Each call's seconds: the median over the rounds of its median in a turn of about `turn` seconds.

    The calls `apart` have threads of their own. Idle threads spin for a while, so there is a rest around their turns.
    """
    times: dict[Key, list[float]] = {key: [] for key in calls}
    order = random.Random(0)  # a rival gains from following one that has read its inputs
    for _ in range(rounds):
        for key, call in order.sample(list(calls.items()), len(calls)):
            if key in apart:
                time.sleep(REST)
            if not times[key] or times[key][-1] < turn:
                call()  # the rival before it has emptied the caches, which only a short call notices
            times[key].append(statistics.median(clock(call, turn)))
            if key in apart:
                time.sleep(REST)
    return {key: statistics.median(each) for key, each in times.items()}
