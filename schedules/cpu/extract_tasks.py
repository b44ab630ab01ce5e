"""Dividing `extract`'s result into tasks. A task has all the taps of some windows, mostly of one image."""

import math
from typing import Any, NamedTuple

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.core.geometry import kind_of

from ..primitives import Overshoots
from ..space import Loop, Loops, Space, ceil_div, sized
from .common import portions, task_size, tile
from .extract_padding import has_costly_padding

RUN = 2**13  # A task should write so many elements in one piece, where the next piece is another image's.


class _Division(NamedTuple):
    axes: list[str]  # The tasks divide these axes, of which the first is the outermost.
    extents: dict[str, int]  # A dynamic axis has a typical length here.
    images: int  # A task takes so many images.
    steps: int  # A task has room for so many steps along those axes.
    elements: int  # They come to so many elements of the result.


def split_into_tasks(
    space: Space, loops: Loops, vector_axes: list[str], lanes: int, in_squares: bool
) -> tuple[list[Loop], dict[str, int]]:
    """Take the loops over tasks out of `loops`. This gives them, and a task's share of each axis."""
    division = _divide(space, loops, vector_axes, in_squares)
    tasks = _cut(space, loops, division, vector_axes, lanes, in_squares)
    share = {name: sized(space.extent(loops[name]), 32) if name in loops else 1 for name in space.op.output.axes}
    return tasks or [space.sch.add_unit_loop(next(iter(loops.values())))], share


def _divide(space: Space, loops: Loops, vector_axes: list[str], in_squares: bool) -> _Division:
    """Decide which axes the tasks divide, and how many steps along them fit a task's share of the cache."""
    op = space.op
    extents = {name: sized(space.extent(loop), 1 if name == "n" else 128) for name, loop in loops.items()}
    images = 1 if "n" in vector_axes else _images_per_task(op)
    room = space.choose("task_kib", 256, [64, 1024]) * 1024 // DTYPES[op.dtype].size
    axes = _task_axes(op, vector_axes, images, room)
    if not in_squares:  # Only the outermost of a vector's loops can be split.
        axes = [name for name in axes if name not in vector_axes[1:]]
    step = math.prod(extent for name, extent in extents.items() if name not in axes)
    steps = max(task_size(space, room) // step, 1)
    if op.order.endswith("o"):  # Each tap's plane should get a long run.
        steps = max(steps, 1024)
    if images > 1:
        steps = max(steps, RUN)
    return _Division(axes, extents, images, steps, steps * step)


def _images_per_task(op: Any) -> int:
    """If the images take turns in the result, short pieces of one would share cache lines between threads."""
    if not op.order.endswith("no") or op.channels_last:
        return 1
    windows = math.prod(sized(axis.windows, op.size_hint or RUN) for axis in op.axes)
    return min(max(RUN // windows, 1), 64)


def _keeps_channels_together(op: Any) -> bool:
    """A task takes all the channels if they lie side by side in the image, or within a window of the result."""
    return op.channels_last or op.is_outer("o", "c")


def _task_axes(op: Any, vector_axes: list[str], images: int, room: int) -> list[str]:
    if _keeps_channels_together(op):
        leading = ["n"]
    else:
        leading = ["c", "n"] if op.order.endswith("no") else ["n", "c"]
    if _has_many_tap_planes(op, images):
        leading.append("k0")
    elif "k0" not in vector_axes and op.is_outer("o", "k") and op.volume("ck") > 2 * room:
        # One window overfills a task, and there may be few windows, so each is divided too.
        divides_channels = _keeps_channels_together(op) and op.order.endswith("k")
        leading[1:1] = ["c", "k0"] if divides_channels else ["k0"]
    return [*leading, *op.along("o")]


def _has_many_tap_planes(op: Any, images: int) -> bool:
    """Whether a task with all the taps would write only a few elements into each one's plane."""
    has_few_tasks = images > 1 and op.channels < 8 and op.axes[0].stride <= 2
    return op.order.endswith("o") and op.volume("k") > (4 if has_few_tasks else 256)


def _cut(
    space: Space, loops: Loops, division: _Division, vector_axes: list[str], lanes: int, in_squares: bool
) -> list[Loop]:
    """From the innermost axis outwards, a task keeps as much of each as it still has room for."""
    tasks: list[Loop] = []
    room = division.steps
    is_dynamic = space.op.axes[0].windows is None
    for name in reversed(division.axes):
        is_windows = kind_of(name) == "o"
        is_vector = name in vector_axes
        if name == "n" and division.images > 1:
            outer, loops[name] = tile(space, loops[name], division.images)
            space.mark(loops[name], Overshoots())
            tasks.insert(0, outer)
        elif not (is_windows or is_vector):
            tasks.insert(0, loops.pop(name))
        elif name == "o0" and is_dynamic:
            outer, loops[name] = _cut_dynamic_rows(space, loops, division)
            tasks.insert(0, outer)
        elif not is_windows or (division.extents[name] > room and not is_dynamic):
            size = max(room // lanes, 1) * lanes if is_vector else room
            outer, loops[name] = tile(space, loops[name], size, exact=is_vector and in_squares)
            tasks.insert(0, outer)
        room //= division.extents[name]
    return tasks


def _cut_dynamic_rows(space: Space, loops: Loops, division: _Division) -> tuple[Loop, Loop]:
    op = space.op
    if has_costly_padding(op):  # TVM must know how many tasks there are, to copy one's rows.
        wanted = 4 if op.size_hint else 16
        count = wanted if _keeps_channels_together(op) else ceil_div(wanted, op.channels)
        return space.sch.split(loops["o0"], [count, None])
    outside = division.axes[: division.axes.index("o0")]
    inner = [loop for name, loop in loops.items() if name not in ("o0", *outside)]
    return portions(space, loops["o0"], [loops[name] for name in outside], inner, division.elements)
