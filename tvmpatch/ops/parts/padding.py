"""Padding that repeats the image: which element a position holds, and which positions hold an element."""

from ...core.geometry import Axis, Dim
from .late import tirx
from .stages import Expr, long, within


def source(position: Expr, size: Dim, mode: str) -> Expr:
    """The element that the padding repeats at `position`."""
    if mode == "replicate":
        return tirx.max(tirx.min(position, long(size - 1)), long(0))
    wrapped = position % _period(size, mode)
    return wrapped if mode == "circular" else tirx.min(wrapped, _period(size, mode) - wrapped)


def _period(size: Dim, mode: str) -> Expr:
    """Visibly positive, as TVM fails to lower nested divisions by a size of unknown sign."""
    return tirx.max(long(size if mode == "circular" else 2 * (size - 1)), long(1))


def copy_counts(axis: Axis, mode: str) -> tuple[Dim, int]:
    """The extents of `copy`'s two numbers."""
    size, end = long(axis.size), long(axis.span - axis.before)
    if mode == "replicate":
        return axis.before + 1 + tirx.max(end - size, long(0)), 1
    last = end - 1 if mode == "circular" else end + size - 2
    return last // _period(axis.size, mode) - _first_period(axis, mode) + 1, 1 if mode == "circular" else 2


def copy(axis: Axis, mode: str, x: Expr, number: Expr, mirrored: Expr) -> tuple[Expr, list[Expr]]:
    """The inverse of `source`: the position of one copy of element `x`, and the conditions for it to exist."""
    size = long(axis.size)
    if mode == "replicate":  # as bounds on the number, so that its loop runs once for all but the two ends
        start = tirx.min(x, long(1)) * axis.before
        stop = axis.before + 1 + tirx.max(x + 2 - size, long(0)) * copy_counts(axis, mode)[0]
        return x + number - axis.before, [start <= number, number < stop]
    position = (number + _first_period(axis, mode)) * _period(axis.size, mode) + x * (1 - 2 * mirrored)
    distinct = tirx.any(mirrored <= 0, tirx.all(x > 0, x < size - 1))  # the ends are their own mirror images
    return position, [within(position + axis.before, axis.span), distinct]


def _first_period(axis: Axis, mode: str) -> Expr:
    return -((long(axis.before) + long(axis.size) - 1) // _period(axis.size, mode))
