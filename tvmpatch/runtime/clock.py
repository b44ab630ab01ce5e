"""Clocks. One repeats a call for a turn of about so many seconds, and gives the seconds that each call took."""

import time
from collections.abc import Callable
from typing import Any

Call = Callable[[], Any]
Clock = Callable[[Call, float], list[float]]


def by_the_wall(call: Call, turn: float) -> list[float]:
    """The call runs at least once."""
    times: list[float] = []
    end = time.perf_counter() + turn
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
