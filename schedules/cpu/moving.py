"""A task takes a few queries through every stage, in the first-level cache. Dot products and mixes run in vectors along
the channels, and all else in vectors along the queries. A scatter's tasks own some channels each, and take all the
queries in order.

The pixels of one head of many are so far apart that they would share a few sets of the cache. So a task of attention
may first copy its head's planes, and scatter into one."""

import math
from collections.abc import Sequence
from typing import Any

from tvmpatch.ops.moving.sample import OWN

from ..graph import apart
from ..primitives import Boxed, Prefetch, Sparse
from ..queries import SAMPLES, inverted, last_of_queries
from ..space import Loop, Loops, Space, divisor
from .common import TILE_BYTES, evenly, lane_loops, portions, real_lanes, tile, transpose, vectorize


def has_planes(w: Any) -> bool:
    modest = None not in w.size and 8 * math.prod(w.size) * w.channels <= 2 * TILE_BYTES
    return modest and w.groups > 1 and w.channels >= 8


def moving(space: Space) -> None:
    w, last, stages = space.op, last_of_queries(space), space.stages()
    # With a plane for each channel and tap, there are too many for short runs of each.
    planes = space.algorithm == "rows" and any({"k", "c"} <= {*[*each.axes][:-1]} for each in (*w.inputs, *w.results))
    queries = space.choose("queries", 128 if planes else 16, [8, 16, 32, 64, 128])
    passes = [stage for stage in stages if "q" not in space.loops(stage)]
    scatter = _scatter if "q" in space.summed(last) else _scatter_by_query
    copies = [stage for stage in passes if stage.endswith("_plane")]
    for plane in copies:
        for reader in space.sch.get_consumers(plane):
            space.reads(space.sch.get(reader).name_hint, plane, _own_head)
    if w.name in SAMPLES and len(w.results) > 1:
        return _all_gradients(space, last, queries)
    if w.scatters and (space.algorithm == "planes" or len(w.results) > 1):
        head, task = _scatter_into_plane(space, last, queries)
    elif space.algorithm == "planes":
        head, task = _tasks(space, queries)
    else:
        copy_images(space)
        task = scatter(space, last, queries) if w.scatters else _tasks(space, queries)[1]
    fill_tiles(space, [each for each in stages if each not in (*passes, last)], task)
    for plane in copies:
        _fill(space, space.place(plane, head))


def _all_gradients(space: Space, scatter: str, queries: int) -> None:
    """Those of a `sample`, in two passes: the image's, and from one set of dot products all the others."""
    sch, others = space.sch, [result.name for result in space.op.results[1:]]
    placed = *copy_images(space), scatter, *others
    stages = [stage for stage in space.stages() if stage not in placed]
    fill_tiles(space, [each for each in stages if not each.startswith(OWN)], _scatter(space, scatter, queries))

    tiles, inner = [], {}
    for result in others:
        loops = space.loops(result)
        blocks, loops["q"] = tile(space, loops["q"], queries, exact=True)
        sch.reorder(loops.pop("n"), loops.pop("g"), blocks, *loops.values())
        tiles.append(blocks)
        inner[result] = [*loops]
    if len(tiles) > 1:
        sch.merge(*tiles)
    tasks = sch.get_loops(others[0])[:3]
    space.parallel(*tasks)
    space.mark(tasks[0], Boxed())
    for result, names in inner.items():
        _fill(space, dict(zip(names, sch.get_loops(result)[3:])))
    fill_tiles(space, [each for each in stages if each.startswith(OWN)], tasks[-1])


def copy_images(space: Space) -> list[str]:
    """Give each stage that has no queries a pass of its own. Returns those stages."""
    passes = [stage for stage in space.stages() if "q" not in space.loops(stage)]
    for stage in passes:
        _pass(space, space.loops(stage), _source(space, stage, space.loops(stage)))
    return passes


