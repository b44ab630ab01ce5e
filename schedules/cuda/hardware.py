"""The sizes that CUDA's schedules plan for."""

from tvmpatch.core.targets import Target

WARP = 32
MULTIPROCESSORS = 132  # An H100 has so many, and few GPUs have more.
SHARED_BYTES = 40 * 1024  # Every GPU gives a block 48 KiB unasked. The rest is left for gaps between rows.
VECTOR_BYTES = 16  # A thread can load or store so many at once.
SECTOR = 32  # Memory moves in pieces of so many bytes, and a warp should use all of each that it touches.
LINE = 128  # A line of the cache has so many bytes.


def has_vector_atomics(target: Target) -> bool:
    capability = int(target.tvm["arch"].removeprefix("sm_").rstrip("a"))
    return capability >= 90
