"""Memory for large NumPy results. Fresh pages cost several times as much as filling them, so freed ones are reused.

Nothing runs when a result is freed, since Python would swallow a Ctrl-C that fell there. Instead the latest results'
blocks are remembered, and the next call looks for one whose result is gone.
"""

import os
import weakref

import numpy as np

SMALLEST = 2**18  # bytes; the system's allocator already reuses smaller blocks
LIMIT = int(os.environ.get("TVMPATCH_RECYCLE_MB", 256)) * 2**20  # of the blocks that are remembered

# By address, oldest first. Several threads may be here, so each change is one atomic step.
_blocks: dict[int, tuple[memoryview, weakref.ref[np.ndarray]]] = {}


def allocate(nbytes: int) -> np.ndarray:
    """Bytes that start on a cache line. They are recycled once nothing refers to them or to a view of them."""
    for address, (block, lease) in reversed(_blocks.copy().items()):
        if nbytes <= len(block) <= 1.25 * nbytes and lease() is None and _claim(address):
            break
    else:
        fresh = np.empty(nbytes + 64, np.uint8)  # NumPy asks for huge pages
        address = fresh.ctypes.data
        block = fresh.data[-address % 64 :][:nbytes]
        _make_room(LIMIT - nbytes if nbytes <= LIMIT else LIMIT)
    result = np.frombuffer(block, np.uint8, nbytes)  # through a memoryview, so that views hold on to this array
    if len(block) <= LIMIT:
        _blocks[address] = block, weakref.ref(result)
    return result


def _claim(address: int) -> bool:
    """Another thread may have taken the block, and put it back in use, since it was seen idle."""
    taken = _blocks.pop(address, None)
    return taken is not None and taken[1]() is None


def _make_room(room: int) -> None:
    for address, (block, _) in reversed(_blocks.copy().items()):
        if (room := room - len(block)) < 0:
            _blocks.pop(address, None)
