"""The interface between tvmpatch and one kind of processor.

A backend says how kernels are compiled, linked, launched and timed. The attributes and methods that have defaults
describe a processor that runs a call to its end, in the host's memory. Only a backend's `codegen` imports TVM.
"""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from ..core.op import Op
from ..core.targets import Target
from ..runtime.clock import Clock, by_the_wall
from ..runtime.toolchain import Toolchain

# It gives a kernel's scheduled `tirx.PrimFunc`. With `least_tasks=N`, tiles shrink until one image has N of them.
Scheduled = Callable[..., Any]


class Codegen(Protocol):
    """The module that turns scheduled loops into machine code."""

    SCHEDULES: Any  # This is the backend's `schedules.Schedules`.

    def target_from(self, options: dict[str, Any]) -> Target:
        """The target that TVM's `options` describe."""

    def emit(self, kernel: Op, target: Target, scheduled: Scheduled, stem: Path) -> list[Path]:
        """Write C sources or objects. The entry point is named like `stem`, and is declared by `lowering.entry`."""

    def listing(self, kernel: Op, target: Target, scheduled: Scheduled) -> str:
        """The generated code, for people to read."""


class LookupCosts(NamedTuple):
    """A `CorrBlock` decides by these whether to store the products of all pairs of pixels. The unit of time is one
    multiply-add of a dense matrix product."""

    most_bytes: int  # Stored pairs may take this much memory.
    multiply: float  # A multiply-add in a lookup takes this long.
    read: float  # A lookup takes this long to read a stored product.


class Backend(abc.ABC):
    name: str  # PyTorch and TVM call its devices this, and so do tuning records.
    title: str  # Messages call a device this.
    tvm_kind: str  # This is the "kind" in its targets' options.
    target_prefixes: tuple[str, ...]  # Its targets' names start with one of these.
    lookup_costs: LookupCosts

    multiplies_matrices = False  # If so, a layer's large matrix products are ours, and not the array library's.
    has_streams = False  # If so, a launch only joins a queue, and its `context` is that stream.
    dlpack_devices: tuple[int, ...] = ()  # These are DLPack's numbers for the device's own memory, the usual first.
    busy_bytes = 0  # A call that moves less leaves the device idle, so timing it would time the launch.
    static_link_libraries: str | None = None  # A static bundle needs these. With None, bundles are only shared.
    bundle_note = ""  # A bundle's header tells its reader this.
    clocks: Mapping[str, Clock] = MappingProxyType({"wall": by_the_wall})  # Kernels are compared by the first.
    rpc_timer: Mapping[str, int] = MappingProxyType({"min_repeat_ms": 8})  # TVM's `time_evaluator` takes these.

    # Targets

    @abc.abstractmethod
    def target(self, number: int = 0) -> Target:
        """The target of one of this machine's devices."""

    @abc.abstractmethod
    def hardware(self) -> str:
        """The model of this machine's first device."""

    def named_target(self, text: str) -> Target | None:
        """The target that `--target` means by `text`, or None if it is none of this backend's."""
        return self.target() if text == self.name else None

    def can_run(self, target: Target) -> bool:
        return target == self.target()

    @property
    def overview(self) -> dict[str, Callable[[], str]]:
        """The backend's lines in `tvmpatch info`. A function raises a `RuntimeError` if its subject is missing."""
        return {}

    # Compiling and linking

    @property
    @abc.abstractmethod
    def codegen(self) -> Codegen: ...

    @abc.abstractmethod
    def toolchain(self, target: Target) -> Toolchain:
        """The tools that link what `codegen` emits."""

    @abc.abstractmethod
    def compiler_version(self, target: Target) -> str:
        """Name the compiler, or raise an error that says how to get one."""

    def cache_tag(self, target: Target, is_cached: Callable[[str], bool]) -> str:
        """A word that tells apart cached builds of one kernel, where this machine cannot run them all."""
        return ""

    # Launching

    def last_arguments(self, number: int, scratch: int) -> tuple[int, ...]:
        """What a kernel takes after its `context`, given the device's number and the address of scratch memory."""
        return ()

    def upload(self, content: bytes, address: int, number: int, stream: int) -> None:
        """Copy a few bytes to a device that `has_streams`, without waiting for the stream."""
        raise NotImplementedError

    def deterministic(self, op: Op) -> Op:
        """The operator to run where every run must give the same bits."""
        return op

    def fuses_gradients(self, op: Op) -> bool:
        """Whether `op.all_gradients` is faster here than a kernel for each gradient."""
        return True


class Device(NamedTuple):
    """Where a call's arrays lie."""

    backend: Backend
    number: int

    @property
    def target(self) -> Target:
        return self.backend.target(self.number)
