"""The result is written in its own order, in full vectors; a task reads one block of rows, which stays in cache."""

import math
from typing import Any

from tvmpatch.core.dtypes import DTYPES

from ..margins import MEAN
from ..primitives import Boxed, Overshoots, Prefetch
from ..space import Loop, Loops, Space, sized
from .across import square_of, squares
from .common import TILE_BYTES, lane_loops, lanes_of, pack, portions, real_lanes, stream, task_size, tile, vectorize

RUN = 2**13  # elements that a task should write in one piece, where the next piece is another image's


def extract(space: Space) -> None:
    w, sch = space.op, space.sch
    lanes = real_lanes(space) if w.weights or w.reduce == "mean" else lanes_of(space, w.dtype)
    loops, square = space.loops("out"), square_of(space, lanes)
    if square and space.choose("transpose", 1, [0]):
        merged = [square.read, *square.stored]
    else:
        square, merged = None, lane_loops(space, loops, space.choose("merge", 4, [1, 2, 8]) * lanes, 12 * lanes)
        merged = merged[1:] if merged[0] == "n" and w.order.endswith("no") else merged
    whole_channels = w.channels_last or w.order.index("o") < w.order.index("c")
    tasks = _tasks(space, loops, merged, lanes, whole_channels, bool(square))
    count = {name: sized(space.extent(loops[name]), 32) if name in loops else 1 for name in w.output.axes}
    tasks = tasks or [sch.add_unit_loop(next(iter(loops.values())))]
    element = squares(space, square, tasks, loops) if square else _rows(space, tasks, loops, merged, lanes)
    space.parallel(*tasks)
    _padding(space, count, tasks, element, lanes, by_taps=bool(square and square.read[0] == "k"))


def _padding(space: Space, count: dict[str, int], tasks: list[Loop], element: Loop, lanes: int, by_taps: bool) -> None:
    """Masks make zero padding almost free. Other padding is worth a copy of the task's rows, if that is small and its
    windows overlap. `count` is the task's share of each axis."""
    w = space.op
    spans = ((count[f"o{i}"] - 1) * a.stride + (count[f"k{i}"] - 1) * a.dilation + 1 for i, a in enumerate(w.axes))
    pixels, reads = math.prod(spans), math.prod(count[name] for name in w.layout("ko"))
    fits = pixels * count["c"] * count["n"] * DTYPES[w.dtype].size <= 4 * TILE_BYTES
    costly = _has_costly_padding(space)
    fits &= costly or w.axes[0].windows is not None
    pays = costly and pixels <= 1.5 * reads and not by_taps and _rereads(w)
    packed = fits and space.choose("pack", int(pays), [0, 1])
    if packed and w.axes[0].windows is None:  # or TVM would give each task room for all the rows, and their margin
        space.mark(tasks[0], Boxed())
    for stage, sums in (("padded", MEAN[:3]), ("scale", ["raw"])):
        if not space.stages(stage):
            continue
        if packed:
            around = list(pack(space, stage, tasks[-1], lanes).values())[-1]
        else:
            space.sch.compute_inline(stage)
        for each in space.stages(*sums):
            space.place(each, around if packed else element, "local")


def _rereads(w: Any) -> bool:
    """Whether the windows overlap enough for a copy to pay. A mean's must save some divisions."""
    overlap = math.prod(min(axis.kernel / axis.stride, axis.windows or math.inf) for axis in w.axes)
    return overlap > 2 if w.reduce == "mean" else overlap > 1 or all(axis.dilation == 1 for axis in w.axes)


def _has_costly_padding(space: Space) -> bool:
    return space.op.pad_mode not in ("zeros", "none") or space.op.reduce == "mean"