def fill_tiles(space: Space, stages: list[str], task: Loop) -> None:
    """Compute those stages for a task's queries."""
    lines: dict[str, Loop] = {}  # for each stage of dot products, the loop over its lines of taps
    places: dict[str, Loop] = {}  # for the stages that need not be held for a whole task
    for stage in reversed(stages):
        name, _, lanes = stage.partition("_lanes")
        loops = space.hold(stage, lines[name] if lanes else places.get(stage, task), "local" if lanes else None)
        if stage == "columns":
            places["sums"] = loops["k"]
        if lanes:
            _partial_sums(space, stage, loops)
            continue
        if any(each.startswith(f"{stage}_lanes") for each in stages):
            lines[stage] = _lines(space, loops)
        over = space.summed(stage)
        vector = _fill(space, loops, _source(space, stage, loops), alone=bool(over))
        if over:
            sums = space.accumulate(stage, vector, [name for name in over if name[0] == "u"], 8)
            if [*loops][-1] == "c":
                _skip_outside(space, [sums[name] for name in over])


def _own_head(index: Loops, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [*((index[name], index[name] + 1) for name in "ng"), *((n * 0, n) for n in shape[2:])]


def _tasks(space: Space, queries: int) -> tuple[Loop, Loop]:
    """Gives the last loop over tasks, and that over tiles of queries."""
    loops = space.loops("out")
    blocks, loops["q"] = tile(space, loops["q"], queries, exact=True)
    tasks = [*(loops.pop(name) for name in "ngk" if name in loops and (name != "k" or "c" in loops)), blocks]
    space.sch.reorder(*tasks, *loops.values())
    if space.algorithm == "planes":
        tasks[-1], blocks = portions(space, blocks, tasks[:-1], [*loops.values()], 2**30)
    space.parallel(*tasks)
    space.mark(tasks[0], Boxed())
    vector = _fill(space, loops, _source(space, "out", loops))
    space.mark(vector, Prefetch(space.choose("prefetch", 0, [64, 256])))
    return tasks[-1], blocks


def _scatter_into_plane(space: Space, stage: str, queries: int) -> tuple[Loop, Loop]:
    """A task adds up one head, and then copies it to each result."""
    sch, results, heads = space.sch, [result.name for result in space.op.results], []
    for result in results:
        loops = space.loops(result)
        heads.append(loops.pop("g"))
        sch.reorder(loops.pop("n"), heads[-1], *loops.values())
    if len(heads) > 1:
        sch.merge(*heads)
    for result in results:
        batch, head, *inner = sch.get_loops(result)
        _fill(space, dict(zip(loops, inner)))
    tasks = [batch, head]
    space.parallel(*tasks)
    space.mark(tasks[0], Boxed())
    space.place(stage, tasks[-1])
    cleared, loops = inverted(space, stage)
    _fill(space, cleared)
    return tasks[-1], _terms(space, {name: loop for name, loop in loops.items() if name not in "ng"}, [], queries)


def _scatter(space: Space, stage: str, queries: int) -> Loop:
    w, sch, rows = space.op, space.sch, space.algorithm == "rows"
    cleared, loops = inverted(space, stage)
    _pass(space, cleared)
    share, by_level = w.channels, w.name == "pyramid_lookup"  # no two levels share a pixel, so each may be a task
    if not space.stages("scores"):  # each task works out the weights anew, and a softmax is most of the work
        share = max(w.channels * w.groups // space.choose("parts", 1 if by_level else 4, [1, 2, 4, 8]), 1)
    share = min(-(-share // real_lanes(space)) * real_lanes(space) if rows else share, w.channels)
    if rows and w.channels % real_lanes(space):  # the parts would share cache lines, and their threads fight for them
        share = w.channels
    parts, loops["c"] = sch.split(loops["c"], [None, share])
    tasks = [loops.pop("n"), loops.pop("g"), parts]
    if by_level:
        tasks.append(loops.pop("k"))
    blocks = _terms(space, loops, tasks, queries)
    apart(space, tasks)
    space.mark(tasks[0], Boxed())
    return blocks


def _scatter_by_query(space: Space, stage: str, queries: int) -> Loop:
    """Each query has an image of its own, so a task takes a tile of queries."""
    cleared, loops = inverted(space, stage)
    space.parallel(cleared["n"], cleared["q"])
    vectorize(space, [cleared["x0"]], real_lanes(space))
    blocks, loops["q"] = tile(space, loops["q"], queries, exact=True)
    tasks, place = [loops.pop("n"), blocks], loops.pop("x0")
    space.sch.reorder(*tasks, *loops.values(), place)
    _skip_outside(space, [loop for name, loop in loops.items() if name[0] == "t"])
    apart(space, tasks)
    space.mark(tasks[0], Boxed())
    return blocks


def _terms(space: Space, loops: Loops, tasks: list[Loop], queries: int) -> Loop:
    """Each tap of a query adds a row of channels. Gives the loop over tiles of queries."""
    blocks, loops["q"] = tile(space, loops["q"], queries, exact=True)
    channels, places = loops.pop("c"), [loops.pop(name) for name in [*loops] if name[0] == "x"]
    space.sch.reorder(*tasks, blocks, *loops.values(), *places, channels)
    _skip_outside(space, [loop for name, loop in loops.items() if name[0] in "tu"])
    if space.algorithm != "direct":
        whole = 1 << (space.extent(channels) or 1).bit_length() - 1  # a masked store would stall the next load
        vectorize(space, [channels], _widest(space, whole))
    return blocks


def _pass(space: Space, loops: Loops, source: str | None = None) -> None:
    """Over a whole image."""
    *outer, columns = (name for name in loops if name[0] == "x")
    blocks, loops[columns] = tile(space, loops[columns], 64, exact=True)
    tasks = [*(loops.pop(name) for name in ("n", "g", *outer)), blocks]
    space.sch.reorder(*tasks, *loops.values())
    space.parallel(*tasks)
    _fill(space, loops, source)


def _source(space: Space, stage: str, loops: Loops) -> str | None:
    """The axis along which a stage's source is dense, if the stage moves the channels to the other side."""
    if stage.endswith("_rows"):
        return [name for name in loops if name[0] in "qx"][-1]
    return (
        "c" if stage in ("out", "columns", "d_image") and space.algorithm == "rows" and "c" in [*loops][:-1] else None
    )


def _fill(space: Space, loops: Loops, source: str | None = None, alone: bool = False) -> Loop:
    """Vectorize a tile along its last axis, `alone` or with those before it; or transpose squares of it."""
    lanes, (*_, last) = real_lanes(space), loops
    if source:
        (across, read), (down, stored) = (tile(space, loops.pop(name), lanes, exact=True) for name in (source, last))
        space.sch.reorder(*loops.values(), across, down, read, stored)
        transpose(space, [read], [stored], lanes)
        return read
    if last == "c" and space.algorithm != "direct":
        lanes, alone = _widest(space, space.extent(loops["c"]) or 1), True
    names = [last] if alone or last == "q" else lane_loops(space, loops, lanes // 2, lanes)
    vectorize(space, vectors := [loops[name] for name in names], lanes)
    return vectors[0]


def _lines(space: Space, loops: Loops) -> Loop:
    """The loop over lines of taps, whose partial sums and addresses fit the registers."""
    *_, last = (name for name in loops if name[0] in "tu")
    if last[0] == "u":
        return loops["k"]
    most = space.choose("sums", 8, [4, 12])
    if divisor(space.extent(loops[last]) or 1, most) < 3:  # a few more are far better than one at a time
        most = space.target.registers - 3
    outer, loops[last] = evenly(space, loops[last], most)
    return outer


def _partial_sums(space: Space, stage: str, loops: Loops) -> None:
    """A query's own channels serve a whole line of taps."""
    if not space.summed(stage):
        return vectorize(space, [loops["q"], loops["l"]], real_lanes(space))
    taps = [loop for name, loop in loops.items() if name[0] in "tu"]
    space.sch.reorder(loops["q"], loops["l"], *taps)
    vectorize(space, [loops["l"]], real_lanes(space))
    space.unroll(*taps)
    _skip_outside(space, [space.accumulate(stage, loops["l"], ["c"], 4)["c"]])


def _skip_outside(space: Space, loops: list[Loop]) -> None:
    """Leave out the taps that do not count, rather than add zeros."""
    for loop in loops:
        space.mark(loop, Sparse(loop is loops[0]))


def _widest(space: Space, channels: int) -> int:
    """Several of the processor's vectors at a time, as they share an address and a weight."""
    return min(1 << math.ceil(math.log2(max(channels, 2))), real_lanes(space) * space.choose("vectors", 4, [2, 8]))
