"""All that tvmpatch takes from PyTorch beyond its public interface, and the check of its version.

Releases add and drop these names. So each has a stand-in, which is slower, or does without one feature.
"""

import contextlib
import functools
import importlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

OLDEST = (2, 6)
VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

if VERSION < OLDEST:
    raise RuntimeError(f"tvmpatch needs PyTorch {OLDEST[0]}.{OLDEST[1]} or newer, and this is {torch.__version__}")


def _find(name: str, stand_in: Any = None) -> Any:
    """A name like "torch._C:_is_tracing"."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return stand_in


def _perhaps() -> bool:
    """Where PyTorch cannot be asked whether it watches, a call goes through its dispatcher, which is always right."""
    return True


is_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)
is_deterministic = _find("torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
_in_a_transform = _find("torch._C:_are_functorch_transforms_active", _perhaps)
_in_a_dispatch_mode = _find("torch._C:_len_torch_dispatch_stack", _perhaps)
_in_a_function_mode = _find("torch._C:_is_torch_function_mode_enabled", _perhaps)
dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)


check = _find("torch:_check", lambda *_: None)  # It tells a compiler a fact about sizes that come from data.


def bare_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, without the time that it spends on `torch.func`."""
    return super(torch.autograd.Function, function).apply


def keep_stream_busy(cycles: int) -> None:
    """Delay the current CUDA stream, for the checks of a kernel's order in it."""
    _find("torch.cuda:_sleep", lambda _: None)(cycles)


def is_observed() -> bool:
    """Whether something is tracing or transforming the running code."""
    return bool(_in_a_transform() or _in_a_dispatch_mode() or _in_a_function_mode() or is_tracing())


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return _in_a_transform() or in_forward_mode()


def in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_profiling() -> bool:
    return getattr(profiler, "_is_profiler_enabled", True)


def is_recording_a_graph() -> bool:
    return is_tracing() or any(type(mode).__name__ == "ProxyTorchDispatchMode" for mode in dispatch_modes())


def _has_an_address(x: Tensor) -> bool:
    try:
        x.untyped_storage().data_ptr()
    except RuntimeError:
        return False
    return True


has_storage = _find("torch._C:_has_storage", _has_an_address)
# Forward mode makes such tensors, with no memory.
is_zero_tensor = _find("torch:Tensor._is_zerotensor", lambda x: False)
is_legacy_batched = _find("torch._C:_functorch.is_legacy_batchedtensor", lambda x: False)
profiled = _find("torch._C:_profiler._RecordFunctionFast", contextlib.nullcontext)


def _current_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


current_stream = _find("torch._C:_cuda_getCurrentRawStream", _current_stream)  # It makes no `Stream` object.


def _empty_strided(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# It is twice as fast as the public one.
empty_on_cpu = _find("torch._C:_dynamo.guards._empty_strided_cpu", _empty_strided)
_use_count = _find("torch._C:_storage_Use_Count")
counts_storage_users = _use_count is not None and hasattr(torch.UntypedStorage(), "_cdata")


def storage_users(storage: Any) -> int:
    """Count a storage's tensors, and one more for its Python object."""
    return _use_count(storage._cdata)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hide some code from `torch.jit.trace`."""
    current = _find("torch._C:_get_tracing_state")
    change = _find("torch._C:_set_tracing_state")
    if not (current and change):
        raise NotImplementedError(f"tvmpatch cannot be traced by PyTorch {torch.__version__}; use torch.export")
    state = current()
    change(None)
    try:
        yield
    finally:
        change(state)


def register_autograd(library: Any, name: str, backward: Any, setup: Any, check: Callable[..., None]) -> None:
    """As `torch.library.register_autograd` does, but `check` first sees the operator's arguments."""
    make = _find("torch._library.autograd:make_autograd_impl")
    info = _find("torch._library.autograd:Info")
    if not (make and info):
        torch.library.register_autograd(f"{library.ns}::{name}", backward, setup_context=setup, lib=library)
        return
    formula = make(getattr(getattr(torch.ops, library.ns), name).default, info(backward, setup))

    def kernel(keys: Any, *arguments: Any) -> Any:
        check(*arguments)
        return formula(keys, *arguments)

    library.impl(name, kernel, "Autograd", with_keyset=True)


def register_for_onnx(operator: Any, decomposition: Callable[..., Any]) -> None:
    """Fake tensors would use a decomposition too, unless the operator is also listed as having a kernel for them."""
    tables = _find("torch._decomp:decomposition_table"), _find("torch._decomp:meta_table")
    if None not in tables:
        for table in tables:
            table[operator] = decomposition


def traced_opset() -> int:
    """The opset of the running `torch.onnx.export(dynamo=False)`. Its settings moved in PyTorch 2.9."""
    settings = _find("torch.onnx._internal.torchscript_exporter._globals:GLOBALS") or _find(
        "torch.onnx._globals:GLOBALS"
    )
    if settings is None:
        raise NotImplementedError(f"with PyTorch {torch.__version__}, export to ONNX with dynamo=True")
    return settings.export_onnx_opset_version


def exported_opset() -> int:
    """The opset of the running `torch.onnx.export(dynamo=True)`, which only that call's own frame tells. Failing that,
    the exporter converts the graph from opset 18 to the one that was asked for."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "torch.onnx._internal.exporter._compat":
            return frame.f_locals.get("opset_version") or 18
    return 18


INDUCTOR = "torch._inductor.lowering"


def tell_inductor(operators: Iterable[Any]) -> None:
    """Tell Inductor to call the operators as they are. Where `CI` is set, it would refuse them for their decompositions
    into ONNX. It takes seconds to import, so it is told only once it is there."""
    if INDUCTOR in sys.modules:
        for operator in operators:
            _make_fallback(operator)


@functools.cache
def _make_fallback(operator: Any) -> None:
    lowering = importlib.import_module(INDUCTOR)  # Another thread may still be importing it.
    # Keeping the eager layouts only spares copies. Before 2.8 that name is missing, or means something else.
    keep_layouts = getattr(lowering, "constrain_to_fake_tensors", None) if VERSION >= (2, 8) else None
    if hasattr(lowering, "make_fallback"):
        lowering.make_fallback(operator, keep_layouts, False)
