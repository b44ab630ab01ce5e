"""The kernels as `torch.library` operators: `torch.ops.tvmpatch.extract(inputs, family, dims)` and so on.

`family` is an operator's JSON without its sizes, which are in `dims` so that they can be symbolic. Saved programs hold
these calls. An operator that has several results, or is defined outside tvmpatch, goes by the name `any`.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.geometry import Dim
from ...core.op import OPS, Op
from ...core.plan import REMEMBERED, Plan, Shape, Spec
from .. import arrays
from .tensors import TORCH

NAMES = (*(name for name, kind in OPS.items() if kind.__module__.startswith("tvmpatch.")), "any")
APART = 8  # the most inputs of the operator `apart`

_library = torch.library.Library("tvmpatch", "DEF")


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
    if any(map(torch._C._functorch.is_legacy_batchedtensor, inputs)):
        apart = [*inputs, *[None] * (APART - len(inputs))]
        return [torch.ops.tvmpatch.apart(*apart, *pack(op), i) for i in range(len(op.results))]
    name = op.name if op.name in NAMES and len(op.results) == 1 else "any"
    return listed(getattr(torch.ops.tvmpatch, name).default(list(inputs), *pack(op)))


@functools.lru_cache(REMEMBERED)
def _signature(family: str, dims: tuple[int, ...]) -> tuple[Op, list[Shape], Sequence[Spec]]:
    op = unpack(family, dims)
    return op, [buffer.shape for buffer in op.inputs], Plan.of(op, ()).results


def _run(inputs: list[Tensor], family: str, dims: list[int], out: Tensor | None = None) -> list[Tensor]:
    op, shapes, wanted = _signature(family, tuple(dims))
    if [x.shape for x in inputs] != shapes:
        raise ValueError(f"the inputs must have the shapes {shapes}, got {[tuple(x.shape) for x in inputs]}")
    if any(x.device != inputs[0].device for x in inputs[1:]):
        raise ValueError(f"the inputs must be on one device, got {[str(x.device) for x in inputs]}")
    results = arrays.results(TORCH, wanted if out is None else [Spec(tuple(out.shape), wanted[0].dtype)], inputs, out)
    TORCH.run(op, inputs, results)
    return results


def _fake(inputs: list[Tensor], family: str, dims: list[Dim]) -> list[Tensor]:
    return [inputs[0].new_empty(each.shape, dtype=getattr(torch, each.dtype)) for each in unpack(family, dims).results]


def _vmap(
    info: Any, in_dims: Any, inputs: list[Tensor], family: str, dims: list[Dim]
) -> tuple[list[Tensor], list[int]]:
    """The mapped axis joins the batch, so one launch serves; unless an array that needs it has no batch to join."""
    op, size = unpack(family, dims), info.batch_size
    mapped = [x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0) for x, dim in zip(inputs, in_dims[0])]
    needs = [*(buffer for buffer, dim in zip(op.inputs, in_dims[0]) if dim is not None), *op.results]
    if any("n" not in buffer.axes for buffer in needs):
        return [*map(torch.stack, zip(*(call(op, each) for each in zip(*mapped))))], [0] * len(op.results)

    def join(x: Tensor, axes: list[str]) -> Tensor:
        return x.movedim(0, axes.index("n")).flatten(axes.index("n"), axes.index("n") + 1)

    joined = [join(x, list(b.axes)) if "n" in b.axes else plain for x, plain, b in zip(mapped, inputs, op.inputs)]
    results, batches = call(op.replace(batch=size * op.batch), joined), [list(b.axes).index("n") for b in op.results]
    return [x.unflatten(batch, (size, op.batch)) for x, batch in zip(results, batches)], batches


def _register(name: str) -> None:
    def given(results: Any) -> Any:
        return results if name == "any" else results[0]

    returned = "Tensor[]" if name == "any" else "Tensor"
    _library.define(
        f"{name}(Tensor[] inputs, str family, SymInt[] dims) -> {returned}", tags=torch.Tag.pt2_compliant_tag
    )
    _library.impl(name, lambda *arguments: given(_run(*arguments)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tvmpatch::{name}", lambda *arguments: given(_fake(*arguments)), lib=_library)
    torch.library.register_vmap(f"tvmpatch::{name}", lambda *arguments: (*map(given, _vmap(*arguments)),), lib=_library)


for _name in NAMES:
    _register(_name)


def _fill(inputs: list[Tensor], family: str, dims: list[int], out: Tensor) -> None:
    """An operator of one result into `out`, which may be a reshape of it."""
    (result,) = unpack(family, dims).results
    if out.nbytes != result.nbytes:
        raise ValueError(f"out must hold an array of shape {result.shape}, got {tuple(out.shape)}")
    _run(inputs, family, dims, out)


_library.define(
    "fill(Tensor[] inputs, str family, SymInt[] dims, Tensor(a!) out) -> ()", tags=torch.Tag.pt2_compliant_tag
)
_library.impl("fill", _fill, "CompositeExplicitAutograd")
torch.library.register_fake("tvmpatch::fill", lambda *_: None, lib=_library)


def _apart(*arguments: Any) -> Tensor:
    """One result of any operator, on inputs that are not in a list. Autograd's own vmap can loop over no other kind."""
    *inputs, family, dims, result = arguments
    return call(unpack(family, dims), [x for x in inputs if x is not None])[result]


_library.define(
    f"apart({''.join(f'Tensor? x{i}, ' for i in range(APART))}str family, SymInt[] dims, int result) -> Tensor"
)
_library.impl("apart", _apart, "CompositeImplicitAutograd")
