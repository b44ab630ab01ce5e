"""The sizes that CUDA's schedules plan for."""

from tvmpatch.core.targets import Target

WARP = 32
MULTIPROCESSORS = 132  # An H100 has so many, and few GPUs have more.
SHARED_BYTES = 40 * 1024  # Every GPU gives a block 48 KiB unasked. The rest is left for gaps between rows.
VECTOR_BYTES = 16  # A thread can load or store so many at once.
SECTOR = 32  # Memory moves in pieces of so many bytes, and a warp should use all of each that it touches.
LINE = 128  # A line of the cache has so many bytes.


def _capability(target: Target) -> int:
    return int(target.tvm["arch"].removeprefix("sm_").rstrip("a"))


def has_vector_atomics(target: Target) -> bool:
    return _capability(target) >= 90


def has_tensor_cores(target: Target) -> bool:
    """Whether it has those of the shape that we use, and with them asynchronous copies."""
    return _capability(target) >= 80


def most_shared_bytes(target: Target) -> int:
    """What a block can ask for on every GPU that may run this target's code."""
    return (99 if _capability(target) >= 80 else 64) * 1024
