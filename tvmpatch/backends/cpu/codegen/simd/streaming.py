"""Stores that bypass the cache, and so do not first read the line that they fill."""

import math

import tvm
from tvm import tirx

from tvmpatch.lowering.nests import find_loop, integer, last_store, sequence
from tvmpatch.schedules.primitives import Stream

from .lanes import Algebra, Expr, Lanes

LINE = 64  # A cache line has so many bytes.
NARROWEST = 16  # Streaming fewer bytes at a time is no faster than storing.
MIB = 2**20  # A schedule gives its threshold in this unit.
AHEAD = 4096  # The end of a row is not streamed, and is prefetched so many bytes early.
WANTED = tirx.Var("streams", "bool")

# LLVM has no intrinsic for this, and TVM cannot mark a store, so it is a function to inline. The empty assembly hides
# where the value came from. LLVM would merge some shuffles into ordinary stores, and a line that gets both is slow.
INSTRUCTION = """define i32 @{name}(ptr %address, {vector} %value) {{
  %words = bitcast {vector} %value to {words}
  %hidden = call {words} asm "", "=x,0"({words} %words) nounwind
  store {words} %hidden, ptr %address, align {alignment}, !nontemporal !{{i32 1}}
  ret i32 0
}}"""
FLOATS = {"float16": "half", "float32": "float", "float64": "double"}


def decided(loop: tirx.Stmt) -> tirx.Stmt:
    """Bind `WANTED` before a loop that may stream, as only the call can tell whether its result suits that."""
    streams = find_loop(loop, Stream)
    if streams is None:
        return loop
    result = last_store(streams).buffer
    least = integer(Stream.of(streams).mib * MIB)
    nbytes = result.ty.shape[0].astype("int64") * (result.dtype.bits // 8)
    suits = tirx.call_extern("int32", "tvmpatch_streams", tirx.address_of(result), nbytes, least)
    return sequence(tirx.Bind(WANTED, suits > 0), loop)


def alignment(algebra: Algebra, buffer: Expr, addresses: Lanes, whole: bool) -> int:
    """The bytes that a vector can be streamed in at a time, or 0.

    A `whole` vector is known to start on a multiple of its width.
    """
    base, offset = addresses[0]
    count = len(set(addresses))
    if addresses[:count] != tuple((base, offset + i) for i in range(count)):
        return 0
    start = 0 if whole else math.gcd(algebra.divisors.get(base, 1), offset)
    size = math.gcd(start, count, len(addresses)) * buffer.dtype.bits // 8
    return size if size >= NARROWEST else 0


def store(buffer: Expr, index: Expr, value: Expr, alignment: int) -> tirx.Stmt:
    """The index is a multiple of `alignment` bytes."""
    dtype = value.ty.dtype
    name = f"stream_{value.ty.dtype}_{alignment}"
    vector = f"<{dtype.lanes} x {FLOATS.get(str(buffer.dtype), f'i{dtype.bits}')}>"
    words = f"<{dtype.lanes * dtype.bits // 32} x i32>"
    call = tirx.call_extern("int32", name, tirx.address_of(tirx.BufferLoad(buffer, [index])), value)
    source = INSTRUCTION.format(name=name, vector=vector, words=words, alignment=alignment)
    return tirx.AttrStmt("default", "pragma_import_llvm", tvm.ir.StringImm(source), tirx.Evaluate(call))
