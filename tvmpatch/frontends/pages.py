"""What Linux knows about the pages behind an array: whether they are huge, and which file they map.

A *span* is an array's first address, and the one after its last.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterator

Span = tuple[int, int]

HUGE = 2**22  # An array of fewer bytes may hold no whole huge page.
PRESENT, OF_A_FILE = 1 << 63, 1 << 61  # These are bits in /proc/self/pagemap.

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


def ask_for_huge(address: int, nbytes: int) -> None:
    """Fresh memory then takes a 512th of the page faults."""
    _madvise(address + -address % mmap.PAGESIZE, nbytes - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def meet(a: Span, b: Span) -> bool:
    return max(a[0], b[0]) < min(a[1], b[1])


def meet_in_a_file(written: Span, others: list[Span]) -> bool:
    """Whether writing one span would change another, because a file is mapped twice."""
    if _is_anonymous(written[0]):
        return False
    changed, read = [], []
    for file, addresses, offset, shared in _file_mappings():
        if shared:
            changed += [(file, part) for part in _offsets([written], addresses, offset)]
        read += [(file, part) for part in _offsets(others, addresses, offset)]
    return any(file == other and meet(part, theirs) for other, theirs in read for file, part in changed)


def _is_anonymous(address: int) -> bool:
    """Whether a page surely maps no file. This takes microseconds, and reading all the mappings a millisecond."""
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pages:
        entry = int.from_bytes(os.pread(pages.fileno(), 8, address // mmap.PAGESIZE * 8), "little")
        return entry & (PRESENT | OF_A_FILE) == PRESENT
    return False


def _file_mappings() -> Iterator[tuple[list[bytes], Span, int, bool]]:
    """Each one's device and inode, its addresses, its offset in the file, and whether writes reach the file.
    A large program has thousands, so they come one at a time."""
    with open("/proc/self/maps", "rb") as maps:
        for addresses, mode, offset, *file in (line.split(maxsplit=5)[:5] for line in maps):
            if file[1] != b"0":
                start, end = addresses.split(b"-")
                yield file, (int(start, 16), int(end, 16)), int(offset, 16), mode.endswith(b"s")


def _offsets(spans: list[Span], addresses: Span, offset: int) -> list[Span]:
    """Where in its file the parts of `spans` lie that a mapping holds."""
    start, end = addresses
    return [(max(a, start) - start + offset, min(b, end) - start + offset) for a, b in spans if meet((a, b), addresses)]
