"""Skewing a loop over shifts against a tile's rows. TVM's schedules have no such primitive.

Row `i` at shift `s` reads row `i + s` of the shifted image. If each row runs through its shifts `i` steps late, and
wraps around, then all the rows read the same one at the same time. Where a shift moves by several rows, that holds for
rows that far apart, so each phase of that gap takes its turn.
"""

from typing import Any

from tvm import tirx

from tvmpatch.schedules.primitives import (
    Rows,
    Skew,
)

from .nests import find_loop, integer, reindex, rewrite_loops, sequence, serial, substitute


def skew(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite_loops(body, Skew, _skewed)


def _skewed(shifts: tirx.For) -> tirx.Stmt:
    rising, gap = Skew.of(shifts).gap > 0, abs(Skew.of(shifts).gap)
    count = int(shifts.extent)
    rows = int(find_loop(shifts, Rows).extent) // gap
    phase, step = tirx.Var("phase", "int64"), tirx.Var("step", "int64")

    def row(loop: tirx.For, i: int, shift: Any) -> tirx.Stmt:
        def in_registers(indices: list[Any]) -> list[Any]:  # the phases share them
            return [substitute(index, {loop.loop_var: integer(i)}) for index in indices]

        body = reindex(loop.body, lambda buffer: buffer.scope() == "local", in_registers)
        return substitute(
            body, {loop.loop_var: phase + i * gap, shifts.loop_var: shift if rising else count - 1 - shift}
        )

    def at(taken: list[Any]) -> tirx.Stmt:
        def unrolled(loop: tirx.For) -> tirx.Stmt:
            return sequence(*(row(loop, *each) for each in enumerate(taken)))

        return rewrite_loops(shifts.body, Rows, unrolled)

    wrapping = [at([integer((first - i) % count) for i in range(rows)]) for first in range(rows - 1)]
    steady = serial(step, count - len(wrapping), at([step + len(wrapping) - i for i in range(rows)]))
    return serial(phase, gap, sequence(*wrapping, steady))
