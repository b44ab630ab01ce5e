"""Many lookups in one large array, whose gradients all add into one array.

Autograd would clear an array for each lookup, and then sum them. Here each lookup also gives the large array back, for
the next lookup to read. So a backward pass hands one gradient down that chain, and each lookup adds to it in place.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.op import Op
from ...core.plan import REMEMBERED, Spec, remembered_plan
from . import autograd
from .tensors import TENSORS


class Link(torch.autograd.Function):
    """One lookup in the chain."""

    @staticmethod
    def forward(
        ctx: Any, lookup: Callable[..., Tensor], pairs: Tensor, coords: Tensor, options: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(coords)
        ctx.call = lookup.__name__, Spec(tuple(pairs.shape), TENSORS.dtype(pairs)), options
        return lookup(pairs, coords, *options), pairs.detach()

    @staticmethod
    def backward(ctx: Any, d_costs: Tensor | None, d_pairs: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_costs is None:
            return None, d_pairs, None, None
        name, pairs, options = ctx.call
        (coords,) = ctx.saved_tensors
        specs = {"pairs": pairs, "coords": (tuple(coords.shape), TENSORS.dtype(coords))}
        op = remembered_plan(name, specs, dict(zip(("size", "levels", "radius", "dtype"), options))).op
        gradient, adding = _gradients(op)
        if d_pairs is not None and not TENSORS.is_watched(d_costs, d_pairs):
            TENSORS.run(adding, [d_costs, coords], [d_pairs])
            return None, d_pairs, None, None
        (own,) = autograd.run(gradient, [d_costs, coords], [pairs], TENSORS.is_plain(d_costs))
        return None, own if d_pairs is None else own + d_pairs, None, None


@functools.lru_cache(REMEMBERED)
def _gradients(op: Op) -> tuple[Op, Op]:
    """The operator that gives the pairs' gradient, and the one that adds it in place."""
    gradient = op.gradients["pairs"].op
    return gradient, gradient.become("add_to_pairs")
