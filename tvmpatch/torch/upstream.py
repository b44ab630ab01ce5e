"""The layers of other libraries that `convert` knows, and what it puts into each. None of those is imported here."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..api import blocks, deformable
from . import modules

Methods = dict[str, Callable[..., Any]]


class Unsuitable(Exception):
    """Its message says why a layer must be left alone."""


class Upstream(NamedTuple):
    """A layer's class, by its name and the start of its module's."""

    package: str
    name: str
    methods: Callable[[Any], Methods]  # Given the class, it tells which methods to replace, and by what.
    check: Callable[[Any], None] = lambda layer: None  # It refuses a layer with an option that tvmpatch lacks.
    relies_on: tuple[str, ...] = ("forward",)  # A subclass that has its own of these computes something else.
    attributes: Mapping[str, Any] = types.MappingProxyType({})  # These are set on the layer itself.

    def is_class(self, kind: type) -> bool:
        return kind.__name__ == self.name and kind.__module__.startswith(self.package)


def _forward_of(ours: type[nn.Module]) -> Callable[[Any], Methods]:
    """Our module has the same attributes, so its `forward` serves as it is."""
    return lambda kind: {"forward": ours.forward}


# torchvision's RAFT


def _build_pyramid(self: Any, fmap1: Tensor, fmap2: Tensor) -> None:
    self.corr_pyramid = blocks.CorrBlock(fmap1, fmap2, self.num_levels, self.radius)


def _index_pyramid(self: Any, centroids_coords: Tensor) -> Tensor:
    return self.corr_pyramid(centroids_coords)


# Deformable attention in transformers


def _attention_forward(
    self: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: list[tuple[int, int]],
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return deformable.multi_scale_deformable_attn(
        value, value_spatial_shapes_list, sampling_locations, attention_weights
    )


def _attention_module(kind: Any) -> Methods:
    if list(inspect.signature(kind.forward).parameters) != list(inspect.signature(_attention_forward).parameters):
        raise Unsuitable("its forward takes other arguments in this version")
    return {"forward": _attention_forward}


def attention_v2(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int],
    method: str = "default",
) -> Tensor:
    """RT-DETRv2's function. Pickled models name this one."""
    if method != "default":
        raise ValueError(f"a converted layer has only the method 'default', got {method!r}")
    return deformable.multi_scale_deformable_attn(
        value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list
    )


def _calling(name: str, ours: Callable[..., Any]) -> Callable[[Any], Methods]:
    """The class keeps the code of its `forward`, but there the global function of that name is ours."""

    def methods(kind: Any) -> Methods:
        theirs = kind.forward
        if name not in theirs.__code__.co_names:
            raise Unsuitable(f"its forward does not call {name} in this version")
        scope = theirs.__globals__ | {name: ours}
        del scope["__name__"]  # torch.compile would look the function up in the module of that name.
        forward = types.FunctionType(theirs.__code__, scope, "forward", theirs.__defaults__, theirs.__closure__)
        forward.__kwdefaults__ = theirs.__kwdefaults__
        return {"forward": forward}

    return methods


def _interpolates(attribute: str) -> Callable[[Any], None]:
    def check(layer: Any) -> None:
        method = getattr(layer, attribute, None)
        if method != "default":
            raise Unsuitable(f"tvmpatch lacks its method {method!r}")

    return check


def _holding_its_function(name: str) -> Upstream:
    """D-FINE's layers call a function that they hold as an attribute."""
    function = {"ms_deformable_attn_core": attention_v2}
    return Upstream("transformers.", name, lambda kind: {}, _interpolates("decoder_method"), attributes=function)


_calling_attention = _calling("multi_scale_deformable_attention", deformable.multi_scale_deformable_attn)

KNOWN = [
    Upstream("torch.nn.", "Unfold", _forward_of(modules.Unfold)),
    Upstream("torch.nn.", "Fold", _forward_of(modules.Fold)),
    Upstream("torchvision.", "DeformConv2d", _forward_of(modules.DeformConv2d)),
    Upstream(
        "torchvision.",
        "CorrBlock",
        lambda kind: {"build_pyramid": _build_pyramid, "index_pyramid": _index_pyramid},
        relies_on=("build_pyramid", "index_pyramid", "_compute_corr_volume"),
    ),
    # Deformable DETR, Grounding DINO, RT-DETR and several others each have a copy of this class.
    Upstream("transformers.", "MultiScaleDeformableAttention", _attention_module),
    Upstream("transformers.", "Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention", _calling_attention),
    Upstream("transformers.", "OneFormerPixelDecoderEncoderMultiscaleDeformableAttention", _calling_attention),
    Upstream(
        "transformers.",
        "RTDetrV2MultiscaleDeformableAttention",
        _calling("multi_scale_deformable_attention_v2", attention_v2),
        _interpolates("method"),
    ),
    _holding_its_function("DFineMultiscaleDeformableAttention"),
    _holding_its_function("Deimv2MultiscaleDeformableAttention"),
]
