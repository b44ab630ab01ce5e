"""What both targets' tables know of `cost_volume` and `aggregate`."""

import math

from tvmpatch.core.geometry import Axis
from tvmpatch.ops.parts import window_sums
from tvmpatch.ops.parts.roles import Role

from .space import Space


def windows_overlap(space: Space) -> bool:
    """A separable cost volume pays where each pixel is in several windows."""
    return space.op.windows_overlap


def spreading_in_turn_pays(space: Space) -> bool:
    """Whether `aggregate` adds fewer weights along one axis after another than it would gather at once."""
    axes = space.op.axes
    at_once = math.prod(map(_readers, axes))
    in_turn = sum(window_sums.steps(axis._replace(stride=1)) for axis in axes if axis.kernel > 1)
    return at_once >= in_turn


def _readers(axis: Axis) -> int:
    return min(axis.taps_per_phase, axis.windows if type(axis.windows) is int else axis.kernel)


def window_stages(space: Space) -> list[str]:
    """The stages of a separable algorithm that hold sums of windows, each before the one that reads it."""
    return [stage for stage in space.stages() if space.role(stage) in (Role.BLOCK_SUMS, Role.WINDOW_SUMS)]
