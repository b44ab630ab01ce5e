"""Cutting the outermost vectorized loops into vectors."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvm import tirx

from tvmpatch.core.targets import Target
from tvmpatch.lowering.nests import ceiling, find_loop, integer, last_store, nest, product, sequence, serial, substitute
from tvmpatch.schedules.primitives import Aligned, Distance, Prefetch, Stream, Vectors

from . import streaming
from .chunk import Chunk
from .interior import Interior
from .lanes import Algebra, Expr, constant
from .stack import in_lines, stacked

ALWAYS = integer(1, "bool")
MOST_VECTORS = 12  # More in one step of a loop would only lengthen the compilation.


def vectorize(body: tirx.Stmt, target: Target, parameters: Sequence[tirx.Var]) -> tirx.Stmt:
    """Rewrite a flattened statement."""
    masked_bits = _narrowest_masked(target)
    machine = 8 * target.vector_bytes, masked_bits, target.prefetch_level
    small = stacked(body)

    def distance(factors: int | Distance) -> Expr | None:
        if not factors:
            return None
        return product([factors] if isinstance(factors, int) else factors, parameters)

    def vectors(loop: tirx.For, streams: bool) -> tirx.Stmt:
        ahead = Prefetch.of(loop)
        loads = distance(ahead.loads)
        if ahead.most and loads is not None:
            loads = tirx.Select(loads > ahead.most, integer(ahead.otherwise), loads)
        chunk = Chunk(Algebra(), *machine, Vectors.of(loop).count, Aligned.marks(loop), distance(ahead.stores), loads)
        if not (streams and Stream.marks(loop)):
            return _strips(loop, chunk)
        if not Stream.of(loop).peel:
            return _strips(loop, replace(chunk, stream=True))
        is_long = loop.extent * last_store(loop).buffer.dtype.bits >= 8 * Stream.LONG_ROW
        lines = _lines(loop, chunk)
        return lines if isinstance(is_long, tirx.IntImm) else tirx.IfThenElse(is_long, lines, _strips(loop, chunk))

    def rewritten(node: Any, streams: bool | None = None) -> tirx.Stmt:
        again = functools.partial(rewritten, streams=streams)
        if isinstance(node, tirx.SeqStmt):
            return sequence(*map(again, node.seq))
        if isinstance(node, tirx.IfThenElse):
            return tirx.IfThenElse(node.condition, again(node.then_case), node.else_case and again(node.else_case))
        if isinstance(node, tirx.AllocBuffer) and node.buffer.__chandle__() in small:
            return in_lines(node.buffer)
        if not isinstance(node, tirx.For):
            return node
        if streams is None and find_loop(node, Stream) is not None:
            # The test goes outside all loops, or LLVM would optimise neither branch well.
            return tirx.IfThenElse(streaming.WANTED, rewritten(node, True), rewritten(node, False))
        if node.kind == tirx.ForKind.VECTORIZED:
            return vectors(node, bool(streams))
        kind = tirx.ForKind.SERIAL if node.kind == tirx.ForKind.UNROLLED else node.kind  # LLVM decides.
        return tirx.For(node.loop_var, node.min, node.extent, kind, again(node.body))

    return rewritten(body)


def _strip(loop: tirx.For, whole: Chunk, first: Expr, count: int, condition: Expr = ALWAYS) -> tirx.Stmt:
    """`count` iterations of a nest, from `first` on."""
    loops, body = nest(loop)
    ((base, offset),) = whole.index(first)
    inner = list(itertools.product(*(range(int(each.extent)) for each in loops[1:])))
    points = [((base, offset + i), *constant(*point)) for i in range(count) for point in inner]

    def translated(interior: Interior | None) -> tirx.Stmt:
        chunks = replace(whole, interior=interior).spread([each.loop_var for each in loops], points)
        return sequence(*(chunk.guarded(condition, body) for chunk in chunks))

    if condition is not ALWAYS:
        return translated(None)
    interior = Interior(whole.algebra)
    inside = translated(interior)
    return inside if interior.holds is None else tirx.IfThenElse(interior.holds, inside, translated(None))


def _narrowest_masked(target: Target) -> int:
    """The bits of the narrowest element that the processor can load under a mask. No element has 128."""
    if target.has_masks:
        return 8
    return 32 if "avx2" in target.features else 128


def _strips(loop: tirx.For, whole: Chunk) -> tirx.Stmt:
    """Cut a vectorized loop into strips, each of which is a few whole vectors."""
    step = _step(math.prod(int(each.extent) for each in nest(loop)[0][1:]), whole.limit)
    extent = loop.extent
    strip = functools.partial(_strip, loop, whole)

    def repeated(times: Expr, count: int, first: Callable[[Expr], Expr]) -> tirx.Stmt:
        counter = tirx.Var("step", "int64")
        return serial(counter, times, strip(first(counter * count), count))

    if isinstance(extent, tirx.IntImm):
        times, left = divmod(extent.value, step)
        if times <= 1:
            return strip(integer(0), extent.value)
        whole_steps = repeated(integer(times), step, lambda at: at)
        return sequence(whole_steps, strip(integer(times * step), left)) if left else sequence(whole_steps)

    # A dynamic extent takes the longest step that fits, and its last step overlaps the one before. Every stage writes
    # the same values twice as it does once, and masked stores are several times slower, unless the processor has masks.
    def overlapping(count: int) -> tirx.Stmt:
        times = tirx.truncdiv(extent + (count - 1), integer(count))
        return repeated(times, count, lambda at: tirx.min(at, extent - count))

    if whole.has_masks and step > 1:
        return tirx.IfThenElse(extent >= step, overlapping(step), strip(integer(0), step, loop.loop_var < extent))
    result = overlapping(1)
    for count in sorted({step, min(step // 2, 16), min(step // 4, 4)} - {0, 1}):
        result = tirx.IfThenElse(extent >= count, overlapping(count), result)
    return result


def _lines(loop: tirx.For, whole: Chunk) -> tirx.Stmt:
    """Stream the cache lines that lie wholly within a row, and store its two ends as usual."""
    store = last_store(loop)
    head = tirx.Var("head", "int64")
    line = streaming.LINE * 8 // store.buffer.dtype.bits
    next_end = ceiling(streaming.AHEAD // streaming.LINE * line, loop.extent) * loop.extent
    lines = (loop.extent - head) // line
    counter = tirx.Var("step", "int64")

    return sequence(
        tirx.Bind(head, -substitute(store.indices[0], {loop.loop_var: integer(0)}) % line),
        _strip(loop, replace(whole, store_ahead=next_end), integer(0), line, loop.loop_var < head),
        serial(counter, lines, _strip(loop, replace(whole, stream=True, on_line=True), head + counter * line, line)),
        _strip(loop, replace(whole, store_ahead=None), head + lines * line, line, loop.loop_var < loop.extent),
    )


def _step(inner: int, lanes: int) -> int:
    """How many iterations, of `inner` lanes each, fill their vectors best."""
    options = range(1, max(min(lanes, MOST_VECTORS * lanes // inner), 1) + 1)
    return min(options, key=lambda count: math.ceil(count * inner / lanes) / count)
