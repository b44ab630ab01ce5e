"""`combine` from small windows that each lie in one piece. A task first transposes the windows that meet its tile, in
registers, into a plane for each tap. Its sums then read those densely."""

import math
from collections.abc import Sequence
from typing import Any

from tvmpatch.core.geometry import Axis

from ..primitives import Boxed, Overshoots, Prefetch
from ..space import Loops, Space, even_tile, sized
from .across import MOST_LANES
from .combine import MOST_LOADS, sums
from .common import TILE_BYTES, real_lanes, tile, transpose, vectorize
from .phases import loads_per_tap, nest_of


def turned(space: Space) -> None:
    w, sch, lanes = space.op, space.sch, real_lanes(space)
    space.reads("sums", "turned", lambda index, shape: _windows(w, index, shape))
    sizes = _tile(w, space.choose("turned_kib", 128, [32, 512]) * 256)
    tasks, inner = [space.loops("out")["n"]], {}
    for name, loop in [*space.loops("out").items()][1:]:
        outer, inner[name] = sch.split(loop, [None, sizes[name]])
        tasks.append(outer)
    if w.order.index("o") < w.order.index("c"):  # the next task reads on in the same windows
        tasks.append(tasks.pop(1))
    *rows, columns = inner.values()
    sch.reorder(*tasks, *rows, columns)
    nest = nest_of(space, columns, {}, lanes, w.replace(order="ncko"))
    sch.reorder(*tasks, *rows, *nest.outer, *nest.vector, *nest.phases)
    space.parallel(*tasks)
    space.mark(tasks[0], Boxed())
    vectorize(space, [*nest.vector, *nest.phases], lanes)
    space.mark(nest.vector[0], Overshoots())
    space.mark(nest.vector[0], Prefetch(lanes * space.choose("stores_ahead", 4, [0, 16])))
    sums(space, nest.vector[-1], MOST_LOADS // loads_per_tap(space, nest, lanes, w.replace(order="ncko")))

    loops, side = space.place("turned", tasks[-1]), min(lanes, MOST_LANES)
    *windows, along = (loops.pop(name) for name in w.along("o"))
    inside = [name for name in w.inputs[0].axes if name in loops and w.order.index(name[0]) > w.order.index("o")]
    piece = [loops.pop(name) for name in inside]
    sch.reorder(*loops.values(), *windows, along, *piece)
    (across, stored), (down, read) = (tile(space, loop, side, exact=True) for loop in (along, sch.fuse(*piece)))
    sch.reorder(across, down, read, stored)
    transpose(space, [read], [stored], side)
    space.mark(read, Prefetch(loads=space.choose("pieces_ahead", 1024, [0, 256, 4096])))


def applies(w: Any) -> bool:
    """Where small square windows overlap so much that vectors of their taps would be mostly idle, and a row has a
    vector of them. One channel's taps are worse to read for having the others' between them. With a free size, tiles
    are too often half empty at a larger stride."""
    last = w.axes[-1]
    most = {"ncok": int(2 < last.kernel < 7), "nock": 2, "nokc": 3 * (w.channels < 8)}[w.order]
    overlap = last.dilation == 1 and last.stride <= min(last.kernel - 1, most, 3 if last.size else 1)
    suits = len(w.axes) == 2 and last.kernel <= 7 and sized(last.windows) >= 10 and not w.channels_last
    bounded = all(axis.before is not None and axis.stride <= 8 for axis in w.axes)
    return overlap and suits and bounded and 4 * _elements(w, _tile(w, 0)) <= 2 * TILE_BYTES


def _tile(w: Any, room: int) -> dict[str, int]:
    """Of the image. It has some four times its halo, and grows towards `room` elements of the patches."""
    channels = {"ncok": 1, "nock": even_tile(w.channels, max(64 // w.volume("k"), 4)), "nokc": w.channels}[w.order]
    sizes = {"c": channels} | {f"x{i}": _fitted(a, 4 * (_met(a, 1) - 1), w.usual) for i, a in enumerate(w.axes)}
    sizes["x1"] = _fitted(w.axes[1], 64, w.usual, MOST_LANES)
    for name, axis in reversed([*zip(w.along("x"), w.axes)]):
        while sizes[name] < sized(axis.size, w.usual or 64):
            larger = _fitted(axis, 2 * sizes[name] // axis.stride, None, MOST_LANES if name == "x1" else 1)
            if larger <= sizes[name] or _elements(w, sizes | {name: larger}) > room:
                break
            sizes[name] = larger
    return sizes


def _fitted(axis: Axis, windows: int, usual: int | None, whole: int = 1) -> int:
    """The positions of about that many windows, which are a multiple of `whole`."""
    everything = (size := axis.size or usual) and -(-size // axis.stride)
    count = even_tile(everything and -(-everything // whole), -(-windows // whole)) * whole
    return min(count, everything or count) * axis.stride


def _met(axis: Axis, positions: int) -> int:
    """A bound on the windows that meet so many neighbouring positions."""
    return (positions + axis.extent - 2) // axis.stride + 1


def _elements(w: Any, sizes: dict[str, int]) -> int:
    return sizes["c"] * w.volume("k") * math.prod(_met(axis, sizes[f"x{i}"]) for i, axis in enumerate(w.axes))


def _windows(w: Any, index: Loops, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
    """What one position's sum reads."""
    padded = [(index[f"x{i}"] + axis.before, axis) for i, axis in enumerate(w.axes)]
    windows = [((x - axis.extent) // axis.stride + 1, x // axis.stride + 1) for x, axis in padded]
    taps = [(n * 0, n) for n in shape[2 : 2 + len(w.axes)]]
    return [(index["n"], index["n"] + 1), (index["c"], index["c"] + 1), *taps, *windows]
