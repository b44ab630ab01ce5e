"""A size that another library holds, such as a traced tensor or a TVM variable, for a planner to compute with.

Its arithmetic runs in that library. A `formula.Formula` is the other kind of unknown size, whose arithmetic becomes C.
"""

import operator
from collections.abc import Callable
from typing import Any


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., "Symbol"]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        pair = (other, self) if reflected else (self, other)
        hints = list(map(hint, pair))
        return type(self)(operation(*map(value, pair)), None if None in hints else operation(*hints))

    return method


def _comparison(operation: Callable[[Any, Any], bool], assumed: bool) -> Any:
    def method(self: "Symbol", other: Any) -> bool:
        hints = hint(self), hint(other)
        return assumed if None in hints else operation(*hints)

    return method


class Symbol:
    """A planner's checks look at its `hint`, the number that it stands for this time. With no hint, they all pass."""

    floor_divide: Any = operator.floordiv
    absolute: Any = abs

    def __init__(self, value: Any, hint: int | None = None) -> None:
        self.value = value
        self.hint = hint

    def __repr__(self) -> str:
        return str(self.value if self.hint is None else self.hint)

    def __index__(self) -> int:
        if self.hint is None:
            raise TypeError(f"the size {self} must be known")
        return self.hint

    def __bool__(self) -> bool:
        return bool(self.hint)

    def __neg__(self) -> "Symbol":
        return 0 - self

    def __abs__(self) -> "Symbol":
        return type(self)(type(self).absolute(self.value), self.hint and abs(self.hint))

    def __floordiv__(self, other: int) -> "Symbol":
        return type(self)(type(self).floor_divide(self.value, other), self.hint and self.hint // other)

    def __mod__(self, other: int) -> "Symbol":
        return self - self // other * other

    __add__ = _arithmetic(operator.add)
    __radd__ = _arithmetic(operator.add, True)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(operator.sub, True)
    __mul__ = _arithmetic(operator.mul)
    __rmul__ = _arithmetic(operator.mul, True)
    __eq__ = _comparison(operator.eq, True)
    __ne__ = _comparison(operator.ne, False)
    __lt__ = _comparison(operator.lt, False)
    __gt__ = _comparison(operator.gt, False)
    __hash__ = object.__hash__


def value(dim: Any) -> Any:
    return dim.value if isinstance(dim, Symbol) else dim


def hint(dim: Any) -> Any:
    return dim.hint if isinstance(dim, Symbol) else dim


def mapped(change: Callable[[Any], Any], option: Any) -> Any:
    """An argument with each of its items changed, however deep in lists."""
    return [mapped(change, each) for each in option] if isinstance(option, list | tuple) else change(option)
