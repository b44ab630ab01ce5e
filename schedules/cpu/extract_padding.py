"""Where `extract` pads its image on a CPU: inside each load, or in a copy of a task's rows.

Masks make zero padding almost free. Other padding is worth a copy, if that is small and the windows overlap.
"""

import math
from typing import Any

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.ops.parts.roles import Role

from ..primitives import DynamicTiles
from ..space import Loop, Space
from .common import pack
from .hardware import TILE_BYTES

# A mean's stages with the first role read sums that have the second.
READERS_OF_SUMS = (Role.PADDED, Role.OVERLAP), (Role.WEIGHT_SCALE, Role.RAW_OVERLAP)


def has_costly_padding(op: Any) -> bool:
    """A mean counts too, as it divides each pixel that it reads."""
    return op.pad_mode not in ("zeros", "none") or op.reduce == "mean"


def place_padding(
    space: Space, share: dict[str, int], tasks: list[Loop], element: Loop, lanes: int, reads_along_taps: bool
) -> None:
    """`share` is a task's share of each axis, and `element` the loop over single elements of the result."""
    copies = _copies_rows(space, share, reads_along_taps)
    if copies and space.op.axes[0].windows is None:  # TVM would give each task room for all the rows.
        space.mark(tasks[0], DynamicTiles())
    for role, role_of_sums in READERS_OF_SUMS:
        for stage in space.with_role(role):
            if copies:
                *_, reader = pack(space, stage, tasks[-1], lanes).values()
            else:
                space.sch.compute_inline(stage)
                reader = element
            for sums in space.with_role(role_of_sums):
                space.place(sums, reader, "local")


def _copies_rows(space: Space, share: dict[str, int], reads_along_taps: bool) -> bool:
    op = space.op
    pixels = math.prod(
        (share[f"o{i}"] - 1) * axis.stride + (share[f"k{i}"] - 1) * axis.dilation + 1 for i, axis in enumerate(op.axes)
    )
    fits = pixels * share["c"] * share["n"] * DTYPES[op.dtype].size <= 4 * TILE_BYTES
    is_costly = has_costly_padding(op)
    has_known_rows = is_costly or op.axes[0].windows is not None
    if not (fits and has_known_rows):
        return False
    reads = math.prod(share[name] for name in op.layout("ko"))
    pays = is_costly and pixels <= 1.5 * reads and not reads_along_taps and _rereads(op)
    return bool(space.choose("pack", int(pays), [0, 1]))


def _rereads(op: Any) -> bool:
    """Whether the windows overlap enough for a copy to pay. A mean's copy must save some divisions."""
    overlap = math.prod(min(axis.kernel / axis.stride, axis.windows or math.inf) for axis in op.axes)
    if op.reduce == "mean":
        return overlap > 2
    return overlap > 1 or all(axis.dilation == 1 for axis in op.axes)
