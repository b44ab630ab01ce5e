"""The kinds of processor that tvmpatch runs on. Each is a folder here, with a `Backend`, and a line in `BACKENDS`."""

from ..core.targets import Target
from .base import Backend, Device
from .cpu.backend import CPU
from .cuda.backend import CUDA

__all__ = ["BACKENDS", "CPU", "HOST", "Backend", "Device", "backend_of"]

BACKENDS: dict[str, Backend] = {
    "cpu": CPU,
    "cuda": CUDA,
}
HOST = Device(CPU, 0)


def backend_of(target: Target | str) -> Backend:
    """The backend of a target, or of a target's name as records and bundles store it."""
    name = target if isinstance(target, str) else target.name
    for backend in BACKENDS.values():
        if name.startswith(backend.target_prefixes):
            return backend
    raise ValueError(f"there is no backend for the target {name!r}")
