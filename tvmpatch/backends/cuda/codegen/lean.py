"""Kernels that mostly wait for scattered reads. They go faster with more threads at once, and with fewer branches."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvmpatch.lowering.nests import (
    conjuncts,
    find_loop,
    found_in,
    loops_in,
    nest,
    nested,
    rewrite_loops,
    sequence,
    uses,
)
from tvmpatch.schedules.primitives import Lean, Tasks

REGISTERS = 2**16  # A multiprocessor has so many.
MOST_BLOCKS = 16  # Every GPU can hold so many on a multiprocessor.


def resident(grid: tirx.For, threads: int) -> int:
    """How many blocks must fit a multiprocessor at once."""
    if not Lean.marks(grid):
        return 1
    return max(min(REGISTERS // Lean.of(grid).registers // threads, MOST_BLOCKS), 1)


def with_fewer_tests(body: tirx.Stmt) -> tirx.Stmt:
    """TVM tests at every store whether a query lies past the last. Here a run of statements shares one test, around all
    its loops."""
    return rewrite_loops(body, Tasks, _tested_once) if find_loop(body, Lean) else body


def _tested_once(tasks: tirx.For) -> tirx.Stmt:
    """Where consecutive statements of a task make the same test, put one test around them all."""
    loops, task = nest(tasks)
    if find_loop(task, Tasks):  # This is a block, whose barriers must stay outside every test.
        return tasks
    statements = tirx.stmt_list(task)
    allocations = [each for each in statements if isinstance(each, tirx.AllocBuffer)]
    runs: list[tuple[Any, list[tirx.Stmt]]] = []
    for statement in (each for each in statements if not isinstance(each, tirx.AllocBuffer)):
        test = _common_test(statement)
        if test is not None:
            statement = _assuming(test, statement)
        if runs and tvm_ffi.structural_equal(runs[-1][0], test):
            runs[-1][1].append(statement)
        else:
            runs.append((test, [statement]))
    tested = []
    for test, run in runs:
        body = sequence(*run)
        tested.append(body if test is None else tirx.IfThenElse(test, body, None))
    return nested(loops, sequence(*allocations, *tested))


def _common_test(statement: tirx.Stmt) -> Any:
    """A test that guards all of a statement's effects and needs none of its own variables, or None."""
    own = [*(loop.loop_var for loop in loops_in(statement)), *(each.var for each in found_in(statement, tirx.Bind))]
    tests = (test for branch in found_in(statement, tirx.IfThenElse) for test in conjuncts(branch.condition))
    plain = (test for test in tests if not uses(test, own) and not found_in(test, tvm.ir.TensorLoad))
    return next((test for test in plain if _guards(test, statement)), None)


def _guards(test: Any, statement: tirx.Stmt) -> bool:
    if isinstance(statement, tirx.IfThenElse):
        holds = any(tvm_ffi.structural_equal(test, each) for each in conjuncts(statement.condition))
        return holds or _guards(test, statement.then_case)
    if isinstance(statement, tirx.For):
        return _guards(test, statement.body)
    if isinstance(statement, tirx.SeqStmt):
        return all(_guards(test, each) for each in statement.seq)
    return isinstance(statement, tirx.AllocBuffer | tirx.Bind)


def _assuming(test: Any, statement: tirx.Stmt) -> tirx.Stmt:
    def without(branch: tirx.IfThenElse) -> tirx.Stmt:
        others = [each for each in conjuncts(branch.condition) if not tvm_ffi.structural_equal(test, each)]
        return tirx.IfThenElse(tirx.all(*others), branch.then_case, None) if others else branch.then_case

    return tvm_ffi.structural_map(statement, (tirx.IfThenElse, without))
