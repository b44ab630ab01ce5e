"""Nests of loops, and sequences of statements."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import sym, tirx

from tvmpatch.schedules.primitives import Distance, Primitive


@functools.lru_cache(4096)
def integer(value: int, dtype: str = "int64") -> Any:
    return tirx.IntImm(dtype, value)


def ceiling(a: Any, b: Any) -> Any:
    """`a / b`, rounded up. A `b` of 0 counts as 1."""
    return tirx.truncdiv(a + tirx.max(b, 1) - 1, tirx.max(b, 1))


def product(factors: Distance, parameters: Sequence[tirx.Var]) -> Any:
    sizes: dict[int | str, Any] = {parameter.name: parameter for parameter in parameters}
    return math.prod((sizes.get(each, each) for each in factors), start=integer(1))


def substitute(node: Any, values: dict[tirx.Var, Any]) -> Any:
    by_handle = {variable.__chandle__(): value for variable, value in values.items()}
    return tvm_ffi.structural_map(node, (tirx.Var, lambda each: by_handle.get(each.__chandle__(), each)))


def reindex(node: tirx.Stmt, chosen: Callable[[Any], bool], change: Callable[[list[Any]], list[Any]]) -> tirx.Stmt:
    """Change the indices of every access to the `chosen` buffers."""

    def load(old: Any) -> Any:
        return tirx.BufferLoad(old.source, change(list(old.indices))) if chosen(old.source) else old

    def store(old: Any) -> Any:
        return tirx.BufferStore(old.buffer, old.value, change(list(old.indices))) if chosen(old.buffer) else old

    return tvm_ffi.structural_map(node, [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store)])


def serial(counter: tirx.Var, extent: Any, body: tirx.Stmt) -> tirx.For:
    return tirx.For(
        counter, integer(0), integer(extent) if isinstance(extent, int) else extent, tirx.ForKind.SERIAL, body
    )


def unrolled(counter: tirx.Var, extent: int, body: tirx.Stmt) -> tirx.For:
    return changed(serial(counter, extent, body), kind=tirx.ForKind.UNROLLED)


def with_stores(node: tirx.Stmt, change: Callable[[tirx.BufferStore], tirx.Stmt]) -> tirx.Stmt:
    return tvm_ffi.structural_map(node, (tirx.BufferStore, change))


def changed(loop: tirx.For, **fields: Any) -> tirx.For:
    kept = {name: getattr(loop, name) for name in ("loop_var", "min", "extent", "kind", "body", "annotations")}
    return tirx.For(**kept | fields)


def uses(expr: Any, variables: Sequence[tirx.Var]) -> bool:
    return any(used.same_as(each) for used in tirx.analysis.undefined_vars(expr) for each in variables)


def found_in(node: Any, kind: type) -> list[Any]:
    """The nodes of that kind, each after those within it."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


def loops_in(node: tirx.Stmt) -> list[tirx.For]:
    return found_in(node, tirx.For)


def accesses(node: tirx.Stmt, buffer: Any) -> list[Any]:
    """A buffer's stores, and then its loads."""
    stores = [each for each in found_in(node, tirx.BufferStore) if each.buffer.same_as(buffer)]
    return stores + [each for each in found_in(node, tvm.ir.TensorLoad) if each.source.same_as(buffer)]


def conjuncts(condition: Any) -> list[Any]:
    return [*conjuncts(condition.a), *conjuncts(condition.b)] if isinstance(condition, tirx.And) else [condition]


def linear(condition: Any, counter: tirx.Var) -> tuple[int, Any]:
    """The condition as `slope * counter + rest >= 0`; the slope is 0 if it has no such form."""
    if not isinstance(condition, tirx.LT | tirx.LE):
        return 0, None
    form = sym.detect_linear_equation(condition.b - condition.a - int(isinstance(condition, tirx.LT)), [counter])
    return (getattr(form[0], "value", 0), form[1]) if form else (0, None)


def is_call(node: Any, name: str) -> bool:
    """Whether it calls TVM's own function of that name."""
    return isinstance(node, tvm.ir.Call) and node.op.name.endswith(f".{name}")


def conditions_of(total: tirx.BufferStore) -> list[Any]:
    """All that must hold for the term that a store adds to count."""
    term: Any = getattr(total.value, "b", None)
    return conjuncts(term.args[0]) if is_call(term, "if_then_else") else []


def find_loop(node: tirx.Stmt, primitive: type[Primitive]) -> Any:
    """A loop that the primitive marks, or None."""
    return next((loop for loop in loops_in(node) if primitive.marks(loop)), None)


def rewrite_loops(node: tirx.Stmt, primitive: type[Primitive], change: Callable[[tirx.For], tirx.Stmt]) -> tirx.Stmt:
    """Change every loop that the primitive marks."""
    return tvm_ffi.structural_map(node, (tirx.For, lambda loop: change(loop) if primitive.marks(loop) else loop))


def last_store(node: tirx.Stmt) -> tirx.BufferStore:
    return found_in(node, tirx.BufferStore)[-1]


def nest(loop: tirx.For) -> tuple[list[tirx.For], tirx.Stmt]:
    """The loops of one kind that start at `loop`, and their body."""
    loops = [loop]
    while isinstance(loops[-1].body, tirx.For) and loops[-1].body.kind == loop.kind:
        loops.append(loops[-1].body)
    return loops, loops[-1].body


def nested(loops: Sequence[tirx.For], body: tirx.Stmt) -> tirx.Stmt:
    """The inverse of `nest`: those loops around a new body."""
    for loop in reversed(loops):
        body = changed(loop, body=body)
    return body


def merge(loop: tirx.For, counter: Any) -> tuple[Any, list[tirx.Stmt], tirx.Stmt]:
    """A nest as one loop: its extent, the statements that recover the nest's variables from `counter`, and its body.

    `Schedule.fuse` would put those divisions into every index, and with dynamic sizes TVM cannot analyse them.
    """
    loops, body = nest(loop)
    bindings = []
    for each in reversed(loops):
        bindings.append(tirx.Bind(each.loop_var, counter if each is loop else tirx.truncmod(counter, each.extent)))
        counter = tirx.truncdiv(counter, each.extent)
    return math.prod(each.extent for each in loops), bindings, body


def barrier() -> tirx.Stmt:
    """A barrier for a GPU block's threads."""
    return tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))


def sequence(*statements: tirx.Stmt) -> tirx.Stmt:
    """`tirx.stmt_seq` fails when nothing is left of its statements but a no-op."""
    flat = [each for statement in statements for each in tirx.stmt_list(statement)]
    kept = [each for each in flat if not (isinstance(each, tirx.Evaluate) and isinstance(each.value, tirx.IntImm))]
    if not kept:
        return tirx.Evaluate(0)
    return tirx.SeqStmt(kept) if len(kept) > 1 else kept[0]
