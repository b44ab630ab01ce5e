"""RAFT's and RAFT-Stereo's correlation blocks, which put x before y.

They work in float32 at least, and round once: in a half type, a sum could overflow before it is scaled or pooled.
"""

import math
from typing import Any

from ..core.dtypes import real_type
from ..core.formula import refuse
from ..core.plan import PLANNERS, Plan, Spec, explaining
from ..frontends import arrays, calls
from ..frontends.libraries import Array, is_tensor
from ..ops.moving import PairsLookup, Pyramid, PyramidLookup
from ..ops.moving.pyramid import length_of, levels_of
from . import array_ops, checks, products
from .function import public

MOST_LEVELS = 49  # No array is long enough for more.
LOOKUPS = 12  # A block is expected to serve so many.


@public("features", listed=False)
def pyramid(features: Spec, levels: int, rank: int, scaled: bool, channels_last: bool) -> Plan:
    """The pyramid of an `(N, C, H, W)` array, pooled over its last `rank` axes."""
    batch, channels, height, width = features.shape
    rows, size = (1, (height, width)) if rank == 2 else (height, (width,))
    op = Pyramid(features.dtype, batch, int(channels), rows, size, levels, scaled, channels_last)
    return Plan.of(op, ("features",))


@public("pairs", "coords", positions=("coords",), label="lookup in a block", listed=False)
def pairs_lookup(pairs: Spec, coords: Spec, size: Any, levels: int, radius: int, dtype: str) -> Plan:
    op = _in_pyramid(PairsLookup, coords, size, levels, radius, dtype, channels=1)
    return Plan.of(op, ("pairs", "coords"), _costs_shape(op, coords))


@public("a", "b", "coords", positions=("coords",), label="lookup in a block", listed=False)
def pyramid_lookup(a: Spec, b: Spec, coords: Spec, size: Any, levels: int, radius: int, dtype: str) -> Plan:
    op = _in_pyramid(PyramidLookup, coords, size, levels, radius, dtype, channels=int(a.shape[-1]))
    op = op.replace(rows=coords.shape[2], width=coords.shape[3])
    return Plan.of(op, ("a", "b", "coords"), _costs_shape(op, coords))


def _in_pyramid(kind: Any, coords: Spec, size: Any, levels: int, radius: int, dtype: str, channels: int) -> Any:
    """An operator of that `kind` that looks up a window of this `radius` on every level."""
    batch, components, height, width = coords.shape
    return kind(
        dtype,
        batch,
        points=height * width,
        size=tuple(size),
        groups=1,
        channels=channels,
        result="costs",
        precision=checks.read_as("coords", coords),
        shifts=((-radius, 1, 2 * radius + 1),) * len(size),
        levels=levels,
        components=int(components),
    )


def _costs_shape(op: Any, coords: Spec) -> tuple[Any, ...]:
    return op.batch, op.levels * math.prod(op.counts.values()), *coords.shape[2:]


def parts(
    rank: int, features: Spec, num_levels: int, radius: int, stored: bool
) -> dict[str, tuple[dict[str, Spec], Plan]]:
    """The calls that a block makes for two such feature maps, named after their results. Each has its arrays."""
    checks.axes("shape", features, 4)
    checks.floats(shape=features)
    batch, channels, height, width = features.shape
    checks.fixed("the channels", channels)
    levels = checks.integer("num_levels", num_levels)
    _check_levels(features.shape, rank, levels)
    coords = Spec((batch, 2, height, width), "float32")
    options = features.shape[-rank:], levels, checks.integer("radius", radius, 0), features.dtype

    def call(planner: str, arrays: dict[str, Spec], *options: Any) -> tuple[dict[str, Spec], Plan]:
        planned = PLANNERS[planner].function(*arrays.values(), *options)
        return arrays, planned._replace(operands=tuple(arrays))

    found = {} if stored else {"queries": call("pyramid", {"fmap1": features}, 1, rank, False, True)}
    found["pyramid"] = call("pyramid", {"fmap2": features}, levels, rank, True, not stored)
    if stored:
        pairs = Spec((batch, height * width, length_of(options[0], levels)), real_type(features.dtype))
        return found | {"costs": call("pairs_lookup", {"pairs": pairs, "coords": coords}, *options)}
    prepared = {name: planned.results[0] for name, (_, planned) in found.items()}
    return found | {"costs": call("pyramid_lookup", prepared | {"coords": coords}, *options)}


def _check_levels(shape: tuple[Any, ...], rank: int, levels: int) -> None:
    for extent in shape[-rank:]:
        is_too_small = extent < 2 ** (min(levels, MOST_LEVELS) - 1)
        refuse(is_too_small, f"fmap2 is too small for {levels} levels", lambda: f", with the shape {shape}")


