"""From a position in the image to the windows, and their taps, that read it."""

import math
from collections.abc import Callable

from ...core.geometry import Axis, Dim
from . import padding
from .lazy_tvm import tirx
from .roles import Role
from .stages import Array, Expr, Index, Term, long, summed, when, within
from .windowed import Windowed

# A tap, its window, and the conditions for the pair to read a position.
Reader = tuple[Expr, Expr, list[Expr]]


def has_few_windows(axis: Axis) -> bool:
    return isinstance(axis.windows, int) and axis.windows < axis.taps_per_phase


def _first_reader(axis: Axis, padded: Expr) -> tuple[Expr, Expr, int, int, list[Expr]]:
    """A position's phase in the stride fixes the first tap that can read it, and that tap's window. Each next reader is
    `period` taps on and `hop` windows back. So no tap is tried in vain, and the modulo is taken once.
    Last come the conditions for the phase to have readers."""
    common = math.gcd(axis.stride, axis.dilation)
    period, hop = axis.stride // common, axis.dilation // common
    tap = padded % axis.stride // common * pow(hop, -1, period) % period
    # If this were one quotient, TVM might divide by 0 on it.
    window = padded // axis.stride - tap * axis.dilation // axis.stride
    return tap, window, period, hop, [padded % common <= 0] if common > 1 else []


def _covering(axis: Axis, position: Expr, j: Expr) -> Reader:
    """The `j`-th reader of `position`. Where there are fewer windows than taps that could be, `j` is the window."""
    padded = position + axis.before
    if has_few_windows(axis):
        distance = padded - j * axis.stride
        return distance // axis.dilation, j, [within(distance, axis.extent), distance % axis.dilation <= 0]
    tap, window, period, hop, aligned = _first_reader(axis, padded)
    tap, window = tap + j * period, window - j * hop
    tap_exists = [tap < axis.kernel] if axis.kernel % period else []
    return tap, window, [within(window, axis.windows), *tap_exists, *aligned]


def block_of(axis: Axis) -> int:
    """The positions that go through the windows together, in whole strides."""
    return max(16 // axis.stride, 1) * axis.stride


def _by_window(axis: Axis, i: int) -> tuple[dict[str, Dim], Callable[[Expr, Index], Reader]]:
    """As `_readers`, but the reduction goes over the windows that meet a position's block. Most miss the position, but
    at each step the block reads neighbouring taps of one window."""
    block = block_of(axis)
    shift = axis.before // axis.stride
    phase = axis.before % axis.stride
    back = (axis.kernel - 1 - (phase if isinstance(phase, int) else 0)) // axis.stride
    ahead = (block - 1 + (phase if isinstance(phase, int) else axis.stride - 1)) // axis.stride

    def reader(x: Expr, index: Index) -> Reader:
        step = index[f"j{i}"] - back
        tap = x % block + phase - step * axis.stride
        window = x // block * (block // axis.stride) + shift + step
        return tap, window, [within(window, axis.windows), within(tap, axis.kernel)]

    return {f"j{i}": back + ahead + 1}, reader


def _readers(axis: Axis, mode: str, i: int) -> tuple[dict[str, Dim], Callable[[Expr, Index], Reader]]:
    """The reduction axes that run over a position's readers along axis `i`, and the reader at a point of them."""
    m, r, j = (f"{letter}{i}" for letter in "mrj")
    taps = axis.windows if has_few_windows(axis) else axis.taps_per_phase
    if mode == "zeros":
        return {j: taps}, lambda x, index: _covering(axis, x, index[j])
    copies, mirrors = padding.copy_counts(axis, mode)

    def of_a_copy(x: Expr, index: Index) -> Reader:
        position, exists = padding.copy(axis, mode, x, index[m], index.get(r, long(0)))
        tap, window, conditions = _covering(axis, position, index[j])
        return tap, window, exists + conditions

    def of_all(x: Expr, index: Index) -> Reader:
        position = index[m] * axis.stride + index[j] * axis.dilation - axis.before
        return index[j], index[m], [within(padding.source(position, axis.size, mode) - x, 1)]

    # Windows that stride over vast padding have fewer taps in all than it has copies.
    if isinstance(copies, tirx.IntImm) and isinstance(axis.windows, int) and axis.windows * axis.kernel < copies.value:
        return {m: axis.windows, j: axis.kernel}, of_all
    return {m: copies, **({r: mirrors} if mirrors > 1 else {}), j: taps}, of_a_copy


def gathered(
    name: str,
    op: Windowed,
    axes: dict[str, Dim],
    term: Term,
    mode: str = "zeros",
    position: Callable[[Index, int], Expr] = lambda index, i: index[f"x{i}"],
    by_window: bool = False,
    only: int | None = None,
    needs: Callable[[Index], list[Expr]] = lambda _: [],
    role: Role | None = None,
) -> Array:
    """A stage that sums, for each image position, `term` over the taps k of the windows o that read it.

    Its reduction axes are ji, the taps that can read one position. If the padding repeats the image, each follows mi,
    the position's copies, and for mirror images ri.

    The last axis may go `by_window`. With `only` one axis, the others are left out. A term counts only where
    the conditions that it `needs` hold.
    """
    readers = {i: _readers(axis, mode, i) for i, axis in enumerate(op.axes) if only in (None, i)}
    if by_window:
        readers[len(op.axes) - 1] = _by_window(op.axes[-1], len(op.axes) - 1)

    def element(index: Index) -> Expr:
        conditions = []
        for i, (_, reader) in readers.items():
            index[f"k{i}"], index[f"o{i}"], reads = reader(position(index, i), index)
            conditions += reads
        return when([*conditions, *needs(index)], term(index))

    over = {key: extent for own, _ in readers.values() for key, extent in own.items()}
    return summed(name, axes, over, element, role=role, searches_padding=mode != "zeros")


def under_a_window(op: Windowed, index: Index) -> list[Expr]:
    """The conditions for some tap to read a position in the image."""
    conditions = []
    for i, axis in enumerate(op.axes):
        padded = index[f"x{i}"] + axis.before
        if not all(isinstance(dim, int) for dim in axis[:3]) or not 0 <= axis.before <= axis.span - axis.size:
            conditions.append(within(padded, axis.span))
        if axis.dilation == 1:
            if axis.kernel < axis.stride:
                conditions.append(padded % axis.stride < axis.kernel)
            continue
        tap, window, period, hop, aligned = _first_reader(axis, padded)
        last = window - (axis.kernel - 1 - tap) // period * hop  # This is the window of the last tap that can read it.
        conditions += [*aligned, tap < axis.kernel, window >= 0, last < axis.windows, window % hop < axis.windows]
    return conditions
