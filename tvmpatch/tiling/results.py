"""What the function returns: its structure, and each array's channels, type and scale."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from ..api import checks
from ..frontends.libraries import Array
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


def scales(scale: Any, structure: Any, rank: int, path: str = "") -> dict[str, tuple[Fraction, ...]]:
    """By path, the factors along each axis of the results whose scale is given. `scale` may have the results'
    structure, and otherwise holds for them all."""
    if scale is None:
        return {}
    if not isinstance(structure, Mapping | tuple | list):
        return {path: tuple(map(_factor, checks.per_axis(f"scale{path}", scale, rank)))}
    parts = _keyed(structure)
    nested = isinstance(scale, Mapping) if isinstance(structure, Mapping) else isinstance(scale, tuple | list)
    given = _keyed(scale) if nested else dict.fromkeys(parts, scale)
    if given.keys() != parts.keys():
        raise ValueError(f"scale{path} must have an item for each of function's results, {list(parts)}, got {scale!r}")
    found: dict[str, tuple[Fraction, ...]] = {}
    for key, part in parts.items():
        found |= scales(given[key], part, rank, f"{path}[{key!r}]")
    return found


def _keyed(structure: Any) -> dict[Any, Any]:
    return dict(structure if isinstance(structure, Mapping) else enumerate(structure))


def _factor(scale: Any) -> Fraction:
    """The nearest simple fraction, so that `1 / 3` means a third."""
    if not isinstance(scale, numbers.Real) or not 0 < float(scale) < math.inf:
        raise ValueError(f"scale must hold positive numbers, got {scale!r}")
    return Fraction(float(scale)).limit_denominator(2**16)


def _is_whole(factor: Fraction) -> bool:
    """Whether it enlarges or shrinks by a whole number."""
    return 1 in factor.as_integer_ratio()


class ResultForm(NamedTuple):
    """The form of one of the function's results. The first batch tells it, and the others must agree."""

    dtype: str
    layout: Layout  # A batch of its tiles has this layout.
    channels: int
    size: tuple[int, ...]
    factors: tuple[Fraction, ...]
    with_halo: bool

    @classmethod
    def readings(cls, first: Store, lines: Sequence[Line], channels_last: bool) -> list["ResultForm"]:
        """The forms that fit the first batch. With a halo there may be two: whole tiles, and their inner parts."""
        if len(first.shape) - len(lines) not in (1, 2):
            axes = "(tiles, *size, C)" if channels_last else "(tiles, C, *size)"
            raise ValueError(f"{first.name} must be {axes} with {len(lines)} spatial axes, got the shape {first.shape}")
        layout = Layout(channels_last, has_channels=len(first.shape) == len(lines) + 2)
        _, channels, size = layout.split(first.shape)
        forms = []
        for with_halo in (True, False) if any(line.halo for line in lines) else (True,):
            factors = tuple(Fraction(n, line.kernel if with_halo else line.inner) for n, line in zip(size, lines))
            if 0 not in size and all(_is_whole(each) or line.is_one_tile for each, line in zip(factors, lines)):
                forms.append(cls(first.dtype, layout, channels, size, factors, with_halo))
        if not forms:
            whole, inner = (tuple(getattr(line, name) for line in lines) for name in ("kernel", "inner"))
            sizes = f"{whole}" if inner == whole else f"{whole} or its inner part's, {inner}"
            raise ValueError(
                f"{first.name} must have the shape of the tiles, with a tile's size {sizes}, times or over a whole "
                f"number on each axis where a tile is not the whole image; got the shape {first.shape}"
            )
        return forms

    def has_scale(self, scale: Sequence[Fraction], lines: Sequence[Line]) -> bool:
        return all(own == asked or line.is_one_tile for own, asked, line in zip(self.factors, scale, lines))

    def __str__(self) -> str:
        factors = list(map(str, self.factors))
        scale = factors[0] if len(set(factors)) == 1 else f"({', '.join(factors)})"
        return f"{'the whole tile' if self.with_halo else 'the tile without its halo'} at scale={scale}"

    def inner_parts(self, tiles: Store, count: int, lines: Sequence[Line]) -> Array:
        """`lines` are at this result's scale."""
        if tiles.dtype != self.dtype:
            raise TypeError(f"{tiles.name} must keep one type, and was {self.dtype} at first but is now {tiles.dtype}")
        shape = self.layout.arrange(count, self.channels, self.size)
        if tiles.shape != shape:
            raise ValueError(f"{tiles.name} must have the shape {shape} for these tiles, got {tiles.shape}")
        array = tiles.array if tiles.in_memory else tiles.read((...,))
        layout = Layout(self.layout.channels_last)
        if not self.layout.has_channels:
            array = array.reshape(layout.arrange(count, 1, self.size))
        if any(line.halo for line in lines):
            inner = [slice(line.halo, line.halo + line.inner) for line in lines]
            array = array[layout.arrange(slice(None), slice(None), inner)]
        return array
