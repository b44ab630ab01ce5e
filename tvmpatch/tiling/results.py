"""What the function returns: its structure, and each array's channels, type and scale."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from ..frontends.base import Array
from .grid import Layout, Line
from .stores import Store


def each_array(structure: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    """The same tuples, lists and dicts, around the changed arrays. An array's path is like "['logits'][0]"."""
    if isinstance(structure, Mapping):
        return {key: each_array(each, change, f"{path}[{key!r}]") for key, each in structure.items()}
    if isinstance(structure, tuple | list):
        items = [each_array(each, change, f"{path}[{i}]") for i, each in enumerate(structure)]
        return getattr(structure, "_make", type(structure))(items)
    return change(path, structure)


def by_path(structure: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    each_array(structure, found.__setitem__)
    return found


class Form(NamedTuple):
    """Of one result. The first batch tells it, and the others must agree."""

    dtype: str
    layout: Layout  # of a batch of its tiles
    channels: int
    size: tuple[int, ...]
    factors: tuple[Fraction, ...]
    with_halo: bool

    @classmethod
    def of(cls, first: Store, lines: Sequence[Line], channels_last: bool, wanted: Sequence[int] | None) -> "Form":
        """`wanted` is the shape of its `out`, if it has one."""
        if len(first.shape) - len(lines) not in (1, 2):
            axes = "(tiles, *size, C)" if channels_last else "(tiles, C, *size)"
            raise ValueError(f"{first.name} must be {axes} with {len(lines)} spatial axes, got the shape {first.shape}")
        layout = Layout(channels_last, has_channels=len(first.shape) == len(lines) + 2)
        _, channels, size = layout.split(first.shape)
        forms = []
        for with_halo in (True, False):
            factors = tuple(Fraction(n, line.kernel if with_halo else line.inner) for n, line in zip(size, lines))
            if all(factor and 1 in factor.as_integer_ratio() for factor in factors):
                forms.append(cls(first.dtype, layout, channels, size, factors, with_halo))
        if not forms:
            whole, inner = (tuple(getattr(line, name) for line in lines) for name in ("kernel", "inner"))
            sizes = f"{whole}" + f" or its inner part's, {inner}" * (inner != whole)
            raise ValueError(
                f"{first.name} must have the shape of the tiles, with a tile's size {sizes}, "
                f"times or over a whole number on each axis; got the shape {first.shape}"
            )

        def unlikeliness(form: Form) -> tuple[bool, bool]:
            size = [line.size * factor for line, factor in zip(lines, form.factors)]
            fits = any(list((wanted or ())[i : i + len(size)]) == size for i in range(3))
            return not fits, any(factor != 1 for factor in form.factors)

        return min(forms, key=unlikeliness)

    def inner_parts(self, tiles: Store, count: int, lines: Sequence[Line]) -> Array:
        """`lines` are at this result's scale."""
        if tiles.dtype != self.dtype:
            raise TypeError(f"{tiles.name} must keep one type, and was {self.dtype} at first but is now {tiles.dtype}")
        if tiles.shape != (shape := self.layout.arrange(count, self.channels, self.size)):
            raise ValueError(f"{tiles.name} must have the shape {shape} for these tiles, got {tiles.shape}")
        array, layout = tiles.array if tiles.in_memory else tiles.read((...,)), Layout(self.layout.channels_last)
        if not self.layout.has_channels:
            array = array.reshape(layout.arrange(count, 1, self.size))
        if any(line.halo for line in lines):
            inner = [slice(line.halo, line.halo + line.inner) for line in lines]
            array = array[layout.arrange(slice(None), slice(None), inner)]
        return array
