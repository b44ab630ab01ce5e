"""Skewing a loop over shifts against a tile's rows. TVM's schedules have no such primitive.

Row `i` at shift `s` reads row `i + s` of the shifted image. If each row runs through its shifts `i` steps late, and
wraps around, then all the rows read the same one at the same time. Where a shift moves by several rows, that holds for
rows that far apart, so each phase of that gap takes its turn.
"""

from typing import Any

from tvm import tirx

from tvmpatch.lowering.nests import changed, find_loop, integer, reindex, rewrite_loops, sequence, serial, substitute
from tvmpatch.schedules.primitives import Phases, Skew, TileRows


def skew(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite_loops(rewrite_loops(body, Phases, _in_phases), Skew, _skewed)


def _in_phases(loop: tirx.For) -> tirx.Stmt:
    gap = Phases.of(loop).gap
    phase = tirx.Var("phase", "int64")

    def of_one_phase(rows: tirx.For) -> tirx.Stmt:
        row = tirx.Var("row", "int64")

        def in_registers(indices: list[Any]) -> list[Any]:  # The phases share them.
            return [substitute(index, {rows.loop_var: row}) for index in indices]

        body = reindex(rows.body, lambda buffer: buffer.scope() == "local", in_registers)
        body = substitute(body, {rows.loop_var: phase + row * gap})
        return changed(rows, loop_var=row, extent=integer(int(rows.extent) // gap), body=body)

    return serial(phase, gap, rewrite_loops(loop, TileRows, of_one_phase))


def _skewed(shifts: tirx.For) -> tirx.Stmt:
    """The first steps, in which some rows have wrapped around, are written out. The others are a loop."""
    rising = Skew.of(shifts).rising
    count = int(shifts.extent)
    rows = int(find_loop(shifts, TileRows).extent)
    step = tirx.Var("step", "int64")

    def row(loop: tirx.For, i: int, shift: Any) -> tirx.Stmt:
        values = {loop.loop_var: integer(i), shifts.loop_var: shift if rising else count - 1 - shift}
        return substitute(loop.body, values)

    def at(taken: list[Any]) -> tirx.Stmt:
        def unrolled(loop: tirx.For) -> tirx.Stmt:
            return sequence(*(row(loop, *each) for each in enumerate(taken)))

        return rewrite_loops(shifts.body, TileRows, unrolled)

    wrapping = []
    for first in range(rows - 1):
        wrapping.append(at([integer((first - i) % count) for i in range(rows)]))
    steady = serial(step, count - len(wrapping), at([step + len(wrapping) - i for i in range(rows)]))
    return sequence(*wrapping, steady)
