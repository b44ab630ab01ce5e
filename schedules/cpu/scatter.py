"""The moving windows that add to an image, on a CPU.

No two tasks add to the same element, and each takes its queries in order. So there are no atomics, and results repeat.
"""

from tvmpatch.core.geometry import of_kind
from tvmpatch.ops import Attention, PyramidLookup
from tvmpatch.ops.algorithms import Algorithm

from ..primitives import DynamicTiles
from ..queries import MANY_CHANNELS, image_passes, last_of_queries, split_off_clearing
from ..space import Loop, Loops, Space, ceil_div
from .common import real_lanes, skip_missing_terms, tile, vectorize
from .query_stages import (
    ALONG_QUERIES,
    channel_lanes,
    copy_images,
    fill_tiles,
    goes_line_by_line,
    over_image,
    queries_per_tile,
    vectorize_tile,
)


def by_channels(space: Space) -> None:
    """A task owns some of the image's channels, and adds a vector of them for each tap of every query."""
    scatter, stages = _stages(space)
    copy_images(space)
    fill_tiles(space, stages, _split_by_channels(space, scatter))


def by_queries(space: Space) -> None:
    """Each query has stored pairs of its own, so a task takes a tile of queries."""
    scatter, stages = _stages(space)
    copy_images(space)
    cleared, loops = split_off_clearing(space, scatter)
    space.parallel(cleared["n"], cleared["q"])
    vectorize(space, [cleared["x0"]], real_lanes(space))
    tiles, loops["q"] = tile(space, loops["q"], queries_per_tile(space), exact=True)
    tasks = [loops.pop("n"), tiles]
    place = loops.pop("x0")
    space.sch.reorder(*tasks, *loops.values(), place)
    skip_missing_terms(space, [loops[name] for name in of_kind(loops, "t")])
    space.force_parallel(tasks)
    space.mark(tasks[0], DynamicTiles())
    fill_tiles(space, stages, tiles)


def all_gradients(space: Space) -> None:
    """A `sample`'s gradients take two passes. The first is the image's, `by_channels`. The second gives those of the
    weights and the positions from one set of dot products."""
    scatter, stages = _stages(space)
    others = [result.name for result in space.op.results[1:]]
    second_pass = [stage for stage in stages if space.attribute(stage, "second_pass")]
    first_pass = [stage for stage in stages if stage not in (*second_pass, *others)]
    copy_images(space)
    fill_tiles(space, first_pass, _split_by_channels(space, scatter))
    fill_tiles(space, second_pass, _tile_together(space, others))


def has_several_results(space: Space) -> bool:
    return len(space.op.results) > 1


def _stages(space: Space) -> tuple[str, list[str]]:
    """The scatter, and the other stages that have the queries."""
    scatter = last_of_queries(space)
    return scatter, [stage for stage in space.stages() if stage not in (*image_passes(space), scatter)]


def _split_by_channels(space: Space, scatter: str) -> Loop:
    """This gives the loop over tiles of queries."""
    cleared, loops = split_off_clearing(space, scatter)
    if space.algorithm in ALONG_QUERIES and list(cleared)[-1] != "c":
        _clear_planes(space, cleared)
    else:
        over_image(space, cleared)
    parts, loops["c"] = space.sch.split(loops["c"], [None, _channels_per_task(space)])
    tasks = [loops.pop("n"), loops.pop("g"), parts]
    if isinstance(space.op, PyramidLookup):  # No two levels share a pixel, so each may be a task.
        tasks.append(loops.pop("k"))
    tiles = _add_terms(space, loops, tasks)
    space.force_parallel(tasks)
    space.mark(tasks[0], DynamicTiles())
    return tiles


def _clear_planes(space: Space, loops: Loops) -> None:
    """Clear in the memory's order, so that a thread mostly clears the planes that it will add to."""
    *rows, row = loops.values()
    pieces, piece = tile(space, row, 1024)
    space.parallel(*rows, pieces)
    vectorize(space, [piece], real_lanes(space))


def _channels_per_task(space: Space) -> int:
    op = space.op
    lanes = real_lanes(space)
    if isinstance(op, Attention):  # Each task works out the weights anew, and a softmax is most of the work.
        return op.channels
    # The levels of a pyramid are tasks already, and a few channels are less work than finding their pixels.
    is_whole = isinstance(op, PyramidLookup) or op.channels * op.groups <= MANY_CHANNELS
    parts = space.choose("parts", 1 if is_whole else 4, [1, 2, 4, 8])
    share = max(op.channels * op.groups // parts, 1)
    if space.algorithm == Algorithm.CHANNELS_INNER:
        if op.channels % lanes:  # The parts would share cache lines, and their threads would fight for them.
            return op.channels
        share = ceil_div(share, lanes) * lanes
    return min(share, op.channels)


def _add_terms(space: Space, loops: Loops, tasks: list[Loop]) -> Loop:
    """Each tap of a query adds a run of channels. This gives the loop over tiles of queries."""
    tiles, loops["q"] = tile(space, loops["q"], queries_per_tile(space), exact=True)
    channels = loops.pop("c")
    places = [loops.pop(name) for name in of_kind(loops, "x")]
    lines = [loops.pop(name) for name in of_kind(loops, "t")[:-1]] if goes_line_by_line(space) else []
    space.sch.reorder(*tasks, tiles, *lines, *loops.values(), *places, channels)
    # A test for each of a point's corners is far faster than loops whose short ranges data gives.
    space.unroll(*(loops[name] for name in of_kind(loops, "u")))
    skip_missing_terms(space, [loops[name] for name in of_kind(loops, "t", "u")])
    if space.algorithm not in ALONG_QUERIES:
        # A masked store would stall the next load, so the vectors are no wider than the channels.
        power_of_two = 1 << ((space.extent(channels) or 1).bit_length() - 1)
        vectorize(space, [channels], channel_lanes(space, power_of_two))
    return tiles


def _tile_together(space: Space, results: list[str]) -> Loop:
    """Give those results one loop over tiles of queries, which are the tasks."""
    sch, tiles, inner_axes = space.sch, [], {}
    for result in results:
        loops = space.loops(result)
        outer, loops["q"] = tile(space, loops["q"], queries_per_tile(space), exact=True)
        sch.reorder(loops.pop("n"), loops.pop("g"), outer, *loops.values())
        tiles.append(outer)
        inner_axes[result] = list(loops)
    if len(tiles) > 1:
        sch.merge(*tiles)
    tasks = sch.get_loops(results[0])[:3]
    space.parallel(*tasks)
    space.mark(tasks[0], DynamicTiles())
    for result, names in inner_axes.items():
        vectorize_tile(space, dict(zip(names, sch.get_loops(result)[3:])))
    return tasks[-1]
