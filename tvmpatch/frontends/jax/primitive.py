"""The primitive's rules, which follow from what its operator states."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ...core.op import Op
from ...core.plan import REMEMBERED
from ..batching import mapped
from . import meshes, xla

PRIMITIVE = Primitive("tvmpatch")
PRIMITIVE.multiple_results = True


def run(op: Op, inputs: Sequence[Any]) -> list[Any]:
    """The arrays have their buffers' shapes and types."""
    return _reverse_only(op)(*inputs) if op.has_only_reverse_mode else _bound(op, *inputs)


def _bound(op: Op, *inputs: Any) -> list[Any]:
    return PRIMITIVE.bind(*meshes.alike(inputs), op=op)


def _reverse_only(op: Op) -> Callable[..., list[Any]]:
    """JAX finds a gradient by transposing a tangent, so an operator that has none must hand it its gradients."""

    def forward(*inputs: Any) -> tuple[list[Any], Sequence[Any]]:
        return _bound(op, *inputs), inputs

    def backward(inputs: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        known = {buffer.name: x for buffer, x in zip(op.inputs, inputs)}
        known |= {f"d_{buffer.name}": x for buffer, x in zip(op.results, cotangents)}
        results = functools.cache(lambda each, operands: run(each, [known[operand] for operand in operands]))
        gradients = (op.gradients.get(buffer.name) for buffer in op.inputs)
        return tuple(each and results(each.op, each.operands)[each.result] for each in gradients)

    function = jax.custom_vjp(functools.partial(_bound, op))
    function.defvjp(forward, backward)
    return function


@functools.lru_cache(REMEMBERED)
def _alone(op: Op) -> Callable[..., Any]:
    return jax.jit(functools.partial(PRIMITIVE.bind, op=op))


def _eagerly(*inputs: Any, op: Op) -> list[Any]:
    with jax.disable_jit(False):
        return _alone(op)(*inputs)


def _refuse(context: Any, *inputs: Any, op: Op) -> Any:
    raise NotImplementedError(f"tvmpatch's {op.name} runs on JAX's CPU device only")


def _jvp(inputs: Sequence[Any], tangents: Sequence[Any], op: Op) -> tuple[list[Any], list[Any]]:
    names = [buffer.name for buffer in (*op.inputs, *op.results)]
    moving = [name for name, x in zip(names, tangents) if type(x) is not ad.Zero]
    if op.through_others and not set(moving) <= set(op.gradients):
        return jax.jvp(functools.partial(_through_others, op), list(inputs), list(map(ad.instantiate_zeros, tangents)))
    results = run(op, inputs)
    known = dict(zip(names, (*inputs, *results))) | {f"t_{name}": x for name, x in zip(names, tangents)}
    terms = [run(each, [known[name] for name in operands])[i] for each, operands, i in map(op.tangent, moving)]
    return results, [functools.reduce(jnp.add, terms)]


def _through_others(op: Any, *inputs: Any) -> list[Any]:
    def first(op: Op, *inputs: Any) -> Any:
        return run(op, [x.astype(buffer.dtype) for x, buffer in zip(inputs, op.inputs)])[0]

    return [x.astype(buffer.dtype) for x, buffer in zip(op.through_others(jnp, first, *inputs), op.results)]


def _transpose(cotangents: Sequence[Any], *inputs: Any, op: Op) -> list[Any]:
    known = {buffer.name: x for buffer, x in zip(op.inputs, inputs)}
    known |= {f"d_{buffer.name}": ad.instantiate_zeros(x) for buffer, x in zip(op.results, cotangents)}

    def gradient(name: str) -> Any:
        each, operands, result = op.gradients[name]
        return meshes.sharded_like(run(each, [known[operand] for operand in operands])[result], known[name].aval)

    return [gradient(buffer.name) if ad.is_undefined_primal(x) else None for buffer, x in zip(op.inputs, inputs)]


PRIMITIVE.def_impl(_eagerly)
PRIMITIVE.def_abstract_eval(lambda first, *_, op: [meshes.result_type(first, each) for each in op.results])
meshes.register(PRIMITIVE)
mlir.register_lowering(PRIMITIVE, _refuse)
mlir.register_lowering(PRIMITIVE, mlir.lower_fun(xla.call), platform="cpu")
ad.primitive_jvps[PRIMITIVE] = _jvp
ad.primitive_transposes[PRIMITIVE] = _transpose
batching.primitive_batchers[PRIMITIVE] = lambda inputs, axes, op: mapped(jnp, run, op, inputs, axes)