class _Block:
    """It either multiplies all pairs of pixels once, or keeps the features and multiplies them in each lookup."""

    _rank: int  # A level pools so many of the last axes.

    def __init__(self, fmap1: Array, fmap2: Array, num_levels: int = 4, radius: int = 4) -> None:
        self._node = calls.fx_node(type(self), (fmap1, fmap2, num_levels, radius), {})
        if self._node is not None:
            return
        rank = self._rank
        with explaining(type(self).__name__):
            self.num_levels = checks.integer("num_levels", num_levels)
            self.radius = checks.integer("radius", radius, 0)
            first, second = array_ops.of_one_type(
                fmap1=array_ops.adopted("fmap1", fmap1, 4), fmap2=array_ops.adopted("fmap2", fmap2, 4)
            )
            if any(first.shape[i] != second.shape[i] for i in range(4 - rank)):
                raise ValueError(f"fmap1 and fmap2 do not match: {tuple(first.shape)} and {tuple(second.shape)}")
            _check_levels(tuple(second.shape), rank, self.num_levels)
            checks.integer("the channels", int(first.shape[1]))
        self._shape = first.shape
        self._size = tuple(second.shape[-rank:])
        self._options = self._size, self.num_levels, self.radius, array_ops.spec(first).dtype
        self._by_level = array_ops.goes_to_onnx(first)
        self._paired = self._by_level or self._pairs_pay(first)
        levels = pyramid(second, self.num_levels, rank, scaled=True, channels_last=not self._paired)
        if self._paired:
            batch, channels, height, width = first.shape
            rows = (1, height * width) if rank == 2 else (height, width)
            self._pairs = self._multiply(array_ops.precise(first).reshape(batch, channels, *rows), levels)
        else:  # These are copies, as the caller may go on to overwrite its features.
            self._features = pyramid(first, 1, rank, scaled=False, channels_last=True), levels

    def __call__(self, coords: Array, *, out: Array | None = None) -> Array:
        if self._node is not None:
            return self._node(coords, out=out)
        with explaining(type(self).__name__):
            batch, _, height, width = self._shape
            is_x_alone = self._rank == 1 and array_ops.adopted("coords", coords, 4).shape[1] == 1
            coords = array_ops.shaped("coords", coords, batch, 1 if is_x_alone else 2, height, width)
        if not self._paired:
            return pyramid_lookup(*self._features, coords, *self._options, out=out)
        if self._by_level:
            costs = self._look_up_by_level(coords)
            return costs if out is None else array_ops.copied_into(out, costs, [coords])
        if out is None and is_tensor(self._pairs) and arrays.torch_frontend().can_chain(self._pairs, coords):
            costs, self._pairs = arrays.torch_frontend().chained(pairs_lookup, self._pairs, coords, self._options)
            return costs
        return pairs_lookup(self._pairs, coords, *self._options, out=out)

    def _multiply(self, features: Array, pyramid: Array) -> Any:
        """The products of all pairs. In ONNX each level has its own array, as a runtime would copy a slice of one."""
        if not self._by_level:
            return products.of_pixels(features, pyramid)
        queries = array_ops.permuted(features, 0, 2, 3, 1)
        levels = levels_of(self._size, self.num_levels)
        slices = (pyramid[..., start : start + math.prod(size)] for start, size in levels)
        return [(array_ops.product(queries, each), level.size) for each, level in zip(slices, levels)]

    def _look_up_by_level(self, coords: Array) -> Array:
        *_, dtype = self._options
        coords = array_ops.precise(coords)
        costs = []
        for number, (pairs, size) in enumerate(self._pairs):
            costs.append(pairs_lookup(pairs, coords / 2**number if number else coords, size, 1, self.radius, dtype))
        return array_ops.joined(costs, 1)

    def _pairs_pay(self, first: Array) -> bool:
        """Whether to store all pairs. A graph that must serve other sizes never does, as they may not fit."""
        if not array_ops.are_fixed(first, *first.shape, *self._size):
            return False
        most_bytes, multiply, read = array_ops.backend_of(first).lookup_costs
        batch, channels, height, width = first.shape
        pairs = length_of(self._size, self.num_levels)  # These and the taps are counted for one query.
        taps = LOOKUPS * self.num_levels * (2 * self.radius + 2) ** self._rank
        fits = batch * height * width * pairs * max(first.dtype.itemsize, 4) <= most_bytes
        return fits and pairs * channels + taps * read <= taps * channels * multiply


class CorrBlock(_Block):
    """RAFT's. Call it with `coords` `(N, 2, H, W)` for `(N, levels*(2r+1)**2, H, W)`, with the x shift slower."""

    _rank = 2


class CorrBlock1D(_Block):
    """RAFT-Stereo's, along rows and from channel 0 of `coords`. It gives `(N, levels*(2r+1), H, W)`."""

    _rank = 1
