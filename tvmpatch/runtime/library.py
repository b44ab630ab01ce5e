"""Calling into a compiled library. ctypes releases the GIL for each call."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

SYMBOL = "tvmpatch_kernel"  # the entry point of a library that holds one kernel
ERRORS = {1: ValueError, 2: MemoryError}  # by the statuses in support.h

_shared: dict[str, int | None] = {}


class Library:
    def __init__(self, path: str | Path, error_symbol: str = "tvmpatch_error") -> None:
        self._handle = ctypes.CDLL(str(path))
        self._error = self._handle[error_symbol]
        self._error.restype = ctypes.c_char_p
        if hasattr(self._handle, "tvmpatch_blocks"):  # see scratch.c
            slots = ctypes.c_void_p.in_dll(self._handle, "tvmpatch_blocks")
            slots.value = _shared.setdefault("scratch", slots.value)

    def function(self, symbol: str = SYMBOL) -> Callable[..., None]:
        """A C function that takes addresses and 64-bit integers and returns a status, which becomes an exception."""
        function: Any = self._handle[symbol]

        def call(*words: int) -> None:
            if function.argtypes is None:
                function.argtypes = [ctypes.c_void_p] * len(words)  # as wide as int64_t, and converted twice as fast
            if status := function(*words):
                raise ERRORS.get(status, RuntimeError)(self._error().decode())

        vars(call)["address"] = ctypes.cast(function, ctypes.c_void_p).value
        if hasattr(self._handle, f"{symbol}_scratch"):
            vars(call)["scratch"] = self.function(f"{symbol}_scratch")
        return call


def scratch_bytes(kernel: Callable[..., None], scalars: Sequence[int]) -> int:
    """The memory that a GPU kernel wants from its caller: see `compiler.entry`."""
    nbytes = ctypes.c_int64(0)
    if hasattr(kernel, "scratch"):
        kernel.scratch(*scalars, ctypes.addressof(nbytes))
    return nbytes.value
