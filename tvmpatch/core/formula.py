"""Sizes that are only known when a compiled kernel is called, and the checks that must wait until then."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .geometry import Dim

_refusals: contextvars.ContextVar[dict[str, str]] = contextvars.ContextVar("refusals")


@contextlib.contextmanager
def refusals() -> Iterator[dict[str, str]]:
    """Collect the conditions that were taken to be false, as C, each with the message for when it is not."""
    found: dict[str, str] = {}
    token = _refusals.set(found)
    try:
        yield found
    finally:
        _refusals.reset(token)


def refuse(wrong: Any, message: str, detail: Callable[[], str]) -> None:
    """Raise an error if `wrong`; or if that depends on a dynamic size, have the C code do so."""
    if isinstance(wrong, Condition):
        wrong.assume_false(message)
    elif wrong:
        raise ValueError(message + detail())


class Condition(NamedTuple):
    """A comparison of dynamic sizes, as C."""

    text: str

    def assume_false(self, message: str) -> None:
        _refusals.get({}).setdefault(self.text, message)

    def __bool__(self) -> bool:
        self.assume_false(f"these dynamic sizes are refused, as {self.text}")
        return False


class Formula:
    """Integer arithmetic that writes itself down as C, so the C code gets its shapes from the Python that has them."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __bool__(self) -> bool:
        return bool(Condition(f"{self} != 0"))

    def __lt__(self, other: Dim) -> Condition:
        return Condition(f"{self} < {other}")

    def __gt__(self, other: Dim) -> Condition:
        return Condition(f"{self} > {other}")

    def __le__(self, other: Dim) -> Condition:
        return Condition(f"{self} <= {other}")

    def __ge__(self, other: Dim) -> Condition:
        return Condition(f"{self} >= {other}")

    def __add__(self, other: Dim) -> "Formula":
        return self if other == 0 else Formula(f"({self} + {other})")

    def __sub__(self, other: Dim) -> "Formula":
        return self if other == 0 else Formula(f"({self} - {other})")

    def __rsub__(self, other: Dim) -> "Formula":
        return Formula(f"({other} - {self})")

    def __mul__(self, other: Dim) -> "Formula":
        return self if other == 1 else Formula(f"times({self}, {other})")

    def __floordiv__(self, other: int) -> "Formula":
        return self if other == 1 else Formula(f"floor_div({self}, {other})")

    def __mod__(self, other: int) -> "Formula":
        return self - self // other * other

    def __abs__(self) -> "Formula":
        return Formula(f"llabs({self})")

    __radd__, __rmul__ = __add__, __mul__
