"""Sharing a nest of parallel loops among the threads."""

from typing import Any

from tvm import tirx

from .nests import integer, merge, sequence

SLOTS = 8  # for each thread, as in launcher.c


def threads() -> Any:
    return tirx.call_extern("int64", "tvmpatch_team")


def as_one(loop: tirx.For) -> tirx.Stmt:
    tasks, bindings, body = merge(loop, task := tirx.Var("task", "int64"))
    return shared_out(task, tasks, sequence(*bindings, body))


def shared_out(task: tirx.Var, tasks: Any, body: tirx.Stmt) -> tirx.Stmt:
    """TVM would round each slot's share up, and leave the last threads with little or nothing of their own."""
    slot, slots, first = (tirx.Var(name, "int64") for name in ("slot", "slots", "first"))
    share = tirx.For(task, first, tirx.truncdiv(tasks * (slot + 1), slots) - first, tirx.ForKind.SERIAL, body)
    share = sequence(tirx.Bind(first, tirx.truncdiv(tasks * slot, slots)), share)
    return sequence(
        tirx.Bind(slots, tirx.Select(threads() > 1, threads() * SLOTS, integer(1))),
        tirx.For(slot, integer(0), slots, tirx.ForKind.PARALLEL, share),
    )
