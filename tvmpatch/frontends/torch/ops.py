"""The kernels as `torch.library` operators: `torch.ops.tvmpatch.extract(inputs, family, dims)` and so on.

`family` is an operator's JSON without its sizes, which are in `dims` so that they can be symbolic. Saved programs hold
these calls. An operator that has several results, or is defined outside tvmpatch, goes by the name `any`.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from ...core.geometry import Dim
from ...core.op import OPS, Op
from ...core.plan import REMEMBERED, Plan, Shape, Spec
from .. import batching
from ..direct import DirectFrontend
from . import private
from .tensors import TENSORS

NAMES = (*(name for name, kind in OPS.items() if kind.__module__.startswith("tvmpatch.")), "any")
MOST_INPUTS = 8  # The operator `one_result` takes so many.

library = torch.library.Library("tvmpatch", "DEF")


@functools.lru_cache(REMEMBERED)
def _text(family: Op) -> str:
    return family.key


@functools.lru_cache(REMEMBERED)
def _family(text: str) -> Op:
    return Op.from_json(json.loads(text))


def pack(op: Op) -> tuple[str, list[Dim]]:
    return _text(op.with_dims(None for _ in op.dims)), list(op.dims)


def unpack(family: str, dims: Sequence[Dim]) -> Op:
    return _family(family).with_dims(dims)


def listed(results: Any) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


def call(op: Op, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if any(map(private.is_legacy_batched, inputs)):
        padded = [*inputs, *[None] * (MOST_INPUTS - len(inputs))]
        return [torch.ops.tvmpatch.one_result(*padded, *pack(op), i) for i in range(len(op.results))]
    tell_counters()
    name = op.name if op.name in NAMES and len(op.results) == 1 else "any"
    return listed(getattr(torch.ops.tvmpatch, name).default(list(inputs), *pack(op)))


@functools.lru_cache(REMEMBERED)
def _signature(family: str, dims: tuple[int, ...]) -> tuple[Op, list[Shape], Sequence[Spec]]:
    op = unpack(family, dims)
    return op, [buffer.shape for buffer in op.inputs], Plan.of(op, ()).results


def checked(inputs: Sequence[Tensor], family: str, dims: Iterable[int]) -> tuple[Op, Sequence[Spec]]:
    """The operator and its results, if the inputs have its shapes."""
    op, shapes, wanted = _signature(family, tuple(dims))
    if [x.shape for x in inputs] != shapes:
        raise ValueError(f"the inputs must have the shapes {shapes}, got {[tuple(x.shape) for x in inputs]}")
    return op, wanted


def _run(inputs: list[Tensor], family: str, dims: list[int], out: Tensor | None = None) -> list[Tensor]:
    op, wanted = checked(inputs, family, dims)
    if any(x.device != inputs[0].device for x in inputs[1:]):
        raise ValueError(f"the inputs must be on one device, got {[str(x.device) for x in inputs]}")
    results = TENSORS.results(wanted if out is None else [Spec(tuple(out.shape), wanted[0].dtype)], inputs, out)
    DirectFrontend.run(TENSORS, op, inputs, results)  # The dispatcher has told the profiler.
    return results


def _fake(inputs: list[Tensor], family: str, dims: list[Dim]) -> list[Tensor]:
    # Inductor always comes here before it compiles a call.
    private.tell_inductor(getattr(torch.ops.tvmpatch, name).default for name in NAMES)
    return [inputs[0].new_empty(each.shape, dtype=getattr(torch, each.dtype)) for each in unpack(family, dims).results]


def _vmap(
    info: Any, in_dims: Any, inputs: list[Tensor], family: str, dims: list[Dim]
) -> tuple[list[Tensor], list[int]]:
    # PyTorch's aliases for these have no rules under vmap.
    xp = SimpleNamespace(moveaxis=torch.movedim, broadcast_to=Tensor.expand, stack=torch.stack)
    return batching.mapped(xp, call, unpack(family, dims), inputs, in_dims[0])


def _flops(inputs: Any, family: str, dims: list[Dim], *out: Any, **shapes: Any) -> Dim:
    return unpack(family, dims).flops


def _register(name: str) -> None:
    def given(results: Any) -> Any:
        return results if name == "any" else results[0]

    returned = "Tensor[]" if name == "any" else "Tensor"
    library.define(
        f"{name}(Tensor[] inputs, str family, SymInt[] dims) -> {returned}", tags=torch.Tag.pt2_compliant_tag
    )
    library.impl(name, lambda *arguments: given(_run(*arguments)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tvmpatch::{name}", lambda *arguments: given(_fake(*arguments)), lib=library)
    torch.library.register_vmap(f"tvmpatch::{name}", lambda *arguments: (*map(given, _vmap(*arguments)),), lib=library)


for _name in NAMES:
    _register(_name)


def _fill(inputs: list[Tensor], family: str, dims: list[int], out: Tensor) -> None:
    """An operator of one result into `out`, which may be a reshape of it."""
    (result,) = unpack(family, dims).results
    if out.nbytes != result.nbytes:
        raise ValueError(f"out must hold an array of shape {result.shape}, got {tuple(out.shape)}")
    _run(inputs, family, dims, out)


library.define(
    "fill(Tensor[] inputs, str family, SymInt[] dims, Tensor(a!) out) -> ()", tags=torch.Tag.pt2_compliant_tag
)
library.impl("fill", _fill, "CompositeExplicitAutograd")
torch.library.register_fake("tvmpatch::fill", lambda *_: None, lib=library)

_counted = [getattr(torch.ops.tvmpatch, name) for name in (*NAMES, "fill")]
flop_counter.register_flop_formula(_counted)(_flops)


def tell_counters() -> None:
    """A running `FlopCounterMode` may have copied the formulas before the first call registered ours."""
    for mode in private.dispatch_modes():
        counter = getattr(mode, "counter", None)
        if isinstance(counter, flop_counter.FlopCounterMode):
            counter.flop_registry = {op: flop_counter.flop_registry[op] for op in _counted} | counter.flop_registry


def _one_result(*arguments: Any) -> Tensor:
    """One result of any operator, on inputs that are not in a list. Autograd's own vmap can loop over no other kind."""
    *inputs, family, dims, result = arguments
    return call(unpack(family, dims), [x for x in inputs if x is not None])[result]


_inputs = ", ".join(f"Tensor? x{i}" for i in range(MOST_INPUTS))
library.define(f"one_result({_inputs}, str family, SymInt[] dims, int result) -> Tensor")
library.impl("one_result", _one_result, "CompositeImplicitAutograd")
