"""NVIDIA's driver: what it says about this machine's GPUs, and copies to them. Launches are in cuda_launch.c."""

import contextlib
import ctypes
import functools
import json
import re
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

from ...core.targets import Target

MAJOR, MINOR = 75, 76  # The driver numbers the attributes of compute capability so.
RELAXED, PORTABLE = 2, 1  # These flags allow allocation during a capture, and let every context read some memory.


def target_for(architecture: str) -> Target:
    if not re.fullmatch(r"sm_\d{2,3}a?", architecture):
        raise ValueError(f"a CUDA architecture looks like sm_90, got {architecture!r}")
    options = json.dumps({"kind": "cuda", "arch": architecture})
    return Target(f"cuda-{architecture}", options, vector_bytes=16, registers=255)


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise RuntimeError("no GPU: NVIDIA's driver (libcuda.so.1) is not installed") from None
    status = driver.cuInit(0)
    if status:
        raise RuntimeError(f"no GPU: NVIDIA's driver failed to start, with error {status}")
    return driver


def _call(function: str, *arguments: Any) -> None:
    status = _driver()[function](*arguments)
    if status:
        raise RuntimeError(f"CUDA error {status} in {function}")


def _answer(kind: Any, function: str, *arguments: Any) -> Any:
    answer = kind()
    _call(function, byref(answer), *arguments)
    return answer


def version() -> tuple[int, int] | None:
    """The latest CUDA that the driver is for; None if there is no driver."""
    with contextlib.suppress(RuntimeError):
        number = _answer(c_int, "cuDriverGetVersion").value
        return number // 1000, number % 1000 // 10
    return None


@functools.cache
def target(device: int = 0) -> Target:
    handle = c_int()
    if _driver().cuDeviceGet(byref(handle), device):
        raise RuntimeError(f"no GPU with the number {device}")
    major, minor = (_answer(c_int, "cuDeviceGetAttribute", each, handle).value for each in (MAJOR, MINOR))
    return target_for(f"sm_{major}{minor}")


def name(device: int = 0) -> str:
    text = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", text, len(text), _answer(c_int, "cuDeviceGet", device))
    return text.value.decode()


def upload(content: bytes, address: int, device: int, stream: int) -> None:
    """Copy in the stream's order. The driver takes its own copy first, except into a graph."""
    with _on(device):
        capturing = c_int()
        _call("cuStreamIsCapturing", c_void_p(stream), byref(capturing))
        source = _pinned(content) if capturing else content
        _call("cuMemcpyHtoDAsync_v2", c_void_p(address), source, c_size_t(len(content)), c_void_p(stream))


@functools.cache
def _pinned(content: bytes) -> c_void_p:
    """A copy in pinned memory. It is never freed, as nothing tells when a graph has been replayed for the last time."""
    mode = c_int(RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        memory = _answer(c_void_p, "cuMemHostAlloc", c_size_t(len(content)), PORTABLE)
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    ctypes.memmove(memory, content, len(content))
    return memory


@contextlib.contextmanager
def _on(device: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(device))
    try:
        yield
    finally:
        _answer(c_void_p, "cuCtxPopCurrent_v2")


@functools.cache
def _primary_context(device: int) -> c_void_p:
    return _answer(c_void_p, "cuDevicePrimaryCtxRetain", _answer(c_int, "cuDeviceGet", device))
