"""Multi-scale deformable attention."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from ..core.formula import refuse
from ..core.geometry import Dim
from ..core.plan import PLANNERS, Plan, Spec, WorkloadForm, explaining
from ..frontends import arrays
from ..frontends.libraries import Array, is_tensor
from ..ops.moving import DeformableAttention
from . import array_ops, checks
from .function import public
from .keywords import with_synonyms

ATTENTION = "multi_scale_deformable_attn"
SHAPES = "value_spatial_shapes"
OWN_TYPES = "sampling_locations", "attention_weights"

_checked_tables: set[tuple[int, int]] = set()  # A GPU's table has been read for these numbers of pixels and levels.


class _AttentionForm(WorkloadForm):
    """There is a query for each pixel, unless `queries` gives their number. If `value_spatial_shapes` is "array", the
    shapes of so many `levels` are an input."""

    extra = MappingProxyType({"queries": None, "points": 4, "levels": 4})

    def arguments(
        self, names: list[str], image: Spec, options: dict[str, Any]
    ) -> tuple[dict[str, Spec], dict[str, Any]]:
        options = dict(options)
        queries, points, levels = (options.pop(key, default) for key, default in self.extra.items())
        checks.axes("shape", image, 4)
        batch, pixels, heads, _ = image.shape
        table = {}
        if options[SHAPES] == "array":
            table[SHAPES] = Spec((checks.integer("levels", levels), 2), "int64")
            del options[SHAPES]
        else:
            levels = len(_shapes(options[SHAPES]))
        counts = options.get("num_points_list")
        taps = (levels, checks.integer("points", points)) if counts is None else (sum(_counts(counts, levels)),)
        shape = batch, pixels if queries is None else checks.integer("queries", queries), heads, *taps
        arrays = image, Spec((*shape, 2), "float32"), Spec(shape, image.dtype)
        return dict(zip(names, arrays)) | table, options

    def fields(self, options: dict[str, Any], op: Any) -> dict[str, Any]:
        fields = super().fields(options, op) | {"points": op.counts[0]}
        if not op.shapes:
            fields |= {SHAPES: "array", "levels": len(op.counts)}
        is_one_for_each_pixel = type(op.points) is int and op.points == op.size[0]
        return fields if is_one_for_each_pixel else fields | {"queries": op.points}

    def for_any_size(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields if fields[SHAPES] == "array" else fields | {SHAPES: "array", "levels": len(fields[SHAPES])}


@public("value", *OWN_TYPES, positions=OWN_TYPES, label=ATTENTION, form=_AttentionForm())
def attention_in_levels(
    value: Spec,
    sampling_locations: Spec,
    attention_weights: Spec,
    value_spatial_shapes: Any,
    num_points_list: Sequence[int] | None = None,
) -> Plan:
    """Deformable DETR's attention. A location runs from 0 to 1 across its level, and the levels lie end to end."""
    if isinstance(value_spatial_shapes, Spec):  # Only a workload file gives this.
        given = value, sampling_locations, attention_weights, value_spatial_shapes, num_points_list
        planned = PLANNERS["attention_by_table"].function(*given)
        return planned._replace(operands=(*planned.operands[:-1], SHAPES))
    checks.axes("value", value, 4)
    shapes = _shapes(value_spatial_shapes)
    _check_total(shapes, value.shape[1])
    return _attention(value, sampling_locations, attention_weights, len(shapes), num_points_list, shapes)


@public("value", *OWN_TYPES, "shapes", positions=OWN_TYPES, label=ATTENTION, form=_AttentionForm(), listed=False)
def attention_by_table(
    value: Spec, sampling_locations: Spec, attention_weights: Spec, shapes: Spec, num_points_list: Sequence[int] | None
) -> Plan:
    checks.axes("value", value, 4)
    if len(shapes.shape) != 2 or shapes.shape[1] != 2 or "int" not in shapes.dtype:
        raise ValueError(f"value_spatial_shapes must hold two integers for each level, got {shapes}")
    levels = checks.fixed("the levels", shapes.shape[0])
    planned = _attention(value, sampling_locations, attention_weights, levels, num_points_list, ())
    return planned._replace(operands=(*planned.operands, "shapes"))


