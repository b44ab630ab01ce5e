"""The padding modes that repeat the image: "replicate", "reflect" and "circular".

An *element* is an index into the image along one axis. A *position* is the same, but may lie in the padding, below 0 or
past the end. `source` tells which element a position holds. `copy` tells which positions hold an element, as the
adjoint must sum them.
"""

from collections.abc import Callable

from ...core.geometry import Axis, Dim
from .lazy_tvm import tirx
from .stages import Array, Expr, Index, long, stage, summed, when, within


def source(position: Expr, size: Dim, mode: str) -> Expr:
    """The element that the padding repeats at `position`."""
    if mode == "replicate":
        return tirx.max(tirx.min(position, long(size - 1)), long(0))
    wrapped = position % _period(size, mode)
    return wrapped if mode == "circular" else tirx.min(wrapped, _period(size, mode) - wrapped)


def repeated(position: Expr, axis: Axis, mode: str, read: Callable[[Expr], Expr]) -> Expr:
    """The same as `read(source(position, ...))`, but by cases. In each case neighbouring positions read neighbouring
    elements, or the same one, so that a vector needs no gather."""
    size = long(axis.size)
    last = long(axis.size) - 1
    sides = {"reflect": (-position, 2 * last - position), "circular": (position + size, position - size)}
    before, after = map(read, sides.get(mode, (long(0), last)))
    value = when([position < 0], before, when([position > last], after, read(position)))
    known = all(isinstance(dim, int) for dim in axis[:3])
    if mode == "replicate" or (known and max(axis.before, axis.span - axis.before - axis.size) < axis.size):
        return value
    # Unless the padding is vast, only a tile that overshoots gets so far, and it should not pay for the division.
    vast = tirx.max(long(axis.before), long(axis.span) - axis.before - size) >= size
    far = when([vast], read(source(position, axis.size, mode)), read(long(0)))
    return when([tirx.any(position < -last, position > 2 * last)], far, value)


def unpadded(padded: Array, i: int, axis: Axis, mode: str) -> Array:
    """The adjoint of the padding along axis `i`: each element is the sum of its own position and of its copies.

    The reduction `borderI` sums the copies, which only elements near an end have. `unpaddedI` adds the two.
    """
    name = f"x{i}"
    size = long(axis.size)
    before = long(axis.before)
    copies, mirrors = copy_counts(axis, mode)

    def of_an_end(index: Index) -> Expr:
        """With "replicate", the counter runs over all the padding, and only the two ends have copies."""
        x, first = index[name], index[f"m{i}"] < before
        position = index[f"m{i}"] + tirx.min(tirx.max(index[f"m{i}"] - before + 1, long(0)), long(1)) * size
        own = tirx.any(tirx.all(first, x <= 0), tirx.all(tirx.Not(first), x >= size - 1))
        return when([has_copies(axis, mode, x), own, position < long(axis.span)], padded[index | {name: position}])

    def of_a_period(index: Index) -> Expr:
        """With the other modes, the counter runs over the periods of the repeated image."""
        x, number, terms = index[name], index[f"m{i}"], []
        for mirrored in range(mirrors):
            position, exists = copy(axis, mode, x, number, long(mirrored))
            other = [] if mirrored else [tirx.NE(number + _first_period(axis, mode), long(0))]
            terms.append(when([*other, *exists], padded[index | {name: position + before}]))
        return when([has_copies(axis, mode, x)], sum(terms[1:], terms[0]))

    shape = padded.axes | {name: axis.size}
    term = of_an_end if mode == "replicate" else of_a_period
    border = summed(f"border{i}", shape, {f"m{i}": copies}, term, searches_padding=True)

    def element(index: Index) -> Expr:
        position = index[name] + before
        return when([position < long(axis.span)], padded[index | {name: position}]) + border[index]

    return stage(f"unpadded{i}", shape, element)


def has_copies(axis: Axis, mode: str, x: Expr) -> Expr:
    """Whether an element is near enough to an end for the padding to repeat it."""
    size, before = long(axis.size), long(axis.before)
    after = long(axis.span) - before - size
    ends = {"replicate": (0, size - 1), "reflect": (before, size - 1 - after), "circular": (after - 1, size - before)}
    return tirx.any(x <= ends[mode][0], x >= ends[mode][1])


def _period(size: Dim, mode: str) -> Expr:
    """The padded image repeats after so many positions. The `max` shows TVM that this is positive, as it fails to lower
    nested divisions by a size of unknown sign."""
    return tirx.max(long(size if mode == "circular" else 2 * (size - 1)), long(1))


def copy_counts(axis: Axis, mode: str) -> tuple[Dim, int]:
    """How many values `copy` takes for `number`, and for `mirrored`."""
    size, end = long(axis.size), long(axis.span - axis.before)
    if mode == "replicate":
        return axis.before + 1 + tirx.max(end - size, long(0)), 1
    last = end - 1 if mode == "circular" else end + size - 2
    return last // _period(axis.size, mode) - _first_period(axis, mode) + 1, 1 if mode == "circular" else 2


def copy(axis: Axis, mode: str, x: Expr, number: Expr, mirrored: Expr) -> tuple[Expr, list[Expr]]:
    """The inverse of `source`: the position of one copy of element `x`, and the conditions for it to exist."""
    size = long(axis.size)
    if mode == "replicate":  # The conditions bound the number, so that its loop runs once for all but the two ends.
        start = tirx.min(x, long(1)) * axis.before
        stop = axis.before + 1 + tirx.max(x + 2 - size, long(0)) * copy_counts(axis, mode)[0]
        return x + number - axis.before, [start <= number, number < stop]
    position = (number + _first_period(axis, mode)) * _period(axis.size, mode) + x * (1 - 2 * mirrored)
    distinct = tirx.any(mirrored <= 0, tirx.all(x > 0, x < size - 1))  # The ends are their own mirror images.
    return position, [within(position + axis.before, axis.span), distinct]


def _first_period(axis: Axis, mode: str) -> Expr:
    """The image itself starts period 0, so those in the padding before it have negative numbers."""
    return -((long(axis.before) + long(axis.size) - 1) // _period(axis.size, mode))
