"""The kernels as `torch.library` operators: `torch.ops.tvmpatch.extract(inputs, family, dims)` and so on.

`family` is a workload's JSON without its sizes, which are in `dims` so that they can be symbolic.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import jit
from ..core.geometry import Dim
from ..core.workload import OPS, Workload
from ..runtime import arrays

_library = torch.library.Library("tvmpatch", "DEF")


@functools.lru_cache(jit.REMEMBERED)
def _text(family: Workload) -> str:
    return family.key


@functools.lru_cache(jit.REMEMBERED)
def _family(text: str) -> Workload:
    return Workload.from_json(json.loads(text))


def pack(w: Workload) -> tuple[str, list[Dim]]:
    return _text(w.with_dims(None for _ in w.dims)), list(w.dims)


def unpack(family: str, dims: Sequence[Dim]) -> Workload:
    return _family(family).with_dims(dims)


def call(w: Workload, inputs: Sequence[Tensor]) -> Tensor:
    if any(map(torch._C._functorch.is_legacy_batchedtensor, inputs)):
        return torch.ops.tvmpatch.apart(*[*inputs, None, None][:3], *pack(w))
    return getattr(torch.ops.tvmpatch, w.op).default(list(inputs), *pack(w))


@functools.lru_cache(jit.REMEMBERED)
def _signature(family: str, dims: tuple[int, ...]) -> tuple[Workload, list[tuple[int, ...]], tuple[int, ...], str]:
    w = unpack(family, dims)
    return w, [buffer.shape for buffer in w.inputs], w.output.shape, w.output.dtype


def _run(inputs: list[Tensor], family: str, dims: list[int], out: Tensor | None = None) -> Tensor:
    w, shapes, shape, dtype = _signature(family, tuple(dims))
    if [x.shape for x in inputs] != shapes:
        raise ValueError(f"the inputs must have the shapes {shapes}, got {[tuple(x.shape) for x in inputs]}")
    if any(x.device != inputs[0].device for x in inputs[1:]):
        raise ValueError(f"the inputs must be on one device, got {[str(x.device) for x in inputs]}")
    result = arrays.result(arrays.TORCH, shape if out is None else tuple(out.shape), dtype, inputs, out)
    jit.run(w, arrays.TORCH, inputs, result)
    return result


def _fake(inputs: list[Tensor], family: str, dims: list[Dim]) -> Tensor:
    output = unpack(family, dims).output
    return inputs[0].new_empty(output.shape, dtype=getattr(torch, output.dtype))


def _vmap(info: Any, in_dims: Any, inputs: list[Tensor], family: str, dims: list[Dim]) -> tuple[Tensor, int]:
    """The mapped axis joins the batch, so one launch serves. A window's weights have no batch to join."""
    w, size = unpack(family, dims), info.batch_size
    mapped = [x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0) for x, dim in zip(inputs, in_dims[0])]
    if w.weights == "array" and in_dims[0][1] is not None:
        return torch.stack([call(w, each) for each in zip(*mapped)]), 0

    def join(x: Tensor, axes: list[str]) -> Tensor:
        return x.movedim(0, axes.index("n")).flatten(axes.index("n"), axes.index("n") + 1)

    joined = [join(x, list(b.axes)) if "n" in b.axes else plain for x, plain, b in zip(mapped, inputs, w.inputs)]
    batch = list(w.output.axes).index("n")
    return call(w._replace(batch=size * w.batch), joined).unflatten(batch, (size, w.batch)), batch


for _op in OPS:
    _library.define(f"{_op}(Tensor[] inputs, str family, SymInt[] dims) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
    _library.impl(_op, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tvmpatch::{_op}", _fake, lib=_library)
    torch.library.register_vmap(f"tvmpatch::{_op}", _vmap, lib=_library)


def _fill(inputs: list[Tensor], family: str, dims: list[int], out: Tensor) -> None:
    """Any of the operators, into `out`, which may be a reshape of its result."""
    output = unpack(family, dims).output
    if out.nbytes != output.nbytes:
        raise ValueError(f"out must hold an array of shape {output.shape}, got {tuple(out.shape)}")
    _run(inputs, family, dims, out)


_library.define(
    "fill(Tensor[] inputs, str family, SymInt[] dims, Tensor(a!) out) -> ()", tags=torch.Tag.pt2_compliant_tag
)
_library.impl("fill", _fill, "CompositeExplicitAutograd")
torch.library.register_fake("tvmpatch::fill", lambda *_: None, lib=_library)


def _apart(a: Tensor, b: Tensor | None, c: Tensor | None, family: str, dims: list[Dim]) -> Tensor:
    """Any of the operators, on inputs that are not in a list. Autograd's own vmap can loop over no other kind."""
    return call(unpack(family, dims), [x for x in (a, b, c) if x is not None])


_library.define("apart(Tensor a, Tensor? b, Tensor? c, str family, SymInt[] dims) -> Tensor")
_library.impl("apart", _apart, "CompositeImplicitAutograd")
