"""What a kernel is built for, described without importing TVM. Each backend makes its own targets."""

import json
import platform
from typing import Any, NamedTuple


class Target(NamedTuple):
    """An instruction set, with the facts about it that schedules need."""

    name: str  # Processors that share a name share their tuning records.
    options: str  # This is TVM's target, as JSON.
    vector_bytes: int
    registers: int
    features: tuple[str, ...] = ()  # A processor needs these extensions, which go by LLVM's names.
    prefetch_level: int = 2  # Prefetches fill this cache. Zen 5 is slowed by those that stop at L2.

    @property
    def tvm(self) -> dict[str, Any]:
        return json.loads(self.options)

    @property
    def has_masks(self) -> bool:
        """Whether loads and stores of any type are as fast under a mask."""
        return "avx512bw" in self.features

    @property
    def machine(self) -> str:
        """The architecture of the library's host code. A GPU's kernel is launched from this machine's."""
        return self.tvm.get("mtriple", platform.machine()).split("-")[0]
