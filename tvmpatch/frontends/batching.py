"""`vmap`, for any array library `xp`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.op import Buffer, Op
from .libraries import Array


def mapped(
    xp: Any,
    call: Callable[[Op, Sequence[Array]], Sequence[Array]],
    op: Op,
    inputs: Sequence[Array],
    axes: Sequence[int | None],
) -> tuple[list[Array], list[int]]:
    """The results, and their mapped axes. That axis joins the batch, so one launch serves; unless an array that needs
    it has no batch to join."""
    size = next(x.shape[axis] for x, axis in zip(inputs, axes) if axis is not None)
    leading = [
        xp.broadcast_to(x, (size, *x.shape)) if axis is None else xp.moveaxis(x, axis, 0)
        for x, axis in zip(inputs, axes)
    ]
    needs = [*(buffer for buffer, axis in zip(op.inputs, axes) if axis is not None), *op.results]
    if any("n" not in buffer.axes for buffer in needs):
        return list(map(xp.stack, zip(*(call(op, each) for each in zip(*leading))))), [0] * len(op.results)
    whole = op.replace(batch=size * op.batch)
    joined = [
        xp.moveaxis(x, 0, _batch(buffer)).reshape(buffer.shape) if "n" in buffer.axes else plain
        for x, plain, buffer in zip(leading, inputs, whole.inputs)
    ]
    places = list(map(_batch, op.results))
    shapes = [(*buffer.shape[:place], size, *buffer.shape[place:]) for buffer, place in zip(op.results, places)]
    return [x.reshape(shape) for x, shape in zip(call(whole, joined), shapes)], places


def _batch(buffer: Buffer) -> int:
    return list(buffer.axes).index("n")
