"""The CPU's `Backend`."""

import platform
from collections.abc import Callable
from pathlib import Path

from ...core.op import Op
from ...core.targets import Target
from ...ops import Sample
from ...runtime import toolchain
from ...runtime.toolchain import Toolchain
from ..base import Backend, Codegen, LookupCosts
from . import processors

SUPPORT = tuple(Path(__file__).with_name(name) for name in ("openmp.h", "launcher.c", "scratch.c"))
OWN_THREADS = Path(__file__).with_name("threads.c")


class Cpu(Backend):
    name = "cpu"
    title = "the CPU"
    tvm_kind = "llvm"
    target_prefixes = "x86-64", "aarch64"
    lookup_costs = LookupCosts(most_bytes=2**28, multiply=1.7, read=128)
    multiplies_matrices = True
    static_link_libraries = "gomp;pthread;m"
    bundle_note = "A call may allocate a few tiles per thread, and keeps up to four a thread for later calls."

    def target(self, number: int = 0) -> Target:
        return processors.host()

    def hardware(self) -> str:
        return processors.cpu_info().get("model name", platform.machine())

    def named_target(self, text: str) -> Target | None:
        return processors.aarch64() if text == "aarch64" else super().named_target(text)

    def can_run(self, target: Target) -> bool:
        return target.machine == processors.host().machine and set(target.features) <= processors.cpu_features()

    @property
    def overview(self) -> dict[str, Callable[[], str]]:
        return {"C compiler": lambda: self.compiler_version(self.target())}

    @property
    def codegen(self) -> Codegen:
        from . import codegen

        return codegen

    def toolchain(self, target: Target) -> Toolchain:
        """Kernels run on OpenMP's threads, which PyTorch uses too. Zig has no OpenMP, so threads.c stands in."""
        compiler = toolchain.c_compiler(target.machine)
        if toolchain.is_zig(compiler):
            return Toolchain(target.machine, (*compiler, "-pthread"), (*SUPPORT, OWN_THREADS))
        return Toolchain(target.machine, (*compiler, "-fopenmp"), SUPPORT)

    def compiler_version(self, target: Target) -> str:
        version = toolchain.execute(*toolchain.tool("gcc", target.machine), "-dumpversion")
        return f"gcc {version.strip()}"

    def fuses_gradients(self, op: Op) -> bool:
        """The image's gradient of a `sample` is a pass of its own here. Only weights and positions share reads."""
        return op.weighted if isinstance(op, Sample) else True


CPU = Cpu()
