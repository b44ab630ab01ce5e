"""Timing calls on a GPU, with PyTorch's events. See `runtime.clock`."""

import functools
import time
from typing import Any

from ...runtime import clock
from ...runtime.clock import Call

SHORTEST_FILL = 60e-6  # The fastest GPUs take this many seconds to fill a buffer larger than their L2.
MOST_FILLS = 400  # A GPU's queue must still have room for the call.


def by_the_device(call: Call, turn: float) -> list[float]:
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


def by_the_wall(call: Call, turn: float) -> list[float]:
    """The mean of a loop of calls, with the host's time."""
    import torch

    torch.cuda.synchronize()
    begun = time.perf_counter()
    count = len(clock.by_the_wall(call, turn / 4))
    torch.cuda.synchronize()
    return [(time.perf_counter() - begun) / count]


@functools.cache
def _larger_than_l2() -> Any:
    import torch

    return torch.empty(
        max(4 * torch.cuda.get_device_properties().L2_cache_size, 2**28), dtype=torch.uint8, device="cuda"
    )
