"""Buffers on the stack: a schedule's local ones, and small tiles."""

import itertools

from tvm import tirx

from tvmpatch.lowering.nests import found_in, sequence

from .lanes import Expr
from .streaming import LINE

ROOM = 32 * 1024  # More bytes for tiles gain little, and a caller's thread may have a small stack.


def on_stack(buffer: Expr) -> tirx.Stmt:
    """Left alone, TVM would call the allocator even for an accumulator."""
    return tirx.AllocBuffer(buffer, annotations={"disable_lower_builtin": tirx.const(True)})


def stacked(body: tirx.Stmt) -> set[int]:
    """The handles of the buffers that go on the stack. On the heap, a small tile would cost more than the work on
    it."""
    buffers = [each.buffer for each in found_in(body, tirx.AllocBuffer)]
    local = [each for each in buffers if each.scope() == "local"]
    fixed = (each for each in buffers if each.scope() != "local" and isinstance(each.ty.shape[0], tirx.IntImm))
    tiles = sorted(fixed, key=_nbytes)
    small = [tile for tile, total in zip(tiles, itertools.accumulate(map(_nbytes, tiles))) if total <= ROOM]
    return {each.__chandle__() for each in local + small}


def in_lines(buffer: Expr) -> tirx.Stmt:
    """Allocate a buffer on the stack, at the start of a cache line. TVM aligns no further than 16 bytes, or than the
    elements."""
    if _nbytes(buffer) < LINE:
        return on_stack(buffer)
    lines = tirx.decl_buffer([-(-_nbytes(buffer) // LINE)], f"uint8x{LINE}", buffer.name, scope="local")
    data = tirx.reinterpret(tirx.buffer_data_pointer_type(buffer), lines.data)
    return sequence(on_stack(lines), tirx.DeclBuffer(buffer, data=data))


def _nbytes(buffer: Expr) -> int:
    return int(buffer.ty.shape[0]) * buffer.dtype.bits // 8
