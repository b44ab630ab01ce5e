"""What the strategies share in which each warp multiplies matrices: see `tvmpatch.backends.cuda.codegen.warps`."""

import math
from collections.abc import Sequence

from tvmpatch.core.dtypes import DTYPES
from tvmpatch.ops.parts.roles import Role

from ..primitives import Asynchronous, BlockEach, Columns, Lean, OwnBarriers, Rows, WarpProduct, Warps, Wide
from ..space import Loop, Space, divisor
from .hardware import VECTOR_BYTES, WARP, has_tensor_cores

WARP_ROWS = 16
BESIDE_TILES = 40  # A thread needs about so many registers besides its fragments.
FOR_PLAIN_PRODUCTS = 32  # Without tensor cores, it needs so many more for the factors that it has loaded.
REGISTERS = 96, 128, 168, 255  # With each, one block of 128 threads less fits a multiprocessor.


def uses_tensor_cores(space: Space) -> bool:
    return DTYPES[space.op.dtype].size == 2 and has_tensor_cores(space.target)


def grid_of_warps(space: Space, blocks: Sequence[Loop], warps: Loop, in_fragments: int) -> None:
    """A thread's fragments take so many registers."""
    space.force_parallel(blocks)
    needed = in_fragments + BESIDE_TILES + (0 if uses_tensor_cores(space) else FOR_PLAIN_PRODUCTS)
    registers = next((each for each in REGISTERS if needed <= each), REGISTERS[-1])
    for primitive in (BlockEach((space.extent(warps) or 1) * WARP), Lean(registers), OwnBarriers()):
        space.mark(blocks[0], primitive)
    space.mark(warps, Warps())


def in_registers(space: Space, rows: Loop, columns: Loop, paired: bool = False) -> None:
    space.sch.reorder(rows, columns)
    space.mark(rows, Rows())
    space.mark(columns, Columns(paired))


def start_at(space: Space, stage: str, loop: Loop) -> None:
    """Give a sum its first value before that loop. The loops over its rows and columns must be marked."""
    space.sch.decompose_reduction(stage, loop)


def multiply(space: Space, stage: str, terms: Sequence[Loop], columns: Loop, rows: Loop, start: Loop) -> None:
    """Make the last loop over `terms` a warp's product. Its sums start before the loop `start`."""
    space.sch.reorder(*terms, columns, rows)
    space.mark(rows, Rows())
    space.mark(columns, Columns())
    start_at(space, stage, start)
    space.mark(terms[-1], WarpProduct(uses_tensor_cores(space)))


def fetch(space: Space, stage: str, lines: Loop, along: Loop | None, sharing: int, length: int) -> None:
    """A block's threads fill a shared tile. Its `lines` are copied from an array's, which have that `length`. With no
    loop `along` them, a line is one number.

    At most so many neighbouring threads are `sharing` a line.
    """
    sch = space.sch
    if along is None:  # The first of those threads takes the number.
        width = 1
        lines, along = sch.split(lines, [None, 1])
    else:
        width = math.gcd(VECTOR_BYTES // DTYPES[space.dtype(stage)].size, length)
        sharing = divisor((space.extent(along) or 1) // width, sharing)
    own, lane, vector = sch.split(along, [None, sharing, width])
    sch.reorder(lines, lane, own, vector)
    space.unroll(own)
    space.force_parallel([lines, lane])
    if space.role(stage) == Role.COLUMN_COPY:
        copy_vectors(space, stage, vector)


def copy_vectors(space: Space, stage: str, vector: Loop) -> None:
    """That loop copies one vector to shared memory."""
    space.unroll(vector)
    space.mark(vector, Wide())
    nbytes = (space.extent(vector) or 1) * DTYPES[space.dtype(stage)].size
    if nbytes >= 4 and has_tensor_cores(space.target):
        space.mark(vector, Asynchronous())
