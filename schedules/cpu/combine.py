"""Each vector holds positions of one phase of the stride, so it has a fixed set of taps and reads them densely.
The phases are summed in registers and interleaved as they are stored. Where the patches are dense along their taps or
their channels, the vectors are too."""

from typing import NamedTuple

from tvmpatch.core.geometry import Axis
from tvmpatch.ops.parts.windows import block_of

from ..graph import inner_taps
from ..margins import MEAN
from ..primitives import Prefetch
from ..space import Loop, Loops, Space
from .common import lane_loops, real_lanes, shares, tile, transpose, vectorize, volume

MOST_LOADS = 64  # in unrolled code; more would only lengthen the compilation
NEXT_CHANNEL = 2**16  # elements; a larger channel would leave the cache if it were fetched while another is at work


class Nest(NamedTuple):
    """The loops of a task."""

    outer: list[Loop]
    vector: list[Loop]
    phases: list[Loop] = []  # noqa: RUF012
    stored: list[Loop] = []  # noqa: RUF012


def combine(space: Space) -> None:
    _gather(space, space.loops("out"), parallel=True)


def bordered(space: Space) -> None:
    """With enough channels, a task does all the passes on one of them. Otherwise each pass is over the whole batch."""
    w, sch, lanes, last = space.op, space.sch, real_lanes(space), len(space.op.axes) - 1
    sch.compute_inline(f"unpadded{last}")
    apart = not w.channels_last and w.fastest != "c" and space.choose("planes", int(w.channels >= 4), [0, 1])
    plane = space.loops("out")["c"]
    for i in reversed(range(last + 1)):
        stage = "out" if i == last else f"unpadded{i}"
        for reader in (stage, f"border{i}") if apart else ():
            space.read_whole(reader, f"unpadded{i - 1}" if i else "whole", [*w.along("x")])
        loops = space.place(stage, plane) if apart and i < last else space.loops(stage)
        merged = lane_loops(space, loops, lanes // 2, lanes)
        merged = merged if len(merged) < len(loops) - 1 else [*loops][2:]
        vector = [loops.pop(name) for name in merged]
        if not apart:
            space.parallel(*loops.values())
        elif i == last:
            space.parallel(loops["n"], plane)
        vectorize(space, vector, lanes)
        space.accumulate(f"border{i}", vector[-1])
    _gather(space, space.place("whole", plane) if apart else space.loops("whole"), parallel=not apart)


def _gather(space: Space, loops: Loops, parallel: bool) -> None:
    w, sch, lanes, last = space.op, space.sch, real_lanes(space), len(space.op.axes) - 1
    # Whether a task should have all the channels, as they lie together on one side.
    together = w.channels_last or (
        parallel and w.channels > 1 and w.order.index("o") < w.order.index("c") and w.volume("k") < 8 * lanes
    )
    tail: Loops = {name: loops.pop(name) for name in ("c", "z") if name in loops and (name == "z" or together)}
    columns, tasks = loops.pop(f"x{last}"), list(loops.values())
    sch.reorder(*tasks, columns, *tail.values())
    rows: list[Loop] = []
    if not last:
        stride = _period(w.axes[0])
        period = block_of(w.axes[0]) * 4 if w.axes[0].stride < lanes else stride * (lanes if w.fastest[0] == "o" else 1)
        blocks, columns = tile(
            space,
            columns,
            period * max(space.choose("task_kib", 16, [4, 64]) * 256 // period // volume(space, [*tail.values()]), 1),
            exact=True,
        )
        tasks.append(blocks)
    elif w.fastest[0] == "o" and _period(w.axes[-2]) >= 8:  # a phase of the rows reads its own planes
        *rows, tasks[-1] = sch.split(tasks[-1], [None, w.axes[-2].stride])
    elif space.extent(tasks[-1]) is None:
        tasks[-1], *rows = shares(space, tasks[-1], 1 if together else w.channels)
    else:
        room = space.choose("task_kib", 64, [4, 16]) * 256 // volume(space, [columns, *tail.values()])
        tasks[-1], *rows = tile(space, tasks[-1], max(room, 4 * (together and not w.channels_last)))

    nest = _nest(space, columns, tail, lanes)
    # Going down the rows innermost, a vector reads the windows that the row above has brought into the cache.
    inside = rows and not nest.stored and nest.vector != [*tail.values()]
    if inside and space.choose("rows_inside", int(together and not w.channels_last), [0, 1]):
        sch.reorder(*tasks, *nest.outer, *nest.vector, *rows, *nest.phases)
        element = rows[0]
    else:
        sch.reorder(*tasks, *rows, *nest.outer, *nest.vector, *nest.phases, *nest.stored)
        element = [*nest.vector, *nest.stored][-1]
    if parallel:
        space.parallel(*tasks)
    if nest.stored:
        transpose(space, nest.vector, nest.stored, lanes, unroll=False, apart=not w.channels_last or w.channels > lanes)
    else:
        vectorize(space, [*nest.vector, *nest.phases], lanes)
    # Some processors do not foresee masked loads, and none foresees as many streams as there may be taps.
    planes = w.order.index("c") < min(map(w.order.index, "ko"))
    stores = lanes * space.choose("stores_ahead", 16, [0])
    loads = lanes * space.choose("loads_ahead", 4 if together else 16, [0, 4, 8, 16])
    if planes and space.choose("channels_ahead", int(w.axes[-1].size is None), [0, 1]):
        space.mark(nest.vector[0], Prefetch(stores, space.step(0, "c"), NEXT_CHANNEL, loads))
    else:
        space.mark(nest.vector[0], Prefetch(stores, loads))
    _sums(space, element, MOST_LOADS // _loads(space, nest, lanes))


def _period(axis: Axis) -> int:
    """The stride; or 1 if it dwarfs the image, as a loop over its phases would then be nearly all in vain."""
    return axis.stride if axis.stride <= max(axis.size or 2**16, 32) else 1


def _nest(space: Space, columns: Loop, tail: Loops, lanes: int) -> Nest:
    w, sch = space.op, space.sch
    stride, channels = _period(w.axes[-1]), tail.get("c")
    wide = channels is not None and w.channels >= lanes // 2
    if wide and w.channels_last and (w.fastest == "c" or "z" in tail or not space.choose("transpose", 1, [0])):
        return Nest([columns], [*tail.values()])
    if wide and w.fastest == "c" and "z" not in tail and space.choose("transpose", 1, [0]):
        blocks, columns = tile(space, columns, lanes, exact=True)
        return Nest([blocks], [channels], stored=[columns])

    outer, stored, vector = [], [], [*tail.values()]
    if channels is not None and not w.channels_last:
        outer.append(vector.pop(0))
    elif channels is not None and w.channels == 1 and "z" not in tail:
        outer, vector = vector, []
    elif channels is not None and w.fastest != "c" and "z" not in tail and (w.channels >= 4 or w.fastest[0] == "k"):
        *outer, inner = tile(space, vector.pop(), lanes, exact=True)
        stored.append(inner)
    if w.goes_by_window and space.algorithm != "direct":
        blocks, columns = sch.split(columns, [None, block_of(w.axes[-1])])
        return Nest([blocks, *outer], [columns, *vector], stored=stored)
    phased = int((w.fastest[0] == "o" or stride < 4) and not _tries_copies(space))
    if stored and stride > 1 and w.fastest[0] == "o":
        windows, phases = sch.split(columns, [None, stride])
        return Nest([*outer, phases], [windows], stored=stored)
    parts = volume(space, vector)  # of a pixel
    simple = not stored and (parts == 1 or (w.fastest[0] == "o" and parts <= 6))
    if simple and stride * parts > 1 and (stride <= 32 or phased) and space.choose("phases", phased, [0, 1]):
        windows, phases = sch.split(columns, [None, stride])
        *blocks, phases = sch.split(phases, [None, max(lanes // parts, 1)]) if stride * parts > 16 else [phases]
        return Nest([*outer, *blocks], [windows], [phases, *vector])
    whole = not _tries_copies(space) and (
        1 < stride * volume(space, vector) <= (2 if stored else 16) * lanes
    )  # periods, so that each lane keeps its phase
    if not whole and stride >= lanes and w.fastest[0] in "kc":
        windows, columns = sch.split(columns, [None, stride])
        return Nest([windows, *outer], [columns, *vector], stored=stored)
    return Nest(outer, [*(sch.split(columns, [None, stride]) if whole else [columns]), *vector], stored=stored)


def _tries_copies(space: Space) -> bool:
    """Whether each element looks for its copies in the padding, as it must where that is vast."""
    return space.op.pad_mode != "zeros" and space.op.reduce == "sum" and space.algorithm == "direct"


def _loads(space: Space, nest: Nest, lanes: int) -> int:
    """About how many one tap takes, in one step of the vectors."""
    w, (_, *others) = space.op, nest.vector
    if nest.phases:
        return volume(space, nest.phases) * (1 if w.fastest[0] == "o" and w.axes[-1].stride <= lanes else 4)
    dense = w.fastest == "c" and w.channels >= lanes // 2 and "z" not in space.loops("out")
    dense |= not others and (w.axes[-1].stride == 1 or bool(nest.stored)) and w.fastest[0] == "o"
    return (
        1
        if dense
        else 4
        if w.fastest[0] == "k" and w.axes[-1].stride >= lanes
        else lanes * min(volume(space, others), 3)
    )


def _sums(space: Space, element: Loop, room: int) -> None:
    w, last = space.op, len(space.op.axes) - 1
    copies = _tries_copies(space)
    most = space.choose("unroll", 27, [1, 4, 9]) if not copies and w.axes[-1].stride <= 4 else 9
    taps = inner_taps(space) if copies else tuple(f"j{i}" for i in range(last + 1))
    for stage in space.stages("scale"):
        space.sch.compute_inline(stage)
    for stage in space.stages("sums", "high", *MEAN):
        by_window = w.goes_by_window and space.algorithm != "direct" and stage in ("sums", "high")
        sums = space.accumulate(stage, element, taps, max(most, 32) if by_window else min(most, room))
        if f"r{last}" in sums:  # so that the lanes are known to read forwards or backwards
            space.unroll(sums[f"r{last}"])
