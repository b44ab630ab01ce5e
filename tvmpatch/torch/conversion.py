"""`convert`, which makes another library's layers call tvmpatch.

A layer is not replaced. It becomes an instance of a subclass of its own class, so all that it holds stays as it was.
"""

import functools
import logging
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from .upstream import KNOWN, Unsuitable, Upstream

Model = TypeVar("Model", bound=nn.Module)

log = logging.getLogger("tvmpatch")


def convert(model: Model) -> Model:
    """Swap the layers that tvmpatch knows for its own, in place, and return the model.

    The state dict, the parameters and the hooks stay as they are. The logger "tvmpatch" tells at the level INFO which
    layers were swapped, and why any known one was not.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert: model must be a torch.nn.Module, got {type(model).__name__}")
    count = 0
    for path, layer in model.named_modules():
        found = _upstream_of(type(layer))
        if found is None or _is_ours(type(layer)):
            continue
        described = f"{path or 'the model'} ({type(layer).__name__})"
        try:
            _swap(layer, *found)
        except Unsuitable as reason:
            log.info("convert left %s alone: %s", described, reason)
        else:
            log.info("convert swapped %s", described)
            count += 1
    log.info("convert swapped %d of the model's layers", count)
    return model


def _upstream_of(kind: type) -> tuple[Upstream, type] | None:
    """The known layer that a class is or derives from, and that layer's own class."""
    for base in kind.__mro__:
        for upstream in KNOWN:
            if upstream.is_class(base):
                return upstream, base
    return None


def _is_ours(kind: type) -> bool:
    return any(base.__module__.startswith("tvmpatch.") for base in kind.__mro__)


def _swap(layer: Any, upstream: Upstream, base: type) -> None:
    for name in upstream.relies_on:
        if name in vars(layer) or getattr(type(layer), name, None) is not getattr(base, name, None):
            raise Unsuitable(f"it has its own {name}")
    if parametrize.is_parametrized(layer):
        raise Unsuitable("its parametrization has swapped its class already")
    upstream.check(layer)
    kind: Any = type(layer)
    layer.__class__ = _converted(kind)
    vars(layer).update(upstream.attributes)


@functools.cache
def _converted(kind: Any) -> type:
    """The subclass has the same name, by which libraries such as accelerate find their layers."""
    found = _upstream_of(kind)
    if found is None:
        raise TypeError(f"this version of tvmpatch cannot convert {kind.__name__}")
    upstream, base = found

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        _, _, *state = kind.__reduce_ex__(layer, max(protocol, 2))
        return new_layer, (kind,), *state

    return type(kind.__name__, (kind,), {**upstream.methods(base), "__reduce_ex__": reduce, "__module__": __name__})


def new_layer(kind: type) -> Any:
    """An empty converted layer. A pickle names this function and the original class, as the subclass has no module."""
    return object.__new__(_converted(kind))
