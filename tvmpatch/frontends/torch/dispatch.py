"""A public function's call on tensors."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.plan import PLANNERS, Spec, explaining, plan, remembered_plan
from .. import arrays
from ..calls import with_tables
from . import autograd, jit, onnx, ops, private
from .tensors import TORCH

# PyTorch's first allocation takes C++ locks without the GIL, and a child forked meanwhile would wait for them for ever.
# A fork waits for this import, and so would come at just that moment.
TORCH.empty((1,), "float32", torch.from_numpy(np.zeros(1)))


def call(name: str, given: dict[str, Any], options: dict[str, Any], out: Any) -> Any:
    with explaining(PLANNERS[name].label):
        tensors = _tensors(name, given)
        if private.is_tracing():
            results = jit.call(name, tensors, options)
            return arrays.returned(
                results if out is None else [*map(Tensor.copy_, arrays.outs(out, len(results)), results)]
            )
        specs = {key: Spec(tuple(x.shape), TORCH.dtype(x)) for key, x in tensors.items()}
        plain = TORCH.is_plain(*tensors.values())
        op, operands, wanted = (remembered_plan if plain else plan)(name, specs, options)
        inputs = [tensors[operand] for operand in operands]
        if exporting := not plain and onnx.is_exporting():
            onnx.check(op, inputs)
        if out is None:
            return arrays.returned(autograd.run(op, inputs, wanted, plain))
        outs = arrays.outs(out, len(wanted))
        for spec, each in zip(wanted, outs):
            _check_dense(arrays.adopt_all({"the input": inputs[0], "out": each})[1])
            arrays.check_out(TORCH, *spec, each)
        if plain := plain and all(map(TORCH.has_memory, outs)):
            arrays.results(TORCH, wanted, list(tensors.values()), out)
        if plain and not TORCH.is_watched(*inputs, *outs):
            TORCH.run(op, inputs, outs)
        elif len(outs) > 1 or exporting or TORCH.is_transformed() or autograd.is_needed(*inputs, *outs):
            for each, result in zip(outs, autograd.run(op, inputs, wanted, plain)):
                each.copy_(result)
        else:
            torch.ops.tvmpatch.fill(autograd.shaped(op, inputs), *ops.pack(op), out)
        return out


def _tensors(name: str, given: dict[str, Any]) -> dict[str, Tensor]:
    """The array arguments, checked to be on one device. Under autocast, the floats take the widest type,
    and positions at least float32."""
    given = with_tables(name, given)
    _check_dense(tensors := arrays.adopt_all(given)[1])
    if len(tensors) > 1 and not tensors[0].is_meta and torch.is_autocast_enabled(tensors[0].device.type):
        mixed = {key: x for key, x in given.items() if key not in PLANNERS[name].tables and x.is_floating_point()}
        own = {key: mixed.pop(key) for key in PLANNERS[name].positions if key in mixed}
        given = given | {key: TORCH.intact(x).float() for key, x in own.items() if x.itemsize < 4}
        widest = functools.reduce(torch.promote_types, (x.dtype for x in mixed.values()), torch.bool)
        return given | {key: TORCH.intact(x).to(widest) for key, x in mixed.items()}
    return given


def _check_dense(tensors: list[Tensor]) -> None:
    if any(x.layout != torch.strided or x.is_nested for x in tensors):
        raise TypeError("a tensor must be dense, not sparse or nested")
