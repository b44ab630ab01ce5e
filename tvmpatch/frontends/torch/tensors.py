"""Tensors. This file alone can be imported without PyTorch."""

import functools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ...core.op import Op
from ...runtime.shelter import imported
from .. import layouts, pages
from ..base import Array, Shape
from ..warm import Repeat, Repeating


def is_tensor(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def _private() -> Any:
    return imported("tvmpatch.frontends.torch.private")


def _storages() -> Any:
    return imported("tvmpatch.frontends.torch.storages")


def _is_compiling(torch: Any) -> bool:
    """This comes before any private name, as torch.compile could not follow those."""
    try:
        return torch.compiler.is_compiling()
    except AttributeError:  # it is too old, which `private` will say
        return False


class Torch(Repeating):
    def adopt(self, name: str, x: object) -> Array | None:
        return x if is_tensor(x) else None

    def caller(self) -> Callable[..., Any]:
        torch = sys.modules["torch"]
        if _is_compiling(torch) and torch.compiler.is_dynamo_compiling():
            from . import traced

            return traced.call
        return imported("tvmpatch.frontends.torch.dispatch").call

    def table(self, values: Any, like: Array) -> Array:
        return values if is_tensor(values) else self.constant(np.array(values, float), "float64", like)

    def constant(self, values: Any, dtype: str, like: Array) -> Array:
        """A list or a NumPy array beside `like`."""
        if like.is_cuda and self.is_plain(like):
            return self.uploaded(np.array(values, dtype), like)
        torch = sys.modules["torch"]
        return torch.tensor(values, dtype=getattr(torch, dtype), device=like.device)

    def gpu(self, x: Array) -> int | None:
        if not (x.is_cpu or x.is_cuda):
            raise ValueError(f"a tensor is on {x.device}; it must be on the CPU or a CUDA device")
        return x.device.index if x.is_cuda else None

    def context_of(self, like: Array) -> Callable[[], int]:
        if like.is_cuda:
            return functools.partial(_private().current_stream, like.get_device())
        return sys.modules["torch"].get_num_threads

    def address(self, x: Array) -> int:
        return x.data_ptr()

    def is_dense(self, x: Array) -> bool:
        return x.is_contiguous() and self._is_readable(x)

    def _is_readable(self, x: Array) -> bool:
        return not (x.is_conj() or x.is_neg() or _private().is_zero_tensor(x) or x.data_ptr() % x.element_size())

    def as_asked(self, op: Op, like: Array) -> Op:
        return op.repeatable if like.is_cuda and sys.modules["torch"].are_deterministic_algorithms_enabled() else op

    def memory(self, x: Array, dtype: str) -> layouts.Memory:
        self.check_storage(x)
        return (tuple(x.shape), x.stride()) if x.is_cpu and self.dtype(x) == dtype and self._is_readable(x) else None

    def signature(self, arrays: Sequence[Any]) -> Hashable | None:
        """As `is_plain`, `_is_readable` and `check_storage` would tell, in the fewest calls."""
        if (torch := sys.modules.get("torch")) is None or not hasattr(arrays[0], "is_neg") or _is_compiling(torch):
            return None
        private = _private()
        if private.is_observed() or private.is_profiling():
            return None
        found: tuple[Any, ...] = torch.is_grad_enabled(), private.in_forward_mode(), private.is_deterministic()
        for x in arrays:
            if type(x) is not torch.Tensor and type(x) is not torch.nn.Parameter:
                return None
            try:
                start, size = x.data_ptr(), x.itemsize
                offset = x.storage_offset() * size  # all of the address, if it has no memory
                if start <= offset or start % size or x.untyped_storage().nbytes() < offset + x.nbytes:
                    return None
                where = x.is_cpu or (x.is_cuda, x.get_device())
                found += x.shape, x.stride(), x.dtype, where, x.requires_grad, x.is_conj(), x.is_neg()
            except RuntimeError:  # it is sparse or nested, or has no memory
                return None
        return found

    def allocator(self, like: Array) -> Callable[[], Array]:
        torch, layout = sys.modules["torch"], (tuple(like.shape), like.stride())
        if not like.is_cpu:
            return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)
        allocate = _storages().recycled if like.nbytes >= pages.HUGE else _private().empty_on_cpu
        return functools.partial(allocate, *layout, like.dtype)

    def repeat_call(self, op: Op, inputs: Sequence[Array], result: Array) -> Repeat | None:
        return imported("tvmpatch.frontends.torch.autograd").repeat(op, inputs, result)

    def dense(self, x: Array, dtype: str) -> Array:
        self.check_storage(x)
        return x if self.is_dense(x) and self.dtype(x) == dtype else self.empty(x.shape, dtype, x).copy_(x.detach())

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        own = getattr(sys.modules["torch"], dtype)
        if like.is_cpu and self.is_plain(like) and math.prod(shape) * own.itemsize >= pages.HUGE:
            return _storages().recycled(shape, (), own)
        return like.new_empty(shape, dtype=own)

    def run(self, op: Op, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        with _private().profiled(f"tvmpatch::{op.name}"):
            super().run(op, inputs, results)

    def is_plain(self, *tensors: Array) -> bool:
        observed = _is_compiling(sys.modules["torch"]) or _private().is_observed()
        return not observed and all(map(self.has_memory, tensors))

    def follows_python(self, x: Any) -> bool:
        """Whether what Python works out from its values would hold in every run of the program."""
        if not is_tensor(x):
            return True
        torch = sys.modules["torch"]
        # PyTorch 2.6 cannot tell exporting from compiling.
        is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
        return not (torch.jit.is_tracing() or is_exporting())

    def is_transformed(self) -> bool:
        """Whether torch.func or forward-mode differentiation is at work."""
        return _private().is_transformed()

    def is_watched(self, *arrays: Array) -> bool:
        learns = sys.modules["torch"].is_grad_enabled() and any(x.requires_grad for x in arrays)
        return learns or self.is_transformed() or not self.is_plain(*arrays)

    def can_chain(self, shared: Array, own: Array) -> bool:
        """Whether a plain call needs a gradient for the first array, and none for the second."""
        if not (is_tensor(shared) and is_tensor(own) and self.is_plain(shared, own)) or self.is_transformed():
            return False
        return sys.modules["torch"].is_grad_enabled() and shared.requires_grad and not own.requires_grad

    def chained(self, *arguments: Any) -> tuple[Array, Array]:
        """See `chains`."""
        return imported("tvmpatch.frontends.torch.chains").Link.apply(*arguments)

    def recomputed_product(self, *arguments: Any) -> Array:
        """See `recomputed`."""
        return imported("tvmpatch.frontends.torch.recomputed").Product.apply(*arguments)

    def intact(self, x: Array) -> Array:
        """For a tensor that PyTorch reads before a kernel does: PyTorch would crash on a freed storage."""
        if self.is_plain(x):
            self.check_storage(x)
        return x

    def has_memory(self, x: Array) -> bool:
        torch = sys.modules["torch"]
        return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta and _private().has_storage(x)

    def check_storage(self, x: Array) -> None:
        """A program may free or shrink the storage under a tensor, as FSDP does."""
        held, needed = x.untyped_storage().nbytes(), x.storage_offset() * x.element_size() + self._length(x)
        if held < needed and x.numel() and not _private().is_zero_tensor(x):
            raise ValueError(
                f"a tensor of shape {tuple(x.shape)} needs {needed} bytes, and its storage has only {held}"
            )

    def _length(self, x: Array) -> int:
        if x.is_contiguous():
            return x.nbytes
        return (sum((n - 1) * step for n, step in zip(x.shape, x.stride())) + 1) * x.element_size()

    def span(self, x: Array) -> pages.Span:
        self.check_storage(x)  # or it would reach into other memory
        return x.data_ptr(), x.data_ptr() + self._length(x)

    def overlap(self, out: Array, inputs: Sequence[Array]) -> bool:
        written, read = self.span(out), [self.span(x) for x in inputs]
        if any(pages.meet(written, span) for span in read):
            return True
        own = out.is_cuda or (out.untyped_storage().resizable() and not out.is_shared())
        return not own and pages.meet_in_a_file(written, read)

    def will_write(self, x: Array) -> None:
        """Autograd then refuses a gradient that needs the old values."""
        self.check_storage(x)
        sys.modules["torch"].autograd.graph.increment_version(x)

    def is_tracked(self, x: Array) -> bool:
        torch = sys.modules["torch"]
        tangent = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        learns = x.requires_grad and torch.is_grad_enabled()
        return _private().is_recording_a_graph() or tangent or learns or not _private().has_storage(x)


TORCH = Torch()
