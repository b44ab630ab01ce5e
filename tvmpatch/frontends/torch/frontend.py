"""A public function's call on tensors: eager, under a transform, or while a graph is being made."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.op import Op
from ...core.plan import Plan, Planner, Spec, plan
from .. import warm
from ..base import Arrays, outs, returned
from ..libraries import is_tensor
from . import autograd, chains, onnx, ops, private, recomputed, tracing
from .tensors import Tensors


class Torch(Tensors):
    def arguments(self, planner: Planner, given: Arrays) -> Arrays:
        tensors = super().arguments(planner, given)
        _check_dense(list(tensors.values()))
        first = next(iter(tensors.values()))
        if len(tensors) > 1 and not first.is_meta and torch.is_autocast_enabled(first.device.type):
            return tensors | self._autocast(planner, tensors)
        return tensors

    def _autocast(self, planner: Planner, tensors: Arrays) -> Arrays:
        """The floats take the widest of their types, and positions at least float32."""
        floats = {key: x for key, x in tensors.items() if key not in planner.tables and x.is_floating_point()}
        positions = {key: floats.pop(key) for key in planner.positions if key in floats}
        widest = functools.reduce(torch.promote_types, (x.dtype for x in floats.values()), torch.bool)
        widened = {key: self.intact(x).float() for key, x in positions.items() if x.itemsize < 4}
        return widened | {key: self.intact(x).to(widest) for key, x in floats.items()}

    def plan(self, name: str, arrays: Arrays, options: dict[str, Any]) -> Plan:
        if self.is_plain(*arrays.values()):
            return super().plan(name, arrays, options)
        if private.is_tracing():
            return tracing.traced_plan(name, arrays, options)
        # The sizes may be symbols, so this plan is not remembered.
        return plan(name, {key: Spec(tuple(x.shape), self.dtype(x)) for key, x in arrays.items()}, options)

    def execute(self, plan: Plan, arrays: Arrays, out: Any) -> Any:
        if private.is_tracing():
            results = tracing.execute(plan, arrays)
            return returned(results if out is None else list(map(Tensor.copy_, outs(out, len(results)), results)))
        inputs = [arrays[operand] for operand in plan.operands]
        is_plain = self.is_plain(*arrays.values())
        if not is_plain and onnx.is_exporting():
            onnx.check(plan.op, inputs)
        if out is None:
            return returned(autograd.run(plan.op, inputs, plan.results, is_plain))
        self._fill(plan, arrays, out, is_plain)
        return out

    def _fill(self, plan: Plan, arrays: Arrays, out: Any, is_plain: bool) -> None:
        """A kernel writes into `out` only if nothing watches. Otherwise PyTorch must see the write."""
        op, operands, wanted = plan
        inputs = [arrays[operand] for operand in operands]
        results = outs(out, len(wanted))
        for spec, result in zip(wanted, results):
            _check_dense(self.adopt_all({"the input": inputs[0], "out": result}))
            self.check_out(*spec, result)
        is_plain = is_plain and all(map(self.has_memory, results))
        if is_plain:
            self.results(wanted, list(arrays.values()), out)
        needs_autograd = self.is_transformed() or autograd.is_needed(*inputs, *results)
        if is_plain and not needs_autograd:
            self.run(op, inputs, results)
        elif needs_autograd or len(results) > 1 or onnx.is_exporting():
            for result, computed in zip(results, autograd.run(op, inputs, wanted, is_plain)):
                result.copy_(computed)
        else:
            torch.ops.tvmpatch.fill(autograd.shaped(op, inputs), *ops.pack(op), out)

    def launcher(self, op: Op, inputs: Sequence[Tensor], result: Tensor) -> warm.Launcher | None:
        return autograd.launcher(op, inputs, result)

    # What the layers need of PyTorch

    def is_exporting_to_onnx(self) -> bool:
        return onnx.is_exporting()

    def can_chain(self, pairs: Any, coords: Any) -> bool:
        """Whether a lookup is eager, and needs a gradient for the stored pairs but none for the coordinates."""
        if not (is_tensor(coords) and self.is_plain(pairs, coords)) or self.is_transformed():
            return False
        return torch.is_grad_enabled() and pairs.requires_grad and not coords.requires_grad

    def chained(self, lookup: Callable[..., Tensor], pairs: Tensor, coords: Tensor, options: Any) -> Sequence[Tensor]:
        """A lookup's costs, and the pairs for the next lookup to read: see `chains`."""
        return chains.Link.apply(lookup, pairs, coords, options)

    def recomputed_product(self, make: Callable[..., Tensor], weight: Tensor, *inputs: Tensor) -> Tensor:
        """`weight @ make(*inputs)`, whose second factor is not kept for the backward pass: see `recomputed`."""
        return recomputed.Product.apply(make, weight, *inputs)

    def shapes_in_graph(self, table: Tensor, pixels: Any) -> list[list[Any]]:
        """A table's heights and widths, as sizes that a graph reads from it in each run."""
        if torch.jit.is_tracing():
            return [list(row.unbind()) for row in table.long().unbind()]
        rows = table.tolist()
        for row in rows:
            for size in row:
                private.check(size >= 1)
        total = sum([math.prod(row) for row in rows])
        private.check(total == pixels, lambda: "the shapes must add up to the pixels")
        return rows


def _check_dense(tensors: list[Tensor]) -> None:
    if any(x.layout != torch.strided or x.is_nested for x in tensors):
        raise TypeError("a tensor must be dense, not sparse or nested")


TORCH = Torch()

# PyTorch's first allocation takes C++ locks without the GIL, and a child forked meanwhile would wait for them for ever.
# A fork waits for this import, and so would come at just that moment.
TORCH.empty((1,), "float32", torch.from_numpy(np.zeros(1)))
