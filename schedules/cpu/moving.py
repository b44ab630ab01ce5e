"""The moving windows that gather, on a CPU. Those that scatter are in `scatter`."""

from tvmpatch.ops.algorithms import Algorithm

from ..primitives import DynamicTiles, Prefetch
from ..queries import MANY_CHANNELS, channels_inner_pays, image_passes
from ..space import Loop, Space
from .common import tile
from .query_stages import copy_images, fill_tiles, queries_per_tile, vectorize_stage


def query_tiles(space: Space) -> None:
    """A task takes a few queries through every stage, so that all that lies between them stays in the L1 cache."""
    stages = _stages_before_result(space)
    copy_images(space)
    fill_tiles(space, stages, _split_result(space))


def channels_inner_beats_pairs(space: Space) -> bool:
    """Pairs of pixels need no copy of the image, and for a few channels that decides."""
    has_pairs = Algorithm.PIXEL_PAIRS in space.op.algorithms
    return channels_inner_pays(space) and not (has_pairs and space.op.channels <= MANY_CHANNELS)


def _stages_before_result(space: Space) -> list[str]:
    return [stage for stage in space.stages() if stage not in (*image_passes(space), "out")]


def _split_result(space: Space) -> Loop:
    """This gives the loop over tiles of queries."""
    loops = space.loops("out")
    tiles, loops["q"] = tile(space, loops["q"], queries_per_tile(space), exact=True)
    # Each tap of a result with channels has planes of its own, and so is a task of its own.
    task_axes = ("n", "g", "k") if "c" in loops else ("n", "g")
    tasks = [*(loops.pop(name) for name in task_axes if name in loops), tiles]
    space.sch.reorder(*tasks, *loops.values())
    space.parallel(*tasks)
    space.mark(tasks[0], DynamicTiles())
    vector = vectorize_stage(space, "out", loops)
    space.mark(vector, Prefetch(space.choose("prefetch", 0, [64, 256])))
    return tiles
