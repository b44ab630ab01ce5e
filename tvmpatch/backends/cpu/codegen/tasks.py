"""Sharing a nest of parallel loops among the threads."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tvmpatch.lowering.nests import (
    ceiling,
    changed,
    find_loop,
    integer,
    merge,
    product,
    rewrite_loops,
    sequence,
    substitute,
)
from tvmpatch.schedules.primitives import Portion, Portions

SLOTS = 8  # Each thread has so many, as in launcher.c.
LEAST = 4096  # So many elements are worth a task.


def threads() -> Any:
    return tirx.call_extern("int64", "tvmpatch_team")


def portioned(node: tirx.Stmt, parameters: Sequence[tirx.Var]) -> list[tirx.Stmt]:
    """Enough portions to fill the threads' slots, and for each to fit its room. Their length is bound before the
    pass, as only the calling thread knows the number of threads."""
    loop = find_loop(node, Portions)
    if loop is None:
        return [node]
    asked = Portions.of(loop)
    extent = find_loop(loop, Portion).extent
    elements = product(asked.elements, parameters)
    others = product(asked.others, parameters)
    for_threads = tirx.min(ceiling(threads() * SLOTS, others), tirx.truncdiv(elements, LEAST))
    wanted = tirx.max(for_threads, ceiling(elements, integer(asked.room)))
    task, length, count = (tirx.Var(name, "int64") for name in ("portion", "length", "portions"))

    def part(whole: tirx.For) -> tirx.Stmt:
        body = substitute(whole.body, {whole.loop_var: task * length + whole.loop_var})
        return changed(whole, extent=tirx.min(length, extent - task * length), body=body)

    def divided(one: tirx.For) -> tirx.Stmt:
        return changed(one, loop_var=task, extent=count, body=rewrite_loops(one.body, Portion, part))

    bindings = tirx.Bind(length, ceiling(extent, wanted)), tirx.Bind(count, ceiling(extent, length))
    return [*bindings, rewrite_loops(node, Portions, divided)]


def as_one(loop: tirx.For) -> tirx.Stmt:
    task = tirx.Var("task", "int64")
    tasks, bindings, body = merge(loop, task)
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
