"""CUDA's `Backend`."""

from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType

from ...core.op import Op
from ...core.targets import Target
from ...runtime import toolchain
from ...runtime.toolchain import Toolchain
from ..base import Backend, Codegen, LookupCosts
from . import clocks, driver, nvrtc

SUPPORT = tuple(Path(__file__).with_name(name) for name in ("cuda_launch.h", "cuda_launch.c"))
DLPACK_CUDA, DLPACK_MANAGED = 2, 13  # Managed memory counts, as a GPU may still be writing to it.


class Cuda(Backend):
    name = "cuda"
    title = "a GPU"
    tvm_kind = "cuda"
    target_prefixes = ("cuda",)
    lookup_costs = LookupCosts(most_bytes=2**30, multiply=5, read=128)
    has_streams = True
    dlpack_devices = DLPACK_CUDA, DLPACK_MANAGED
    busy_bytes = 2**27
    bundle_note = (
        "Arrays are in GPU memory. A call enqueues its work on `stream`, a cudaStream_t, and does not wait for it."
    )
    clocks = MappingProxyType({"device": clocks.by_the_device, "wall": clocks.by_the_wall})
    rpc_timer = MappingProxyType({"cache_flush_bytes": 2**28})

    def target(self, number: int = 0) -> Target:
        return driver.target(number)

    def hardware(self) -> str:
        return driver.name()

    def named_target(self, text: str) -> Target | None:
        if text.startswith("cuda:"):
            return driver.target_for(text.removeprefix("cuda:"))
        return super().named_target(text)

    @property
    def overview(self) -> dict[str, Callable[[], str]]:
        return {
            "CUDA compiler": lambda: ", ".join(map(str, nvrtc.installed())) or "not found",
            "GPU": lambda: f"{driver.name()} ({driver.target().name})",
        }

    @property
    def codegen(self) -> Codegen:
        from . import codegen

        return codegen

    def toolchain(self, target: Target) -> Toolchain:
        return Toolchain(target.machine, (*toolchain.c_compiler(target.machine), "-pthread"), SUPPORT)

    def compiler_version(self, target: Target) -> str:
        return str(nvrtc.find(target))

    def cache_tag(self, target: Target, is_cached: Callable[[str], bool]) -> str:
        """The tag is CUDA's major version. Any that the driver runs will do, so a cached kernel needs no NVRTC."""
        cached = (tag for tag in map(str, nvrtc.majors()) if is_cached(tag))
        return next(cached, None) or str(nvrtc.for_this_machine(target).major)

    def last_arguments(self, number: int, scratch: int) -> tuple[int, ...]:
        return number, scratch

    def upload(self, content: bytes, address: int, number: int, stream: int) -> None:
        driver.upload(content, address, number, stream)

    def deterministic(self, op: Op) -> Op:
        """Atomic additions come in any order, so a scatter must do without them."""
        return op.repeatable


CUDA = Cuda()
