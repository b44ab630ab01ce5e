"""Warm calls. The first call caches a launcher under its shapes, strides, types and options. A later call with the same
key skips planning and checks: it is one look-up, one allocation and the kernel."""

import abc
import marshal
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .. import jit
from ..core.op import Op
from ..core.plan import REMEMBERED, explaining
from .direct import DirectFrontend
from .libraries import Array

Launcher = Callable[..., Array]  # It takes a call's arrays, and gives its result.

launchers: dict[Hashable, Launcher | None] = {}  # None marks a call that cannot have one.
jit.dependents.append(launchers)


class CachingFrontend(DirectFrontend):
    """A front end that can describe its arrays quickly enough for a cache to pay."""

    @abc.abstractmethod
    def signature(self, arrays: Sequence[Any]) -> Hashable | None:
        """All that a call's checks look at in these arrays. None if the call needs more than a kernel."""

    @abc.abstractmethod
    def allocator(self, like: Array) -> Callable[[], Array]:
        """A function that makes arrays of that shape, type and layout."""

    @abc.abstractmethod
    def context_getter(self, like: Array) -> Callable[[], int]:
        """A function that tells the `context` of the moment."""

    def context(self, x: Array) -> int:
        return self.context_getter(x)()

    def launcher(self, op: Op, inputs: Sequence[Array], result: Array) -> Launcher | None:
        """Repeat the call that gave this result, or this tuple of results, for any inputs of the same signature."""
        like, *more = result if len(op.results) > 1 else [result]
        if 0 in like.shape:
            return None
        launch, in_place = self.prepare(op, inputs, [like, *more])
        run = self.runner(launch, like)
        address = self.address
        context = self.context_getter(like)
        allocate, *allocate_more = map(self.allocator, (like, *more))

        def call(first: Array, *others: Array) -> Array:
            result = allocate()
            if allocate_more:
                result = result, *(each() for each in allocate_more)
                run(context(), *map(address, (first, *others, *result)))
            elif others:
                run(context(), address(first), *map(address, others), address(result))
            else:  # The commonest call is spared the time of unpacking.
                run(context(), address(first), address(result))
            return result

        if self._are_readable(inputs, launch.dtypes, in_place):
            return call
        return lambda *inputs: call(*self.readable(inputs, launch.dtypes, in_place))

    def launcher_into(self, label: str, op: Op, inputs: Sequence[Array], out: Array) -> Launcher | None:
        """The same for a call that filled `out`. This launcher takes that array after the inputs."""
        if 0 in out.shape or self.is_watched(*inputs, out):
            return None
        launch, in_place = self.prepare(op, inputs, [out])
        run = self.runner(launch, out)
        context = self.context_getter(out)
        needs_copies = not self._are_readable(inputs, launch.dtypes, in_place)
        errors = explaining(label)

        def call(*arrays: Array) -> Array:
            *inputs, out = arrays
            with errors:
                self.claim(out, inputs)
            if needs_copies:
                inputs = self.readable(inputs, launch.dtypes, in_place)
            run(context(), *map(self.address, inputs), self.address(out))
            return out

        return call

    def _are_readable(self, inputs: Sequence[Array], dtypes: Sequence[str], in_place: Sequence[bool]) -> bool:
        checked = zip(inputs, dtypes, in_place)
        return all(as_it_is or (self.is_dense(x) and self.dtype(x) == dtype) for x, dtype, as_it_is in checked)


def spelling(options: Any) -> bytes | str:
    """Options as part of a key. Unlike equality, this tells 2 from 2.0 and 0.0 from -0.0, and it takes lists."""
    try:
        return marshal.dumps(options, 2)
    except ValueError:  # It holds something such as a range.
        return repr(options)


def is_plain(option: Any) -> bool:
    """Whether an option's `spelling` says all about it. That of an array or a NumPy scalar may not."""
    if isinstance(option, tuple | list):
        return all(map(is_plain, option))
    return option is None or type(option) in (bool, int, float, complex, str, range)


def remember(key: Hashable, launcher: Launcher | None) -> None:
    if len(launchers) >= REMEMBERED:
        launchers.clear()
    launchers[key] = launcher
