"""A public function's call on tensors."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import jit
from ..api.plan import Spec, explaining, plan, remembered_plan, with_table
from ..runtime import arrays
from . import autograd, ops


def call_with_tensors(
    name: str, label: str, given: dict[str, Any], options: dict[str, Any], out: Tensor | None
) -> Tensor:
    with explaining(label):
        tensors = _tensors(name, given, out)
        specs = {key: Spec(tuple(x.shape), arrays.TORCH.dtype(x)) for key, x in tensors.items()}
        plain = arrays.TORCH.is_plain(*tensors.values())
        w, operands, shape = (remembered_plan if plain else plan)(name, specs, options)
        inputs = [tensors[operand] for operand in operands]
        if out is None:
            return autograd.run(w, inputs, shape)
        arrays.check_out(arrays.TORCH, shape, w.result_type, out)
        if plain := plain and arrays.TORCH.has_memory(out):
            arrays.result(arrays.TORCH, shape, w.result_type, list(tensors.values()), out)
        if arrays.TORCH.is_transformed() or (torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, out))):
            return out.copy_(autograd.run(w, inputs, shape))
        if plain:
            jit.run(w, arrays.TORCH, inputs, out)
        else:
            torch.ops.tvmpatch.fill(autograd.shaped(w, inputs), *ops.pack(w), out)
        return out


def _tensors(name: str, given: dict[str, Any], out: Tensor | None) -> dict[str, Tensor]:
    """The array arguments, checked to be dense tensors on one device. Under autocast, they take the widest type."""
    given = with_table(name, given)
    _, tensors = arrays.adopt_all(given if out is None else {**given, "out": out})
    if any(x.layout != torch.strided or x.is_nested for x in tensors):
        raise TypeError("a tensor must be dense, not sparse or nested")
    mixed = name != "combine" and len({x.dtype for x in given.values()}) > 1
    if mixed and not tensors[0].is_meta and torch.is_autocast_enabled(tensors[0].device.type):
        widest = functools.reduce(torch.promote_types, (x.dtype for x in given.values()))
        return {key: arrays.TORCH.intact(x).to(widest) for key, x in given.items()}
    return given
