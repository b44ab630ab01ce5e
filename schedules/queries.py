"""What both targets' schedules know of the operators whose windows move. A task takes a tile of queries through all
the stages that have the axis q."""

import math

from .primitives import Scatter
from .space import Loops, Space

SAMPLES = "sample", "deformable_attention", "deformable_columns"
PAIRS = "pairs_lookup", "add_to_pairs"
MOVING = "lookup", "pyramid_lookup", "attention", *SAMPLES, *PAIRS


def last_of_queries(space: Space) -> str:
    """The scatter, or else the result."""
    return next((stage for stage in space.stages() if space.scattered(stage)), "out")


def per_query(space: Space, stage: str) -> int:
    """The elements that one query has of a stage, before it is placed. Only a sum over the groups holds them all."""
    whole = {"n", "q", "g"} if "g" in space.op.output.axes else {"n", "q"}
    own = (loop for name, loop in space.loops(stage).items() if name not in whole and name not in space.summed(stage))
    return math.prod(space.extent(loop) or 1 for loop in own)


def inverted(space: Space, stage: str) -> tuple[Loops, Loops]:
    """Give the clearing of a scatter a pass of its own, and send each term to its place. Gives the loops of that pass,
    and the scatter's others. Its places must stay inside all of those but a vector's."""
    sch, loops = space.sch, space.loops(stage)
    names = [name for name in loops if name not in space.summed(stage)]
    places = space.scattered(stage)
    cleared = sch.get(sch.decompose_reduction(stage, loops[names[0]])).name_hint
    for name in places:
        space.mark(loops[name], Scatter())
    return dict(zip(names, sch.get_loops(cleared)[-len(names) :])), loops
