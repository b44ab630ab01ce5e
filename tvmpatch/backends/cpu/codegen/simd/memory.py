"""Vector loads and stores at any pattern of addresses, made of dense accesses and shuffles."""

import math

from tvm import tirx

from tvmpatch.lowering.nests import integer

from . import streaming
from .interior import Interior
from .lanes import Algebra, Expr, Lane, Lanes, by_base, is_dense, shuffle
from .masks import Mask


def load(
    algebra: Algebra,
    buffer: Expr,
    addresses: Lanes,
    valid: bool,
    aligned: bool,
    reading: Expr | None = None,
    interior: Interior | None = None,
) -> Expr:
    """Unless all addresses are `valid`, lanes outside the buffer are left unread and hold anything. Those
    that are not `reading` may be too.

    With `aligned`, a buffer of whole vectors is read in whole vectors where possible. That keeps an accumulator in
    registers, and trades loads that straddle cache lines for shuffles.
    """
    width = len(addresses)
    if reading is not None and is_dense(addresses, width):
        index = _ramp(algebra.scalar(addresses[0]), width)
        return tirx.op.masked_load(f"{buffer.dtype}x{width}", buffer, index, reading)
    parts = []
    places: dict[Lane, int] = {}
    for base, offsets in by_base(addresses).items():
        places |= {(base, offset): len(places) + i for i, offset in enumerate(offsets)}
        whole = aligned and valid and math.gcd(algebra.divisors.get(base, 1), _known_length(buffer)) % width == 0
        if whole:
            runs = [(i * width, width) for i in sorted({offset // width for offset in offsets})]
        else:
            runs = _cover(offsets, width)
        loaded = [start + i for start, length in runs for i in range(length)]
        picks = [loaded.index(offset) for offset in offsets]
        indices = [(algebra.scalar((base, start)), length) for start, length in runs]
        part = _picked([tirx.BufferLoad(buffer, [_ramp(index, length)]) for index, length in indices], picks)
        safe = whole or (valid and loaded[-1] <= offsets[-1])
        if not (safe or (interior and interior.assume_within(((base, loaded[0]), (base, loaded[-1])), buffer, valid))):
            # Reading past a row's end is harmless; only the buffer's own ends need care.
            starts = tirx.max(_length(buffer) - integer(loaded[-1] - loaded[0]), integer(0))
            inside = (indices[0][0] & integer(2**63 - 1)) < starts  # A negative index becomes huge.
            part = tirx.if_then_else(inside, part, _picked([_load_inside(buffer, *each) for each in indices], picks))
        parts.append(part)
    return tirx.Broadcast(parts[0], width) if len(places) == 1 else shuffle(parts, [places[each] for each in addresses])


def gather(buffer: Expr, addresses: Expr, valid: bool) -> Expr:
    """Load from a vector of addresses that data gives. Unless all are `valid`, those outside the buffer read its
    ends."""
    if not valid:
        first, last = (tirx.Broadcast(end, addresses.ty.dtype.lanes) for end in (integer(0), _length(buffer) - 1))
        addresses = tirx.max(tirx.min(addresses, last), first)
    return tirx.BufferLoad(buffer, [addresses])


def prefetch(buffer: Expr, index: Expr, level: int) -> tirx.Stmt:
    """Start to bring an element into that level of the cache. It need not exist."""
    # They say that it will be read, how near it should come, and that it is data.
    flags = (integer(value, "int32") for value in (0, 4 - level, 1))
    return tirx.Evaluate(
        tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(tirx.BufferLoad(buffer, [index])), *flags)
    )


def store(
    algebra: Algebra, buffer: Expr, addresses: Lanes, value: Expr, mask: Mask, stream: int, has_masks: bool
) -> tirx.Stmt:
    """Write the lanes that are on, given that `mask.some` holds. Of lanes with one address, the first writes.

    `stream` is 0, or the vector's `streaming.alignment`. Its pieces go in rising order: LLVM would start with the
    last, which is a third slower.
    """
    runs: list[list[int]] = []
    for lane, (base, offset) in enumerate(addresses):
        if runs and addresses[runs[-1][-1]] == (base, offset - 1) and len(runs[-1]) * buffer.dtype.bits != 8 * stream:
            runs[-1].append(lane)
        elif (base, offset) not in addresses[:lane]:
            runs.append([lane])
    plain, masked = [], []
    for run in runs:
        index = _ramp(algebra.scalar(addresses[run[0]]), len(run))
        part = shuffle([value], run)
        plain.append(
            streaming.store(buffer, index.base, part, stream) if stream else tirx.BufferStore(buffer, part, [index])
        )
        if has_masks and not stream and len(run).bit_count() > 1:  # LLVM would store such a run in pieces.
            plain[-1] = _store_first(buffer, index.base, value, run)
        if mask.vector is not None and len(run) == 1:
            masked.append(tirx.IfThenElse(shuffle([mask.vector], run), plain[-1], None))
        elif mask.vector is not None:
            on = tirx.And(shuffle([mask.vector], run), tirx.Broadcast(_true_at_run_time(buffer), len(run)))
            masked.append(tirx.Evaluate(tirx.op.masked_store(buffer, part, index, on)))
    if not masked or mask.every is False:
        return tirx.stmt_seq(*(masked or plain))
    return tirx.IfThenElse(mask.every, tirx.stmt_seq(*plain), tirx.stmt_seq(*masked))


def _store_first(buffer: Expr, index: Expr, value: Expr, lanes: list[int]) -> tirx.Stmt:
    """Store those lanes of `value` as the first lanes of a whole, masked vector."""
    width = 1 << len(lanes).bit_length()
    on = tirx.Ramp(integer(0, "int32"), integer(1, "int32"), width) < tirx.Broadcast(
        integer(len(lanes), "int32"), width
    )
    whole = shuffle([value], [*lanes, *[lanes[-1]] * (width - len(lanes))])
    on = tirx.And(on, tirx.Broadcast(_true_at_run_time(buffer), width))
    return tirx.Evaluate(tirx.op.masked_store(buffer, whole, _ramp(index, width), on))


def _true_at_run_time(buffer: Expr) -> Expr:
    """LLVM 22 miscompiles a truncating store whose mask is a constant with one lane on: it stores the wide element.
    No buffer has this address, but LLVM cannot know that, so a mask that depends on it is never a constant."""
    if str(buffer.dtype) in ("float32", "float64"):
        return tirx.const(True)
    return tirx.NE(tirx.reinterpret("uint64", tirx.address_of(buffer)), tirx.const(64, "uint64"))


def _cover(offsets: list[int], width: int) -> list[tuple[int, int]]:
    """(start, length) of dense loads that hold all `offsets`, and stay between the first and the last if they can."""
    runs, left = [], offsets
    while left:
        near = [offset for offset in left if offset < left[0] + width]
        length = 1 << (near[-1] - near[0]).bit_length()
        runs.append((max(min(near[0], offsets[-1] + 1 - length), offsets[0]), length))
        left = left[len(near) :]
    return runs


def _load_inside(buffer: Expr, index: Expr, length: int) -> Expr:
    if length == 1:
        return tirx.BufferLoad(buffer, [tirx.min(tirx.max(index, integer(0)), _length(buffer) - 1)])

    def lane_at(position: Expr) -> Expr:
        lane = tirx.min(tirx.max(position - index, integer(0)), integer(length))
        return tirx.Broadcast(lane.astype("int32"), length)

    lanes = tirx.Ramp(integer(0, "int32"), integer(1, "int32"), length)
    mask = tirx.And(lanes >= lane_at(integer(0)), lanes < lane_at(_length(buffer)))
    return tirx.op.masked_load(f"{buffer.dtype}x{length}", buffer, _ramp(index, length), mask)


def _picked(loads: list[Expr], picks: list[int]) -> Expr:
    return loads[0] if len(loads) == 1 and len(picks) == loads[0].ty.dtype.lanes else shuffle(loads, picks)


def _ramp(index: Expr, length: int) -> Expr:
    return index if length == 1 else tirx.Ramp(index, integer(1), length)


def _length(buffer: Expr) -> Expr:
    return buffer.ty.shape[0].astype("int64")


def _known_length(buffer: Expr) -> int:
    return getattr(buffer.ty.shape[0], "value", 1)
