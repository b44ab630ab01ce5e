"""What both targets' schedules know of the operators whose windows move.

A query is one place of such a window. A task takes a tile of queries through all the stages that have the axis q.
"""

import math

from tvmpatch.core.op import Buffer
from tvmpatch.ops.algorithms import Algorithm

from .primitives import Scatter
from .space import Loops, Space
from .strategy import Strategy

MANY_CHANNELS = 3  # From so many on, vectors along the channels beat gathers. A scatter needs one more.


def channels_inner_pays(space: Space) -> bool:
    op = space.op
    enough = MANY_CHANNELS + 1 if op.scatters else MANY_CHANNELS
    return op.channels >= enough and not op.copies_in_vain


def in_both_layouts(*strategies: Strategy) -> list[Strategy]:
    """Strategies that serve both the algorithm with the channels inner, and the direct one."""
    inner = [each._replace(algorithm=Algorithm.CHANNELS_INNER, pays=channels_inner_pays) for each in strategies]
    return [*inner, *strategies]


def scatters(space: Space) -> bool:
    return space.op.scatters


def has_channels_last(buffer: Buffer) -> bool:
    return list(buffer.axes)[-1] == "c"


def image_passes(space: Space) -> list[str]:
    """The stages that have no queries. Each copies a whole image."""
    return [stage for stage in space.stages() if "q" not in space.loops(stage)]


def last_of_queries(space: Space) -> str:
    """The last stage that has the queries: the scatter if there is one, or else the result."""
    return next((stage for stage in space.stages() if space.scattered(stage)), "out")


def per_query(space: Space, stage: str) -> int:
    """The elements that one query has of a stage, before it is placed. Only a sum over the groups holds them all."""
    whole = {"n", "q", "g"} if "g" in space.op.output.axes else {"n", "q"}
    own = (loop for name, loop in space.loops(stage).items() if name not in whole and name not in space.summed(stage))
    return math.prod(space.extent(loop) or 1 for loop in own)


def split_off_clearing(space: Space, stage: str) -> tuple[Loops, Loops]:
    """Give the clearing of a scatter a pass of its own, and send each term to its place.

    This gives the loops of the clearing, and those of the scatter. The scatter's loops over places must stay inside all
    its others but a vector's.
    """
    sch = space.sch
    loops = space.loops(stage)
    names = [name for name in loops if name not in space.summed(stage)]
    places = space.scattered(stage)
    cleared = sch.get(sch.decompose_reduction(stage, loops[names[0]])).name_hint
    for name in places:
        space.mark(loops[name], Scatter())
    return dict(zip(names, sch.get_loops(cleared)[-len(names) :])), loops
