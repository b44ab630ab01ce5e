"""Tensors. This file alone can be imported without PyTorch."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.dtypes import DTYPES
from ...runtime.shelter import imported
from .. import pages
from ..base import Array, Frontend, Shape


def is_tensor(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


class Torch(Frontend):
    def adopt(self, name: str, x: object) -> Array | None:
        return x if is_tensor(x) else None

    def caller(self) -> Callable[..., Any]:
        if sys.modules["torch"].compiler.is_dynamo_compiling():
            from . import traced

            return traced.call
        return imported("tvmpatch.frontends.torch.dispatch").call

    def table(self, values: Any, like: Array) -> Array:
        return values if is_tensor(values) else sys.modules["torch"].tensor(np.array(values, float), device=like.device)

    def dtype(self, x: Array) -> str:
        return str(x.dtype).removeprefix("torch.")

    def gpu(self, x: Array) -> int | None:
        if not (x.is_cpu or x.is_cuda):
            raise ValueError(f"a tensor is on {x.device}; it must be on the CPU or a CUDA device")
        return x.device.index if x.is_cuda else None

    def context(self, x: Array) -> int:
        torch = sys.modules["torch"]
        return torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else torch.get_num_threads()

    def address(self, x: Array) -> int:
        return x.data_ptr()

    def is_dense(self, x: Array) -> bool:
        lazy = x.is_conj() or x.is_neg() or x._is_zerotensor()
        return x.is_contiguous() and not lazy and not x.data_ptr() % x.element_size()

    def dense(self, x: Array, dtype: str) -> Array:
        self.check_storage(x)
        return x if self.is_dense(x) and self.dtype(x) == dtype else self.empty(x.shape, dtype, x).copy_(x.detach())

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        """PyTorch's own storage, and never recycled memory: a program may resize it, free it or share it."""
        result = like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
        if math.prod(shape) * DTYPES[dtype].size >= pages.HUGE and like.is_cpu and self.is_plain(like):
            pages.ask_for_huge(result.data_ptr(), result.nbytes)
        return result

    def is_plain(self, *tensors: Array) -> bool:
        """Whether these have memory, and nothing is tracing or transforming the code that uses them."""
        torch = sys.modules["torch"]
        return not (
            torch.compiler.is_compiling()
            or torch._C._are_functorch_transforms_active()
            or torch._C._len_torch_dispatch_stack()
            or torch._C._is_torch_function_mode_enabled()
            or torch._C._is_tracing()
            or not all(map(self.has_memory, tensors))
        )

    def is_transformed(self) -> bool:
        """Whether torch.func or forward-mode differentiation is at work."""
        torch = sys.modules["torch"]
        return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0

    def is_watched(self, *arrays: Array) -> bool:
        learns = sys.modules["torch"].is_grad_enabled() and any(x.requires_grad for x in arrays)
        return learns or self.is_transformed() or not self.is_plain(*arrays)

    def intact(self, x: Array) -> Array:
        """For a tensor that PyTorch reads before a kernel does: PyTorch would crash on a freed storage."""
        if self.is_plain(x):
            self.check_storage(x)
        return x

    def has_memory(self, x: Array) -> bool:
        torch = sys.modules["torch"]
        return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta and torch._C._has_storage(x)

    def check_storage(self, x: Array) -> None:
        """A program may free or shrink the storage under a tensor, as FSDP does."""
        held, needed = x.untyped_storage().nbytes(), x.storage_offset() * x.element_size() + self._length(x)
        if held < needed and x.numel() and not x._is_zerotensor():
            raise ValueError(
                f"a tensor of shape {tuple(x.shape)} needs {needed} bytes, and its storage has only {held}"
            )

    def _length(self, x: Array) -> int:
        if x.is_contiguous():
            return x.nbytes
        return (sum((n - 1) * step for n, step in zip(x.shape, x.stride())) + 1) * x.element_size()

    def span(self, x: Array) -> pages.Span:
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
        recording = torch._C._is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        tangent = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        return bool(
            recording or tangent or (x.requires_grad and torch.is_grad_enabled()) or not torch._C._has_storage(x)
        )


TORCH = Torch()
