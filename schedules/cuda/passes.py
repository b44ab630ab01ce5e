"""What the strategies for moving windows share on a GPU: the passes around the main one, and joining stages in a
grid."""

import math

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.ops.parts.roles import Role

from ..primitives import Lean, Primitive, Wide
from ..queries import has_channels_last, split_off_clearing
from ..space import Loop, Loops, Space
from .common import real_lanes, thread_each
from .hardware import SECTOR, SHARED_BYTES


def join(space: Space, last: list[Loop], inner: dict[str, Loops], grid: Primitive) -> tuple[Loop, dict[str, Loops]]:
    """Make the outer loops of some stages one grid, down to the `last` of each. This gives that loop, and each stage's
    `inner` loops anew."""
    sch, stages = space.sch, list(inner)
    if len(stages) > 1:
        sch.merge(*last)
    nests = {stage: sch.get_loops(stage) for stage in stages}
    depth = len(nests[stages[0]]) - len(inner[stages[0]])
    outer = nests[stages[0]][:depth]
    space.force_parallel(outer)
    space.mark(outer[0], grid)
    space.mark(outer[0], Lean(space.choose("registers", 64, [40, 128])))
    return outer[-1], {stage: dict(zip(inner[stage], nests[stage][depth:])) for stage in stages}


def last_stages(space: Space, passes: list[str]) -> list[str]:
    """The stages with queries that are left in global memory: the results and the scatters."""
    results = [result.name for result in space.op.results]
    return [stage for stage in space.stages() if stage not in passes and (stage in results or space.scattered(stage))]


def fitting_queries(space: Space, wanted: int, bytes_per_query: int) -> int:
    """A block's queries must fit shared memory. If even one overfills it, the compiler moves tiles to scratch
    memory."""
    fitting = max(SHARED_BYTES // bytes_per_query, 1)
    power_of_two = 1 << (fitting.bit_length() - 1)
    return min(wanted, power_of_two, space.op.points or wanted)


def copy_pass(space: Space, stage: str, threads: int) -> None:
    """A pass that moves the channels of an array, or narrows it. A warp takes 8 pixels by 4 vectors of channels, which
    fills its sectors on both sides."""
    sch = space.sch
    loops = space.loops(stage)
    width = math.gcd(real_lanes(space.op), space.op.channels)
    pieces, channels = sch.split(loops.pop("c"), [None, width])
    tasks = [*loops.values(), pieces]
    if space.role(stage) == Role.CHANNELS_LAST_COPY or not has_channels_last(space.op.output):
        *others, pixels = loops.values()
        runs, pixels = sch.split(pixels, [None, SECTOR // DTYPES[space.op.dtype].size])
        tasks = [*others, runs, pieces, pixels]
    sch.reorder(*tasks, channels)
    thread_each(space, tasks, threads, lanes=[channels])
    space.unroll(channels)
    space.mark(channels, Wide())


def cleared_first(space: Space, stage: str, threads: int) -> tuple[str, Loops]:
    """Clear a scatter in a pass of its own. This gives the name and the loops of what is left of the stage."""
    cleared, loops = split_off_clearing(space, stage)
    *others, last = cleared.values()
    vectors, lanes = space.sch.split(last, [None, math.gcd(real_lanes(space.op), space.extent(last) or 1)])
    thread_each(space, [*others, vectors], max(threads, 256), lanes=[lanes])
    space.unroll(lanes)
    space.mark(lanes, Wide())
    return f"{stage}_update", loops


def read_own_channels(space: Space, scatter: str, loop: Loop) -> Loop:
    """Load a query's channels once for all the taps of a scatter, each of which has a branch of its own. This gives the
    loop over those channels."""
    sch = space.sch
    with_channels = {each.name: list(each.axes) for each in space.op.inputs if "c" in each.axes}
    (name,) = (name for name in space.sources(scatter) if (space.attribute(name, "of") or name) in with_channels)
    copy = sch.cache_read(scatter, space.sources(scatter).index(name), "local", [scatter])
    sch.compute_at(copy, loop, preserve_unit_loops=True)
    axes = with_channels.get(name, ["c"])
    loops = sch.get_loops(copy)[axes.index("c") - len(axes) :]
    if len(loops) > 1:
        sch.reorder(*loops[1:], loops[0])
    space.unroll(loops[0])
    return loops[0]
