"""Margins: how far past its own extent a strategy wants each stage to be defined.

A tile may then overshoot a ragged or dynamic edge with no test in its inner loop. A margin costs no memory, as only one
tile of a stage is ever stored.
"""

from tvmpatch.core.geometry import kind_of
from tvmpatch.ops.parts.roles import Role
from tvmpatch.ops.parts.windowed import Windowed

Margin = dict[str, tuple[int, int]]  # Each axis is extended by so much before its start and after its end.
Margins = dict[Role, Margin]

SLACK = 1024  # No tile is this long.
MEAN = Role.OVERLAP, Role.WEIGHT_SCALE, Role.RAW_OVERLAP
WINDOWS = Role.WINDOW_TERMS, Role.BLOCK_SUMS, Role.WINDOW_SUMS, Role.WINDOW_REDUCTION


def no_margins(op: object) -> Margins:
    return {}


def of_extract(op: Windowed) -> Margins:
    """The padded image needs slack only along a dynamic axis, to give its tiles a fixed size."""
    padded = {f"x{i}": (0, SLACK * axis.stride if axis.windows is None else 0) for i, axis in enumerate(op.axes)}
    sums = {name: (0, after + SLACK) for name, (_, after) in padded.items()}
    return {Role.PADDED: padded} | dict.fromkeys(MEAN, sums)


def of_combine(op: Windowed) -> Margins:
    return dict.fromkeys((Role.SUMS, Role.HIGH_SUMS, *MEAN), _after(*op.along("x")))


def of_cost_volume(op: Windowed) -> Margins:
    shifted = {
        f"x{i}": (SLACK * max(-axis.step, 0), SLACK * (axis.stride + max(axis.step, 0)))
        for i, axis in enumerate(op.axes)
    }
    return {Role.PADDED: _after_windows(op), Role.SHIFTED: shifted, Role.SUMS: _after(*op.layout("so"))}


def of_cost_volume_in_chunks(op: Windowed) -> Margins:
    """The channels come a few at a time, so the last chunk may overshoot them."""
    margins = of_cost_volume(op)
    return margins | {role: margins[role] | _after("c") for role in (Role.PADDED, Role.SHIFTED)}


def of_separable_cost_volume(op: Windowed) -> Margins:
    return of_cost_volume(op) | dict.fromkeys((Role.SUMS, *WINDOWS), _after_windows(op) | _after(*op.along("s")))


def of_aggregate(op: Windowed) -> Margins:
    return {
        **dict.fromkeys(WINDOWS, _after_windows(op) | _after(*op.along("s"))),
        **dict.fromkeys((Role.PADDED, Role.SHIFTED, Role.SUMS), _after(*op.layout("cx"))),
        Role.SPREAD_WEIGHTS: _after(*op.along("x")),
    }


def of_aggregate_in_chunks(op: Windowed) -> Margins:
    """The shifts come a few at a time. They get no margin, as past the last there are no weights to read."""
    return {
        role: {axis: ends for axis, ends in margin.items() if kind_of(axis) != "s"}
        for role, margin in of_aggregate(op).items()
    }


def _after(*axes: str) -> Margin:
    return dict.fromkeys(axes, (0, SLACK))


def _after_windows(op: Windowed) -> Margin:
    """Room in the image for a tile of windows more."""
    return {f"x{i}": (0, SLACK * axis.stride) for i, axis in enumerate(op.axes)}
