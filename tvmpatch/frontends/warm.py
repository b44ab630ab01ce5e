"""Repeating a call: where all that its checks saw is the same, it is one look-up, one allocation and the kernel."""

import abc
import marshal
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..core.op import Op
from ..core.plan import REMEMBERED
from ..runtime import jit
from .base import Array, Frontend

Repeat = Callable[..., Array]  # from a kernel's inputs to its result

repeats: dict[Hashable, Repeat | None] = {}
jit.dependents.append(repeats)


class Repeating(Frontend):
    @abc.abstractmethod
    def signature(self, arrays: Sequence[Any]) -> Hashable | None:
        """All that a call depends on, but for the arrays' values. None if they need more than a kernel."""

    @abc.abstractmethod
    def allocator(self, like: Array) -> Callable[[], Array]:
        """Makes arrays of that shape, type and layout."""

    @abc.abstractmethod
    def context_of(self, like: Array) -> Callable[[], int]:
        """Tells the `context` of the moment."""

    def context(self, x: Array) -> int:
        return self.context_of(x)()

    def repeat(self, op: Op, inputs: Sequence[Array], result: Array) -> Repeat | None:
        """What gave this result, or this tuple of results, for inputs of the same signature."""
        like, *more = result if len(op.results) > 1 else [result]
        if 0 in like.shape:
            return None
        op, permuted = self.fit(self.as_asked(op, like), [*inputs, like, *more])
        kernel, scalars, dtypes, scratch_bytes = jit.prepared(op, self.gpu(like))
        if scratch_bytes:
            kernel = self._with_scratch(kernel, self.allocator(self.scratch(scratch_bytes, like)))
        allocate, *allocate_more = map(self.allocator, (like, *more))
        address, context, observers = self.address, self.context_of(like), jit.observers

        def call(first: Array, *others: Array) -> Array:
            result = allocate()
            if allocate_more:
                result = result, *(each() for each in allocate_more)
                kernel(*map(address, (first, *others, *result)), *scalars, context())
            elif others:
                kernel(address(first), *map(address, others), address(result), *scalars, context())
            else:
                kernel(address(first), address(result), *scalars, context())
            for observer in observers:
                observer(op)
            return result

        if all(laid or (self.is_dense(x) and self.dtype(x) == to) for x, to, laid in zip(inputs, dtypes, permuted)):
            return call
        return lambda *inputs: call(*self.readable(inputs, dtypes, permuted))

    def _with_scratch(self, kernel: jit.Kernel, allocate: Callable[[], Array]) -> jit.Kernel:
        def launch(*words: int) -> None:
            scratch = allocate()
            kernel(*words, scratch=self.address(scratch))

        return launch

    def repeat_call(self, op: Op, inputs: Sequence[Array], result: Array) -> Repeat | None:
        """Likewise for a public function, which may have to record a gradient."""
        return self.repeat(op, inputs, result)


def spelling(options: Any) -> bytes | str:
    """Unlike equality, this tells 2 from 2.0 and 0.0 from -0.0, and it takes lists."""
    try:
        return marshal.dumps(options, 2)
    except ValueError:  # a range, say
        return repr(options)


def is_plain(option: Any) -> bool:
    """Whether its `spelling` says all about it. That of an array or a NumPy scalar may not."""
    if isinstance(option, tuple | list):
        return all(map(is_plain, option))
    return option is None or type(option) in (bool, int, float, complex, str, range)


def remember(key: Hashable, repeat: Repeat | None) -> None:
    if len(repeats) >= REMEMBERED:
        repeats.clear()
    repeats[key] = repeat
