"""The moving windows that gather, on a CPU. Those that scatter are in `scatter`."""

import math

from tvmpatch.ops.algorithms import Algorithm

from ..primitives import DynamicTiles, Prefetch
from ..queries import MANY_CHANNELS, channels_inner_pays, image_passes
from ..space import Loop, Space
from .common import portions, tile
from .hardware import TILE_BYTES
from .query_stages import copy_images, fill_tiles, head_copies, place_head_copies, queries_per_tile, vectorize_stage


def query_tiles(space: Space) -> None:
    """A task takes a few queries through every stage, so that all that lies between them stays in the L1 cache."""
    stages = _stages_before_result(space)
    copy_images(space)
    _, queries = _split_result(space)
    fill_tiles(space, stages, queries)


def within_head(space: Space) -> None:
    """As `query_tiles`, but a task first copies its head's keys and values into planes of their own. The pixels of one
    head of many lie so far apart that they would share a few sets of the cache."""
    stages = _stages_before_result(space)
    copies = head_copies(space)
    task, queries = _split_result(space)
    fill_tiles(space, stages, queries)
    place_head_copies(space, copies, task)


def channels_inner_beats_pairs(space: Space) -> bool:
    """Pairs of pixels need no copy of the image, and for a few channels that decides."""
    has_pairs = Algorithm.PIXEL_PAIRS in space.op.algorithms
    return channels_inner_pays(space) and not (has_pairs and space.op.channels <= MANY_CHANNELS)


def heads_fit(space: Space) -> bool:
    """Whether there are several heads, and the two planes of one fit the cache."""
    op = space.op
    is_modest = None not in op.size and 8 * math.prod(op.size) * op.channels <= 2 * TILE_BYTES
    return is_modest and op.groups > 1 and op.channels >= 8


def _stages_before_result(space: Space) -> list[str]:
    return [stage for stage in space.stages() if stage not in (*image_passes(space), "out")]


def _split_result(space: Space) -> tuple[Loop, Loop]:
    """This gives the last loop over tasks, and the one over tiles of queries."""
    loops = space.loops("out")
    tiles, loops["q"] = tile(space, loops["q"], queries_per_tile(space), exact=True)
    # Each tap of a result with channels has planes of its own, and so is a task of its own.
    task_axes = ("n", "g", "k") if "c" in loops else ("n", "g")
    tasks = [*(loops.pop(name) for name in task_axes if name in loops), tiles]
    space.sch.reorder(*tasks, *loops.values())
    if space.algorithm == Algorithm.HEAD_PLANES:  # Each task copies its head, so there are as few as the threads need.
        tasks[-1], tiles = portions(space, tiles, tasks[:-1], list(loops.values()), 2**30)
    space.parallel(*tasks)
    space.mark(tasks[0], DynamicTiles())
    vector = vectorize_stage(space, "out", loops)
    space.mark(vector, Prefetch(space.choose("prefetch", 0, [64, 256])))
    return tasks[-1], tiles
