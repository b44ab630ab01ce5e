"""What both targets' schedules know of attention's walks: see `tvmpatch.ops.moving.walks`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from tvmpatch.ops.moving.walks import MOST_SIDE
from tvmpatch.ops.parts.roles import Role

from .primitives import Scatter
from .queries import split_off_clearing
from .space import Loop, Loops, Space, ceil_div, sized

TILE_AXES = "nghb"  # These number the tiles.


def sides_for(op: Any, rows: int) -> tuple[int, ...]:
    """The shape of a tile of so many rows that multiplies the fewest pairs. Longer rows of pixels break a tie."""
    powers = [1 << i for i in range(MOST_SIDE.bit_length())]
    shapes = (sides for sides in itertools.product(powers, repeat=op.rank) if math.prod(sides) == rows)
    return min(shapes, key=lambda sides: pairs(op, sides))


def pairs(op: Any, sides: tuple[int, ...]) -> int:
    """About how many pairs such tiles multiply, for one head and one remainder by the dilation."""
    count = 1
    for axis, side, size in zip(op.along, sides, op.size):
        length = max(ceil_div(sized(size), axis.dilation), axis.kernel)
        box = min(axis.kernel + max(side - axis.stride, 0), length)
        count *= ceil_div(length, side) * side * box
    return count


def bias_tables(op: Any, tasks: int) -> int:
    """Each table of a head can be a task. More would only have to be cleared and summed."""
    return ceil_div(tasks, op.groups)


def adds_to_bias(space: Space, stages: list[str]) -> bool:
    return any(space.role(stage) == Role.BIAS_GRADIENTS for stage in stages)


def walks_of(space: Space) -> list[list[str]]:
    """The stages of each walk. Later walks come first, as a stage is placed after those that read it."""
    found: dict[str, list[str]] = {}
    for stage in space.stages():
        if space.attribute(stage, "walk"):
            found.setdefault(str(space.attribute(stage, "walk")), []).append(stage)
    return sorted(found.values(), key=lambda stages: any(space.role(each) == Role.PEAK for each in stages))


def scatter_loops(space: Space, stage: str, clear: Callable[[Loops], object]) -> tuple[str, Loops]:
    """Send the terms of a walk's scatter to their places. This gives its loops, with those over the tiles first.

    One that has to be cleared gets a new name, and the loops of its clearing go to `clear`.
    """
    (place,) = space.scattered(stage)
    if space.attribute(stage, "once"):
        loops = space.loops(stage)
        space.mark(loops[place], Scatter())
    else:
        cleared, loops = split_off_clearing(space, stage)
        clear(cleared)
        stage = f"{stage}_update"
    order = [*TILE_AXES, "m", "p", place, "j", "c"] if "m" in loops else [*TILE_AXES, "j", place, "c"]
    return stage, {name: loops[name] for name in order if name in loops}


def join(space: Space, nests: dict[str, Loops], shared: str) -> tuple[list[Loop], dict[str, Loops]]:
    """Make some stages' loops over the `shared` axes one nest, in the place of the last stage's.

    This gives all the loops down to the end of that nest, and each stage's other loops anew.
    """
    sch = space.sch
    last = []
    own_axes = {stage: [name for name in loops if name not in shared] for stage, loops in nests.items()}
    for stage, loops in nests.items():
        outer = [loops[name] for name in shared if name in loops]
        sch.reorder(*outer, *(loops[name] for name in own_axes[stage]))
        last.append(outer[-1])
    if len(last) > 1:
        sch.merge(*last)
    found = {}
    for stage, names in own_axes.items():
        every = sch.get_loops(stage)
        depth = len(every) - len(names)
        found[stage] = dict(zip(names, every[depth:]))
    return every[:depth], found