def _attention(value: Spec, locations: Spec, weights: Spec, levels: int, listed: Any, shapes: Any) -> Plan:
    """`listed` is the caller's `num_points_list`, or None if all levels have as many points."""
    checks.floats(value=value)
    checks.axes("sampling_locations", locations, 6 if listed is None else 5)
    batch, pixels, heads, channels = value.shape
    queries = locations.shape[1]
    heads = checks.fixed("the heads", heads)
    channels = checks.fixed("the channels of a head", channels)
    counts = (checks.fixed("the points", locations.shape[4]),) * levels if listed is None else _counts(listed, levels)
    shape = batch, queries, heads, *((levels, counts[0]) if listed is None else (sum(counts),))
    checks.shaped("sampling_locations", locations, (*shape, 2), "for the other arguments")
    checks.shaped("attention_weights", weights, shape, "for the other arguments")
    refuse(pixels < 1, "value must not be empty", lambda: f", got the shape {value.shape}")
    op = DeformableAttention(
        value.dtype,
        batch,
        points=queries,
        size=(pixels,),
        groups=heads,
        channels=channels,
        result="values",
        precision=checks.read_as("sampling_locations", locations),
        taps=sum(counts),
        weighted=True,
        reduced=True,
        channels_last=True,
        values_last=True,
        weights_type=checks.read_as("attention_weights", weights),
        counts=counts,
        shapes=shapes,
    )
    return Plan.of(op, ("value", "attention_weights", "sampling_locations"), (batch, queries, heads * channels))


def _shapes(listed: Any) -> tuple[Any, ...]:
    """Each level's height and width."""
    if not (checks.is_sequence(listed) and len(listed) and all(_is_pair(each) for each in listed)):
        raise ValueError(f"value_spatial_shapes must hold a height and a width for each level, got {listed!r}")
    return tuple(tuple(checks.sizes("value_spatial_shapes", each, 2)) for each in listed)


def _is_pair(level: Any) -> bool:
    return checks.is_sequence(level) and len(level) == 2


def _check_total(shapes: Sequence[Any], pixels: Dim) -> None:
    total = sum(height * width for height, width in shapes)
    for wrong in (total < pixels, total > pixels):
        refuse(wrong, f"value_spatial_shapes must add up to the {pixels} pixels of value", lambda: f", got {shapes}")


def _counts(listed: Any, levels: int) -> tuple[int, ...]:
    if not checks.is_sequence(listed) or len(listed) != levels:
        raise ValueError(f"num_points_list must hold a number for each of the {levels} levels, got {listed!r}")
    return tuple(checks.integer("num_points_list", count) for count in listed)


@with_synonyms
def multi_scale_deformable_attn(
    value: Array,
    value_spatial_shapes: Any,
    sampling_locations: Array,
    attention_weights: Array,
    num_points_list: Sequence[int] | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """Deformable DETR's: `(N, sum(H*W), heads, D)`, read at `(N, Q, heads, L, P, 2)` and summed to `(N, Q, heads*D)`.

    A location is x and then y, from 0 to 1. With `num_points_list`, each level has its own number of points, and one
    axis of all of them takes the place of L and P.
    """
    given = (value, sampling_locations, attention_weights)
    shapes = value_spatial_shapes
    if is_tensor(shapes) and is_tensor(value):
        if value.is_cuda and shapes.device == value.device and arrays.torch_frontend().follows_python(shapes):
            result = attention_by_table(*given, shapes, num_points_list, out=out)
            _check_once(shapes, value.shape[1])
            return result
        if array_ops.is_in_graph(shapes) and shapes.ndim == 2:
            return attention_in_levels(
                *given, arrays.torch_frontend().shapes_in_graph(shapes, value.shape[1]), num_points_list, out=out
            )
    return attention_in_levels(
        *given, shapes.tolist() if hasattr(shapes, "tolist") else shapes, num_points_list, out=out
    )


def _check_once(table: Array, pixels: int) -> None:
    """Reading the table waits for the GPU. So only the first call of each size does; in later ones, wrong shapes give
    NaN."""
    if (
        arrays.torch_frontend().is_plain(table)
        and (pixels, len(table)) not in _checked_tables
        and not array_ops.is_captured(table)
    ):
        with explaining(ATTENTION):
            _check_total(_shapes(table.tolist()), pixels)
        _checked_tables.add((pixels, len(table)))
