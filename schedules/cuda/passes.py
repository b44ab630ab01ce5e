"""What the schedules of moving windows share: the passes around the main one, and joining stages in a grid."""

import math

from tvmpatch.core.dtypes import DTYPES

from ..graph import apart
from ..primitives import Lean, Primitive, Wide
from ..queries import inverted
from ..space import Loop, Loops, Space
from .common import real_size, thread_each

SECTOR = 32  # bytes; a warp should use all of each one that it touches


def join(space: Space, last: list[Loop], inner: dict[str, Loops], grid: Primitive) -> tuple[Loop, dict[str, Loops]]:
    """Make the outer loops of some stages one grid, down to the `last` of each. Gives that loop, and those within."""
    sch, stages = space.sch, [*inner]
    if len(stages) > 1:
        sch.merge(*last)
    nests = {stage: sch.get_loops(stage) for stage in stages}
    depth = len(nests[stages[0]]) - len(inner[stages[0]])
    outer = nests[stages[0]][:depth]
    apart(space, outer)
    space.mark(outer[0], grid)
    space.mark(outer[0], Lean(space.choose("registers", 64, [40, 128])))
    return outer[-1], {stage: dict(zip(inner[stage], nests[stage][depth:])) for stage in stages}


def copy_pass(space: Space, stage: str, threads: int) -> None:
    """A pass that moves the channels of an array, or narrows it. A warp takes 8 pixels by 4 vectors of channels, which
    fills its sectors on both sides."""
    sch, loops, width = space.sch, space.loops(stage), math.gcd(16 // real_size(space.op), space.op.channels)
    pieces, channels = sch.split(loops.pop("c"), [None, width])
    tasks = [*loops.values(), pieces]
    if stage.endswith("_rows") or [*space.op.output.axes][-1] != "c":
        *others, pixels = loops.values()
        runs, pixels = sch.split(pixels, [None, SECTOR // DTYPES[space.op.dtype].size])
        tasks = [*others, runs, pieces, pixels]
    sch.reorder(*tasks, channels)
    thread_each(space, tasks, threads, lanes=[channels])
    space.unroll(channels)
    space.mark(channels, Wide())


def cleared_first(space: Space, stage: str, threads: int) -> tuple[str, Loops]:
    """Clear a scatter in a pass of its own. Gives the name and the loops of what is left of the stage."""
    cleared, loops = inverted(space, stage)
    *others, last = cleared.values()
    vectors, lanes = space.sch.split(last, [None, math.gcd(16 // real_size(space.op), space.extent(last) or 1)])
    thread_each(space, [*others, vectors], max(threads, 256), lanes=[lanes])
    space.unroll(lanes)
    space.mark(lanes, Wide())
    return f"{stage}_update", loops


def read_own_channels(space: Space, scatter: str, loop: Loop) -> Loop:
    """Load them once for all the taps, each of which has a branch of its own. Gives the loop over those channels."""
    sch, with_channels = space.sch, {each.name: [*each.axes] for each in space.op.inputs if "c" in each.axes}
    (name,) = (name for name in sources(space, scatter) if name.removesuffix("_rows") in with_channels)
    copy = sch.cache_read(scatter, sources(space, scatter).index(name), "local", [scatter])
    sch.compute_at(copy, loop, preserve_unit_loops=True)
    axes = with_channels.get(name, ["c"])
    loops = sch.get_loops(copy)[axes.index("c") - len(axes) :]
    if len(loops) > 1:
        sch.reorder(*loops[1:], loops[0])
    space.unroll(loops[0])
    return loops[0]


def sources(space: Space, stage: str) -> list[str]:
    return [region.source.name for region in space.sch.get(space.sch.get_sblock(stage)).reads]
