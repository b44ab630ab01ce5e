"""Naming the call that gave a kernel, as an entry of a workload file. Each guess is proved by planning it again."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from ..core.op import Op
from ..core.plan import Plan, Spec
from ..ops import PairsLookup, Pyramid, PyramidLookup
from . import arguments, entries

Fields = dict[str, Any]

GRADIENTS: list[Fields] = [{}, {"grad": 0}, {"grad": 1}, {"grad": 2}]


class Calls:
    """The calls that a program has planned."""

    def __init__(self) -> None:
        self._origins: dict[str, Fields] = {}  # These are functions with their arguments, but for their arrays.
        self._unread: list[tuple[Fields, dict[str, Spec], Plan]] = []
        self._known: dict[Op, Fields] = {}
        self._pyramids: dict[tuple[Any, ...], Any] = {}  # A block's lookup does not tell its features' shape.

    def add(self, planner: str, specs: dict[str, Spec], options: Fields, planned: Plan) -> None:
        op = planned.op
        origin = arguments.described(planner, options, op)
        self._origins.setdefault(json.dumps(origin | dict.fromkeys(op.constants, "any")), origin)
        if all(type(dim) is int for dim in op.dims):
            self._unread.append((origin, specs, planned))

    def fields(self, op: Op) -> Fields:
        """An entry's keys for a kernel that ran. Failing a call, they are the operator's own fields."""
        while self._unread:
            self._read(*self._unread.pop(0))
        found = next(self._by_buffers(op), None) or self._known.get(op)
        if found is None:
            return {"op": entries.KERNEL, entries.KERNEL: op.to_json()}
        return {key: value for key, value in found.items() if (key, value) != ("dtype", "float32")}

    def block(self, op: Any) -> tuple[Fields, list[Op]] | None:
        """If that kernel is a block's lookup: the block's entry, and its other kernels."""
        if isinstance(op, Pyramid) and op.scaled and not op.adjoint:
            self._pyramids[op.size, op.levels] = op
        if not isinstance(op, PairsLookup | PyramidLookup) or (op.size, op.levels) not in self._pyramids:
            return None
        pyramid = self._pyramids[op.size, op.levels]
        fields = {
            "op": "CorrBlock" if op.rank == 2 else "CorrBlock1D",
            "shape": [op.batch, pyramid.channels, *(pyramid.rows, *op.size)[-2:]],
            **({} if op.dtype == "float32" else {"dtype": op.dtype}),
            "num_levels": op.levels,
            "radius": -op.shifts[0][0],
            "stored": isinstance(op, PairsLookup),
        }
        *others, costs = (entry.op for entry in entries.parse_all([{"name": "block", **fields}], "a block"))
        return (fields, others) if costs == op else None

    def _by_buffers(self, op: Op) -> Iterator[Fields]:
        """A sliding window's image is one of its buffers. So this also names calls that were planned on symbols."""
        shapes = {buffer.shape: None for buffer in (*op.inputs, *op.results)}
        for grad, origin, shape in itertools.product(GRADIENTS[:3], reversed(list(self._origins.values())), shapes):
            fields = {"op": origin["op"], "shape": list(shape), "dtype": op.dtype, **origin, **grad}
            if _kernel_of(fields) == op:
                yield fields

    def _read(self, origin: Fields, specs: dict[str, Spec], planned: Plan) -> None:
        """Learn the kernels of a call whose shapes are known: its own and its gradients', in all their layouts."""
        first = next(iter(specs.values()))
        images = [
            {"op": origin["op"], "shape": list(shape), "dtype": first.dtype} for shape in (first.shape, planned.shape)
        ]
        plain = [image | origin for image in images]
        guesses = itertools.chain(plain, (_with_inputs(each, specs) for each in plain))
        fields = next((each for each in guesses if _kernel_of(each) == planned.op.without_constants), None)
        if fields is None:
            return
        for grad in GRADIENTS:
            op = _kernel_of(fields | grad)
            if op is None:
                continue
            self._known[op] = fields | grad
            for other in op.layouts:
                self._known.setdefault(other, fields | grad | {"layout": entries.changed_fields(op, other)})


def _kernel_of(fields: Fields) -> Op | None:
    with contextlib.suppress(TypeError, ValueError):
        return entries.parse({"name": "call", **fields}).op.without_constants
    return None


def _with_inputs(fields: Fields, specs: dict[str, Spec]) -> Fields:
    """The entry, with the arrays that are not as its function's form would have them."""
    inputs = {}
    with contextlib.suppress(TypeError, ValueError):
        for name, usual in entries.parse({"name": "call", **fields}).inputs.items():
            own = specs.get(name, usual)
            if own != usual:
                inputs[name] = ({} if own.shape == usual.shape else {"shape": list(own.shape)}) | {"dtype": own.dtype}
    return fields | {"inputs": inputs}
