"""Calling into a compiled library. ctypes releases the GIL for each call."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

SYMBOL = "tvmpatch_kernel"  # A library that holds one kernel has this entry point.
ERRORS = {1: ValueError, 2: MemoryError}  # The keys are the statuses in support.h.

_shared: dict[str, int | None] = {}  # This holds the address of the first library's scratch memory.


class Function:
    """A C function that takes addresses and 64-bit integers, and returns a status. A call raises that as an error."""

    def __init__(self, entry: Any, last_error: Callable[[], bytes], scratch_query: "Function | None") -> None:
        self.entry = entry
        self._last_error = last_error
        self._scratch_query = scratch_query

    def __call__(self, *words: int) -> None:
        if self.entry.argtypes is None:
            self.declare(len(words))
        status = self.entry(*words)
        if status:
            self.fail(status)

    def declare(self, count: int) -> None:
        """Tell ctypes the number of arguments. Pointers are as wide as int64_t, and are converted twice as fast."""
        if self.entry.argtypes is None:
            self.entry.argtypes = [ctypes.c_void_p] * count

    def fail(self, status: int) -> NoReturn:
        raise ERRORS.get(status, RuntimeError)(self._last_error().decode())

    @property
    def address(self) -> int:
        return ctypes.cast(self.entry, ctypes.c_void_p).value or 0

    def scratch_bytes(self, scalars: Sequence[int]) -> int:
        """The working memory that a kernel wants from its caller: see `lowering.entry`."""
        nbytes = ctypes.c_int64(0)
        if self._scratch_query:
            self._scratch_query(*scalars, ctypes.addressof(nbytes))
        return nbytes.value


class Library:
    """A shared library of kernels, loaded into this process."""

    def __init__(self, path: str | Path, error_symbol: str = "tvmpatch_error") -> None:
        self._handle = ctypes.CDLL(str(path))
        self._last_error = self._handle[error_symbol]
        self._last_error.restype = ctypes.c_char_p
        if hasattr(self._handle, "tvmpatch_blocks"):  # All libraries share one scratch memory: see scratch.c.
            slots = ctypes.c_void_p.in_dll(self._handle, "tvmpatch_blocks")
            slots.value = _shared.setdefault("scratch", slots.value)

    def function(self, symbol: str = SYMBOL) -> Function:
        query = f"{symbol}_scratch"
        scratch_query = self.function(query) if hasattr(self._handle, query) else None
        return Function(self._handle[symbol], self._last_error, scratch_query)
