"""What the system knows about an array's memory. A span is its first address, and the one after its last."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

Span = tuple[int, int]

HUGE = 2**22  # bytes; a smaller array may hold no whole huge page
PRESENT, OF_A_FILE = 1 << 63, 1 << 61  # in /proc/self/pagemap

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
    maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines()]
    changed = list(_in_files(written, [fields for fields in maps if fields[1].endswith(b"s")]))
    read = (piece for span in others for piece in _in_files(span, maps))
    return any(file == other and meet(part, theirs) for other, theirs in read for file, part in changed)


def _is_anonymous(address: int) -> bool:
    """This takes microseconds, and reading the whole map a millisecond."""
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pages:
        entry = int.from_bytes(os.pread(pages.fileno(), 8, address // mmap.PAGESIZE * 8), "little")
        return entry & (PRESENT | OF_A_FILE) == PRESENT
    return False


def _in_files(span: Span, maps: list[list[bytes]]) -> Iterator[tuple[list[bytes], Span]]:
    """The pieces of files that a span maps: each file's device and inode, and the offsets in it."""
    for addresses, _, offset, *file in (fields[:5] for fields in maps if fields[4] != b"0"):
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        if meet(span, (start, end)):
            shift = int(offset, 16) - start
            yield file, (max(span[0], start) + shift, min(span[1], end) + shift)
