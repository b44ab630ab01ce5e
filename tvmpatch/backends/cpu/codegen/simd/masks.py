"""Conditions on lanes. Each keeps scalar summaries, so that whole vectors can skip the masking or the work."""

import functools
from typing import NamedTuple

from tvm import tirx

from tvmpatch.lowering.nests import integer

from .lanes import Algebra, Expr, Lanes, by_base, constants


class Mask(NamedTuple):
    """A lane is on where `some` and `vector` both hold. Scalars are Python bools when known."""

    some: Expr  # It is false only if every lane is off.
    every: Expr  # It is true only if every lane is on.
    vector: Expr | None = None  # It is None if the lanes agree.

    def lanes(self, width: int) -> Expr:
        some = tirx.Broadcast(tirx.const(self.some) if isinstance(self.some, bool) else self.some, width)
        return some if self.vector is None else tirx.And(some, self.vector)


ON = Mask(True, True)


def both(a: Expr, b: Expr) -> Expr:
    if isinstance(a, bool):
        return b if a else False
    if isinstance(b, bool):
        return a if b else False
    return tirx.And(a, b)


def either(a: Expr, b: Expr) -> Expr:
    if isinstance(a, bool):
        return True if a else b
    if isinstance(b, bool):
        return True if b else a
    return tirx.Or(a, b)


def opposite(a: Expr) -> Expr:
    return not a if isinstance(a, bool) else tirx.Not(a)


def negative(algebra: Algebra, lanes: Lanes, vector_bits: int) -> Mask:
    """The lanes that are below zero."""

    def below(base: int, offset: int) -> Expr:
        return tirx.LT(algebra.scalar((base, 0)), integer(-offset)) if base else offset < 0

    groups = by_base(lanes)
    some = functools.reduce(either, (below(base, offsets[0]) for base, offsets in groups.items()))
    every = functools.reduce(both, (below(base, offsets[-1]) for base, offsets in groups.items()))
    if len(lanes) == 1 or some is False or every is True:
        return Mask(some, every)
    if len(groups) > 1:
        return Mask(some, every, tirx.LT(algebra.vector(lanes, len(lanes)), tirx.Broadcast(integer(0), len(lanes))))
    # Compare in integers as narrow as the data, so that the mask is one instruction. Nearby masks share their limit.
    ((base, offsets),) = groups.items()
    spread = offsets[-1] - offsets[0]
    bits = next(n for n in (8, 16, 32, 64) if n == 64 or (n * len(lanes) >= vector_bits and spread < 2 ** (n - 1) - 1))
    most = 2 ** (bits - 1) - 1
    low = 0 if -most <= offsets[0] and offsets[-1] < most else offsets[0]
    limit = tirx.min(tirx.max(-algebra.scalar((base, low)), integer(-most)), integer(most)).astype(f"int{bits}")
    distances = constants([offset - low for _, offset in lanes], f"int{bits}")
    return Mask(some, every, tirx.LT(distances, tirx.Broadcast(limit, len(lanes))))


def intersection(a: Mask, b: Mask) -> Mask:
    vectors = [mask.vector for mask in (a, b) if mask.vector is not None]
    vector = functools.reduce(tirx.And, vectors) if vectors else None
    return Mask(both(a.some, b.some), both(a.every, b.every), vector)


def complement(mask: Mask, width: int) -> Mask:
    vector = None if mask.vector is None else tirx.Not(mask.lanes(width))
    return Mask(opposite(mask.every), opposite(mask.some), vector)
