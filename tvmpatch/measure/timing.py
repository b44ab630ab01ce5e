"""Timing that holds up on a busy machine: the rivals take turns, so that a slow spell falls on them all."""

import ctypes
import random
import statistics
import time
from collections.abc import Collection, Mapping
from typing import TypeVar

from ..runtime.clock import Call, Clock, by_the_wall

Key = TypeVar("Key")

REST = 0.2  # Idle threads stop spinning within so many seconds.


def keep_freed_pages() -> None:
    """Give every rival in this process the terms that tvmpatch's NumPy results have: memory that was used before.
    By default glibc gives a large freed block back to the system, and fresh pages cost more than most kernels."""
    trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX.
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(most_mappings, 0)


def race(
    calls: Mapping[Key, Call],
    rounds: int,
    clock: Clock = by_the_wall,
    turn: float = 0.02,
    isolated: Collection[Key] = (),
) -> dict[Key, float]:
    """Each call's seconds: the median over the rounds of its median in a turn of about `turn` seconds.

    The `isolated` calls have threads of their own. Idle threads spin for a while, so there is a rest around their
    turns.
    """
    times: dict[Key, list[float]] = {key: [] for key in calls}
    order = random.Random(0)  # A rival gains from following one that has read its inputs.
    for _ in range(rounds):
        for key, call in order.sample(list(calls.items()), len(calls)):
            if key in isolated:
                time.sleep(REST)
            if not times[key] or times[key][-1] < turn:
                call()  # The rival before it has emptied the caches, which only a short call notices.
            times[key].append(statistics.median(clock(call, turn)))
            if key in isolated:
                time.sleep(REST)
    return {key: statistics.median(each) for key, each in times.items()}
