"""Letting some of a parallel loop's iterations take turns, as they add to the same place."""

from tvm import tirx

from tvmpatch.schedules.primitives import Turns

from .nests import ceiling, changed, integer, rewrite_loops, serial, substitute


def in_turns(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite_loops(body, Turns, _in_turns)


def _in_turns(loop: tirx.For) -> tirx.Stmt:
    """The turns go inside the next loop, which stays parallel."""
    period = integer(Turns.of(loop).period)
    turn = tirx.Var("turn", "int64")
    inner = loop.body
    work = substitute(inner.body, {loop.loop_var: turn * period + loop.loop_var})
    turns = serial(turn, ceiling(loop.extent - loop.loop_var, period), work)
    return changed(loop, extent=tirx.min(loop.extent, period), body=changed(inner, body=turns))
