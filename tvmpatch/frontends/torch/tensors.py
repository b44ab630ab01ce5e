"""Tensors as a kernel needs them: their addresses, their devices, and whether PyTorch must see what is done to them."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from ...backends import BACKENDS, HOST, Backend, Device
from ...core.op import Op
from ...core.plan import Shape
from .. import layouts, pages
from ..libraries import Array, is_tensor
from ..warm import CachingFrontend
from . import private, storages

PLAIN_TYPES = torch.Tensor, torch.nn.Parameter  # Any other subclass may want to see what is done with it.


class Tensors(CachingFrontend):
    library = "torch"

    def table(self, values: Any, like: Array) -> Array:
        return values if is_tensor(values) else self.constant(np.array(values, float), "float64", like)

    def constant(self, values: Any, dtype: str, like: Array) -> Array:
        """A list or a NumPy array beside `like`."""
        if like.is_cuda and self.is_plain(like):
            return self.uploaded(np.array(values, dtype), like)
        return torch.tensor(values, dtype=getattr(torch, dtype), device=like.device)

    def device(self, x: Array) -> Device:
        if x.is_cpu:
            return HOST
        if x.device.type not in BACKENDS:
            raise ValueError(f"a tensor is on {x.device}; it must be on the CPU or a CUDA device")
        return Device(BACKENDS[x.device.type], x.device.index)

    def context_getter(self, like: Array) -> Callable[[], int]:
        if like.is_cuda:
            return functools.partial(private.current_stream, like.get_device())
        return torch.get_num_threads

    # A method written in Python would slow every warm call.
    address: Any = staticmethod(torch.Tensor.data_ptr)

    def is_dense(self, x: Array) -> bool:
        return x.is_contiguous() and self._is_readable(x)

    def _is_readable(self, x: Array) -> bool:
        return not (x.is_conj() or x.is_neg() or private.is_zero_tensor(x) or x.data_ptr() % x.element_size())

    def as_asked(self, op: Op, like: Array) -> Op:
        return self.device(like).backend.deterministic(op) if torch.are_deterministic_algorithms_enabled() else op

    def memory(self, x: Array, dtype: str) -> layouts.Memory:
        self.check_storage(x)
        return (tuple(x.shape), x.stride()) if x.is_cpu and self.dtype(x) == dtype and self._is_readable(x) else None

    def signature(self, arrays: Sequence[Any]) -> Hashable | None:
        """This makes the tests of `is_plain`, `_is_readable` and `check_storage` itself, in the fewest calls."""
        if torch.compiler.is_compiling() or private.is_observed() or private.is_profiling():
            return None
        found: tuple[Any, ...] = torch.is_grad_enabled(), private.in_forward_mode(), private.is_deterministic()
        for x in arrays:
            if type(x) not in PLAIN_TYPES:
                return None
            try:
                start = x.data_ptr()
                size = x.itemsize
                offset = x.storage_offset() * size  # If it has no memory, this is all of its address.
                if start <= offset or start % size or x.untyped_storage().nbytes() < offset + x.nbytes:
                    return None
                where = x.is_cpu or (x.is_cuda, x.get_device())
                found += x.shape, x.stride(), x.dtype, where, x.requires_grad, x.is_conj(), x.is_neg()
            except RuntimeError:  # It is sparse or nested, or has no memory.
                return None
        return found

    def allocator(self, like: Array) -> Callable[[], Array]:
        layout = tuple(like.shape), like.stride()
        if not like.is_cpu:
            return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)
        allocate = storages.recycled if like.nbytes >= pages.HUGE else private.empty_on_cpu
        return functools.partial(allocate, *layout, like.dtype)

    def scratch_allocator(self, nbytes: int, like: Array) -> Callable[[], Array]:
        """A cached launcher keeps this function, so it must not keep `like` alive."""
        return functools.partial(torch.empty, nbytes, dtype=torch.uint8, device=like.device)

    def dense(self, x: Array, dtype: str) -> Array:
        self.check_storage(x)
        return x if self.is_dense(x) and self.dtype(x) == dtype else self.empty(x.shape, dtype, x).copy_(x.detach())

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        own = getattr(torch, dtype)
        if like.is_cpu and self.is_plain(like) and math.prod(shape) * own.itemsize >= pages.HUGE:
            return storages.recycled(shape, (), own)
        return like.new_empty(shape, dtype=own)

    def run(self, op: Op, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        with private.profiled(f"tvmpatch::{op.name}"):
            super().run(op, inputs, results)

    def is_plain(self, *tensors: Array) -> bool:
        """Whether these are ordinary tensors with memory, and nothing compiles, traces or transforms the running
        code."""
        observed = torch.compiler.is_compiling() or private.is_observed()
        return not observed and all(map(self.has_memory, tensors))

    def follows_python(self, x: Any) -> bool:
        """Whether what Python works out from its values would hold in every run of the program."""
        if not is_tensor(x):
            return True
        # PyTorch 2.6 cannot tell exporting from compiling.
        is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
        return not (torch.jit.is_tracing() or is_exporting())

    def is_transformed(self) -> bool:
        """Whether torch.func or forward-mode differentiation is at work."""
        return private.is_transformed()

    def is_watched(self, *arrays: Array) -> bool:
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in arrays)
        return learns or self.is_transformed() or not self.is_plain(*arrays)

    def intact(self, x: Array) -> Array:
        """Check a tensor that PyTorch reads before a kernel does, as PyTorch would crash on a freed storage."""
        if self.is_plain(x):
            self.check_storage(x)
        return x

    def has_memory(self, x: Array) -> bool:
        return type(x) in PLAIN_TYPES and not x.is_meta and private.has_storage(x)

    def check_storage(self, x: Array) -> None:
        """A program may free or shrink the storage under a tensor, as FSDP does."""
        held = x.untyped_storage().nbytes()
        needed = x.storage_offset() * x.element_size() + self._length(x)
        if held < needed and x.numel() and not private.is_zero_tensor(x):
            raise ValueError(
                f"a tensor of shape {tuple(x.shape)} needs {needed} bytes, and its storage has only {held}"
            )

    def _length(self, x: Array) -> int:
        if x.is_contiguous():
            return x.nbytes
        return (sum((n - 1) * step for n, step in zip(x.shape, x.stride())) + 1) * x.element_size()

    def span(self, x: Array) -> pages.Span:
        self.check_storage(x)  # Otherwise the span would reach into other memory.
        return x.data_ptr(), x.data_ptr() + self._length(x)

    def overlap(self, out: Array, inputs: Sequence[Array]) -> bool:
        written = self.span(out)
        read = [self.span(x) for x in inputs]
        if any(pages.meet(written, span) for span in read):
            return True
        storage = out.untyped_storage()
        own = out.is_cuda or (storage.resizable() and not storage.is_shared())
        return not own and pages.meet_in_a_file(written, read)

    def will_write(self, x: Array) -> None:
        """Autograd then refuses a gradient that needs the old values."""
        self.check_storage(x)
        torch.autograd.graph.increment_version(x)

    def is_tracked(self, x: Array) -> bool:
        tangent = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        learns = x.requires_grad and torch.is_grad_enabled()
        return private.is_recording_a_graph() or tangent or learns or not private.has_storage(x)


def backend_for(x: Array) -> Backend:
    """The backend whose preferences hold for a tensor. One with no memory, such as a meta tensor, follows the CPU's."""
    return BACKENDS.get(x.device.type, HOST.backend)


TENSORS = Tensors()
