"""Imported first, so that another system is told what is wrong before any module misses a part of Linux."""

import sys

try:
    import fcntl  # noqa: F401
    from os import sched_getaffinity  # noqa: F401
except ImportError:
    raise ImportError(
        f"tvmpatch runs on Linux only, and this Python is for {sys.platform}. "
        "On Windows use WSL, and on macOS a container."
    ) from None
