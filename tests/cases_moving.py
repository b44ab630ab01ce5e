"""Seeded random calls of the operators whose windows move, and of their gradients and tangents."""

import math
import random

import numpy as np
import oracle_moving
import torch
from cases import Case, numpy_type

from tvmpatch.core.plan import Spec, plan
from tvmpatch.ops.moving.form import FLOATS

KINDS = "lookup", "sample", "splat", "attention"
WILD = math.inf, -math.inf, 1e30, -1e30, 2.0**31, -(2.0**31) - 256, 2.0**63, -0.0


def draw_call(seed, kind=None, dtype=None, wild=True):
    """A function's name, its arrays, and its other arguments."""
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    kind, rank = kind or rng.choice(KINDS), rng.choice((1, 2, 2, 3))
    dtype, batch = dtype or rng.choice(["float32"] * 4 + [*FLOATS]), rng.choice((1, 2))
    groups, channels = rng.choice((1, 1, 2, 3)), rng.choice((1, 3, 8, 16, 17, 32, 40, 70))
    size, out = ([rng.choice((1, 2, 5, 7, 16, 37)[: 7 - rank]) for _ in range(rank)] for _ in range(2))
    pad_mode = rng.choice(("zeros", "zeros", "replicate"))
    pad_mode = "reflect" if seed % 7 == 5 else pad_mode
    wild = wild and pad_mode != "reflect"  # ONNX would clamp such a position sooner, and so reflect it elsewhere

    def values(*shape, dtype=dtype):
        return generator.uniform(-2, 2, shape).astype(numpy_type(dtype))

    def positions(*leading):
        x = generator.uniform(-2, np.reshape(size, (-1, *[1] * len(out))) + 1, (*leading, rank, *out))
        x = np.where(generator.random(x.shape) < 0.2, x.round(), x)
        if wild and rng.random() < 0.5:
            x.flat[generator.integers(0, x.size, 4)] = generator.choice(WILD, 4)
        return x.astype(rng.choice(("float32", "float32", "float64")))

    if kind == "attention":
        dilation = [rng.choice([d for d in (1, 1, 2, 3) if d <= n]) for n in size]
        kernel = [rng.randint(1, min(n // d, (30, 8, 4)[rank - 1])) for n, d in zip(size, dilation)]
        options = {"kernel_size": kernel, "stride": [rng.choice((1, rng.randint(1, k))) for k in kernel]}
        options |= {"dilation": dilation, "is_causal": [rng.random() < 0.3 for _ in size]}
        arrays = {name: values(batch, *size, groups, channels) for name in ("query", "key", "value")}
        return f"na{rank}d", arrays, options | {"scale": rng.choice((None, 0.25, -0.125))}
    if kind == "lookup":
        steps = [(rng.randint(-4, 1), rng.choice((1, 1, 1, 2, -1)), rng.randint(1, (14, 7, 3)[rank - 1])) for _ in size]
        shifts = [range(first, first + step * count, step) for first, step, count in steps]
        arrays = {"a": values(batch, groups * channels, *out), "b": values(batch, groups * channels, *size)}
        options = {"shifts": shifts, "groups": groups, "normalize": rng.random() < 0.5, "pad_mode": pad_mode}
        return kind, arrays | {"centres": positions(batch)}, options
    out, taps = out[: rng.choice((1, rank))], rng.choice((1, 1, 4, 9))
    last, reduced = rng.random() < 0.4, rng.random() < 0.5
    where = size if kind == "sample" else [*[taps] * (not reduced), *out]
    first = values(batch, *where, groups * channels) if last else values(batch, groups * channels, *where)
    arrays = {"image" if kind == "sample" else "values": first, "positions": positions(batch, groups, taps)}
    if rng.random() < 0.5:
        arrays["weights"] = values(batch, groups, taps, *out, dtype="float64" if dtype == "float64" else "float32")
    options = {"reduce": "sum" if reduced else None} if kind == "sample" else {"size": size}
    return kind, arrays, options | {"pad_mode": pad_mode, "channels_last": last}


def expected(function, arrays, options):
    """The leaves, and the oracle's result."""
    leaves = {name: torch.tensor(x.astype(np.float64), requires_grad=True) for name, x in arrays.items()}
    return leaves, getattr(oracle_moving, function)(**leaves, **options)


def draw(seed, kind=None, dtype=None):
    """One kernel: the function's own, or one of its gradients or tangents, or all its gradients."""
    rng, (function, arrays, options) = random.Random(f"kernel {seed}"), draw_call(seed, kind, dtype)
    op, operands, _ = plan(function, {name: Spec(x.shape, x.dtype.name) for name, x in arrays.items()}, options)
    role, index = rng.choice(("forward", "gradient", "gradient", "tangent")), rng.randrange(len(operands))
    for_an_image = role == "gradient" and op.inputs[index].name in ("a", "b", "image")
    if op.name != "attention" and (role == "forward" or for_an_image or function == "splat") and rng.random() < 0.3:
        arrays[operands[-1]].flat[rng.randrange(arrays[operands[-1]].size)] = math.nan
    (leaves, result), name = expected(function, arrays, options), op.inputs[index].name
    known = {buffer.name: arrays[operand] for buffer, operand in zip(op.inputs, operands)}
    inputs, generator = [*known.values()], np.random.default_rng(seed)
    if role == "gradient" and op.all_gradients and rng.random() < 0.5:
        known["d_out"] = generator.uniform(-1, 1, result.shape).astype(numpy_type(op.dtype))
        d_out, (op, names, _) = torch.tensor(known["d_out"].astype(float)), op.all_gradients
        result = torch.stack(torch.autograd.grad(result, [leaves[each] for each in operands], d_out))
        inputs = [known[each] for each in names]
    elif role != "forward":
        known["d_out"] = generator.uniform(-1, 1, result.shape).astype(numpy_type(op.dtype))
        known[f"t_{name}"] = generator.uniform(-1, 1, known[name].shape).astype(known[name].dtype)
        d_out, tangent = (torch.tensor(known[key].astype(float), requires_grad=True) for key in ("d_out", f"t_{name}"))
        (result,) = torch.autograd.grad(result, leaves[operands[index]], d_out, create_graph=True)
        if role == "tangent":
            (result,) = torch.autograd.grad(result, d_out, tangent)
        op, names, _ = op.gradients[name] if role == "gradient" else op.tangent(name)
        inputs = [known[each] for each in names]
    result = result.detach().numpy().reshape(op.output.shape if len(op.results) == 1 else (-1, *op.output.shape))
    inputs = [x.reshape(buffer.shape) for x, buffer in zip(inputs, op.inputs)]
    if rng.random() < 0.3 and (other := next(iter(op.layouts), None)):
        pairs = zip([*inputs, result], [*op.inputs, op.output], [*other.inputs, other.output])
        *inputs, result = (x.transpose([[*own.axes].index(key) for key in new.axes]).copy() for x, own, new in pairs)
        op = other
    op = op.repeatable if rng.random() < 0.3 else op
    return Case(f"seed {seed}: {op.key}", op, inputs, result)