def _rows(space: Space, tasks: list[Loop], loops: Loops, merged: list[str], lanes: int) -> Loop:
    """Vectors follow the result along the `merged` loops. Returns the loop over their elements."""
    w, last = space.op, len(space.op.axes) - 1
    outer: list[Loop] = []
    across_planes = not w.channels_last and "c" in merged and w.channels > 1  # a vector gathers from several
    if across_planes and (block := space.choose("planes", 8, [0, 4, 16, 32])):  # few enough that their rows stay in L1
        *outer, loops[merged[0]] = tile(space, loops[merged[0]], block, exact=True)
    vector = [loops.pop(name) for name in merged]
    short = w.usual and merged == [f"o{last}"] and [*loops][-1:] == [f"o{last - 1}"]  # its masks can serve all the rows
    inside = [loops.popitem()[1]] if short and space.choose("rows_inside", 1, [0]) else []
    space.sch.reorder(*tasks, *outer, *loops.values(), *vector, *inside)
    vectorize(space, vector, lanes)
    stores = space.choose("prefetch", 2048, [0, 4096, 8192]) // DTYPES[w.dtype].size
    space.mark(vector[0], Prefetch(stores, lanes * space.choose("loads_ahead", 16 * (not last), [0, 16, 64])))
    if not (outer or inside):  # those write short pieces, far apart
        stream(space, vector)
    return [*vector, *inside][-1]


def _images(w: Any) -> int:
    """How many a task takes. If they take turns in the result, short pieces would share cache lines between threads."""
    windows = math.prod(sized(axis.windows, w.usual or RUN) for axis in w.axes)
    return min(max(RUN // windows, 1), 64) if w.order.endswith("no") and not w.channels_last else 1


def _tasks(space: Space, loops: Loops, merged: list[str], lanes: int, whole_channels: bool, square: bool) -> list[Loop]:
    """Take the loops over tasks out of `loops`. A task has all the taps of some windows, mostly of one image."""
    w = space.op
    extents = {name: sized(space.extent(loop), 1 if name == "n" else 128) for name, loop in loops.items()}
    names = ["n", *["c"] * (not whole_channels), *w.along("o")]
    images = 1 if "n" in merged else _images(w)
    if w.order.endswith("no"):
        names.insert(not whole_channels, names.pop(0))
    few_tasks = images > 1 and w.channels < 8 and w.axes[0].stride <= 2
    if w.order[-1] == "o" and w.volume("k") > (4 if few_tasks else 256):
        names.insert(-len(w.axes), "k0")  # or a task would write a few elements per tap
    room = space.choose("task_kib", 256, [64, 1024]) * 1024 // DTYPES[w.dtype].size
    if "k0" not in (*names, *merged) and w.order.index("o") < w.order.index("k") and w.volume("ck") > 2 * room:
        names[1:1] = ["c"] * (whole_channels and w.order[-1] == "k") + ["k0"]  # there may be few such large windows
    names = [name for name in dict.fromkeys(names) if name not in merged[1:] or square]
    each = math.prod(extent for name, extent in extents.items() if name not in names)
    room = max(task_size(space, room) // each, 1024 * (w.order[-1] == "o"), RUN * (images > 1), 1)
    tasks, free, elements = [], w.axes[0].windows is None, room * each
    for name in reversed(names):
        if name == "n" and images > 1:
            outer, loops[name] = tile(space, loops[name], images)
            space.mark(loops[name], Overshoots())
            tasks.append(outer)
        elif name[0] != "o" and name not in merged:
            tasks.append(loops.pop(name))
        elif name == "o0" and free:
            if _has_costly_padding(space):  # TVM must know a task's rows to copy them
                parts = -(-(4 if w.usual else 16) // (1 if whole_channels else w.channels))
                outer, loops[name] = space.sch.split(loops[name], [parts, None])
            else:
                others = {key: loops[key] for key in names[: names.index(name)]}
                inner = [loop for key, loop in loops.items() if key not in (name, *others)]
                outer, loops[name] = portions(space, loops[name], [*others.values()], inner, elements)
            tasks.append(outer)
        elif name[0] != "o" or (extents[name] > room and not free):
            size = max(room // lanes, 1) * lanes if name in merged else room
            outer, loops[name] = tile(space, loops[name], size, exact=name in merged and square)
            tasks.append(outer)
        room //= extents[name]
    return tasks[::-1]
