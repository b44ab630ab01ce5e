"""Under `shard_map`, an array's type says over which of the mesh's axes it varies, and gradients are summed by that.
A kernel's results vary wherever an input does. JAX has renamed these things several times."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from ...core.op import Buffer, Op

HAS_VARYING_TYPES = jax.__version_info__ >= (0, 6)


def _varying(kind: Any) -> frozenset[Any]:
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def alike(inputs: Sequence[Any]) -> Sequence[Any]:
    """The inputs, each marked as varying wherever any does."""
    if not HAS_VARYING_TYPES:
        return inputs
    own = [_varying(jax.typeof(x)) for x in inputs]
    every = frozenset().union(*own)
    return [x if axes == every else _marked(x, tuple(every - axes)) for x, axes in zip(inputs, own)]


def _marked(x: Any, axes: tuple[Any, ...]) -> Any:
    lax: Any = jax.lax
    return lax.pcast(x, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(x, axes)


def result_type(like: Any, result: Buffer) -> Any:
    """`like` is the type of any of the inputs, which are `alike`."""
    shape = result.shape
    dtype = jnp.dtype(result.dtype)
    if not HAS_VARYING_TYPES:
        return jax.core.ShapedArray(shape, dtype)
    return like.update(shape, dtype, weak_type=False, sharding=NamedSharding(like.sharding.mesh, PartitionSpec()))


def sharded_like(gradient: Any, kind: Any) -> Any:
    """Over a mesh's explicit axes a result is whole on each device, but a gradient must lie as its array does."""
    is_sharded = HAS_VARYING_TYPES and any(axes is not None for axes in kind.sharding.spec)
    return jax.sharding.reshard(gradient, kind.sharding) if is_sharded else gradient


def register(primitive: Any) -> None:
    """Before such types, `shard_map` had a rule for each primitive."""
    if not HAS_VARYING_TYPES:
        from jax.experimental import shard_map

        rules = vars(shard_map)
        rules["register_standard_rewrite"](primitive)
        rules["register_check"](primitive)(_replication)


def _replication(mesh: Any, *inputs: set[Any] | None, op: Op) -> list[set[Any] | None]:
    """The axes over which the results are the same. The rewrite has made the inputs alike, and a constant has None."""
    return [next((axes for axes in inputs if axes is not None), None)] * len(op.results)
