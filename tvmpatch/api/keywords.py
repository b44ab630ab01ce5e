"""The other keywords that the upstream functions have for a function's arguments."""

import functools
from collections.abc import Callable
from typing import Any

from ..frontends.calls import fx_node

_MXNET = {"data": "input", "kernel": "kernel_size", "dilate": "dilation", "pad": "padding"}
_MSHADOW = {"pstride": "stride", "pdilate": "dilation"}
_PADDLE = {"filter_size": "kernels", "stride": "strides", "padding": "paddings", "input_image_size": "real_sizes"}

# A `name` only labels a node in the upstream graph, so it stands for nothing.
SYNONYMS: dict[str, dict[str, str | None]] = {
    "unfold": {**_MXNET, "name": None},
    "fold": {**_MXNET, "name": None},
    "unpack_patch2col": {**_MSHADOW, "img": "image"},
    "pack_col2patch": {**_MSHADOW, "mat": "columns", "imshape": "image_shape"},
    "extract_image_patches": {"input": "images", "sizes": "ksizes", "name": None},
    "correlation": {"pad_size": "padding", "name": None},
    "correlation_grad": {"pad_size": "padding"},
    "im2sequence": {**_PADDLE, "input": "x", "name": None},
    "im2sequence_grad": {**_PADDLE},
    "softsplat": {"tenIn": "input", "tenFlow": "flow", "tenMetric": "metric", "strMode": "mode"},
}


def translated(function: str, keywords: dict[str, Any]) -> dict[str, Any]:
    synonyms = SYNONYMS.get(function, {})
    if set(keywords).isdisjoint(synonyms):
        return keywords
    own = {key: value for key, value in keywords.items() if key not in synonyms}
    for key, value in keywords.items():
        meant = synonyms.get(key)
        if meant in own:
            raise TypeError(f"{function}: {key} and {meant} are one argument, and both are given")
        if meant:
            own[meant] = value
    return own


def with_synonyms(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a public function that is not a planner its other keywords, and make it one node under `torch.fx`."""
    name = function.__name__

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        node = fx_node(call, arguments, keywords)
        if node is not None:
            return node
        return function(*arguments, **translated(name, keywords))

    return call
