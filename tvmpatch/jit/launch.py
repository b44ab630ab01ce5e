"""Starting a compiled kernel. Every front end's call ends here, and so does the tuner's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..backends import Device
from ..core.op import Op
from ..runtime.library import Function

Observer = Callable[[Op], None]


class Launch(NamedTuple):
    """A kernel that is bound to one call's sizes and device. Only the arrays' addresses are still missing.

    `run(context, *addresses, scratch=0)` starts it. See `lowering.entry` for the context and the scratch memory.
    """

    run: Callable[..., None]
    dtypes: list[str]  # The inputs must have these types.
    scratch_bytes: int
    function: Function
    kernel: Op
    scalars: tuple[int, ...]


def bind(function: Function, kernel: Op, op: Op, device: Device, observers: Sequence[Observer] = ()) -> Launch:
    """`function` was built for `kernel`, which is the call's `op` with some sizes left dynamic."""
    entry = function.entry
    scalars = op.scalars(kernel)
    backend, number = device
    without_scratch = backend.last_arguments(number, 0)
    function.declare(len([*op.inputs, *op.results, *scalars, "context", *without_scratch]))

    def run(context: int, *addresses: int, scratch: int = 0) -> None:
        last = backend.last_arguments(number, scratch) if scratch else without_scratch
        status = entry(*addresses, *scalars, context, *last)
        if status:
            function.fail(status)
        for observer in observers:
            observer(op)

    dtypes = [buffer.dtype for buffer in op.inputs]
    return Launch(run, dtypes, function.scratch_bytes(scalars), function, kernel, scalars)
