"""Seeded random calls of the operators whose windows move, and of their gradients and tangents."""

import math
import random

import numpy as np
import torch

from tests.support import oracle_moving
from tests.support.cases import Case, numpy_type
from tvmpatch.core.dtypes import real_type
from tvmpatch.core.plan import Spec, plan
from tvmpatch.ops.moving.multilinear import FLOATS
from tvmpatch.ops.moving.pyramid import length_of

KINDS = "lookup", "sample", "splat", "attention"
LAYERS = "attention_in_levels", "deformable_unfold", "convolution_at_once", "pairs_lookup", "pyramid_lookup", "pyramid"
LAYERS += "grid_sample", "softsplat", "qk", "av", "matrix_product"
WINDOW = {"stride": 1, "padding": 0, "dilation": 1}  # with their least values
WILD = math.inf, -math.inf, 1e30, -1e30, 2.0**31, -(2.0**31) - 256, 2.0**63, -0.0


def draw_call(seed, kind=None, dtype=None, wild=True):
    """A function's name, its arrays, and its other arguments."""
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    kind, rank = kind or rng.choice(KINDS), rng.choice((1, 2, 2, 3))
    if kind in LAYERS:
        return draw_layer(rng, generator, kind, dtype or rng.choice(["float32"] * 3 + [*FLOATS]))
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
        if rng.random() < 0.2:  # as a GPU takes by boxes
            rank, channels, pad_mode, size = 2, 32, "zeros", [rng.randint(1, 12), rng.randint(1, 20)]
            out = size
        steps = [
            (rng.randint(-4, 1), rng.choice((1, 1, 1, 1, 2, -1)), rng.randint(1, (14, 7, 3)[rank - 1])) for _ in size
        ]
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


def draw_layer(rng, generator, kind, dtype):
    """Coordinates are short binary fractions, so that every type finds the same pixels."""
    batch, groups, channels = rng.choice((1, 2)), rng.choice((1, 2, 3)), rng.choice((1, 3, 8, 12, 16, 32, 40, 70))
    real, precision = real_type(dtype), rng.choice(("float32", "float32", "float64", dtype))

    def values(*shape, dtype=dtype):
        return generator.uniform(-2, 2, shape).astype(numpy_type(dtype))

    def coordinates(shape, low, high, steps):
        x = generator.integers(int(low * steps), int(high * steps), shape) / steps
        if rng.random() < 0.5:
            x.flat[generator.integers(0, x.size, 4)] = generator.choice(WILD, 4)
        with np.errstate(over="ignore"):
            return x.astype(numpy_type(precision))

    if kind == "matrix_product":
        rows, terms, columns = (rng.choice((1, 5, 16, 37, 64, 200, 300)) for _ in range(3))
        order = rng.choice(("gik", "nkgi"))
        shape = (groups, rows, terms) if order == "gik" else (batch, terms, groups, rows)
        return (
            kind,
            {"a": values(*shape, dtype=real), "b": values(batch, groups, terms, columns, dtype=real)},
            {"order": order},
        )
    if kind in ("qk", "av"):
        rank = rng.choice((1, 2, 2, 3))
        size = [rng.choice((1, 2, 5, 7, 16, 37)[: 7 - rank]) for _ in range(rank)]
        dilation = [rng.choice([d for d in (1, 1, 2, 3) if d <= n]) for n in size]
        kernel = [rng.randint(1, min(n // d, (30, 8, 4)[rank - 1])) for n, d in zip(size, dilation)]
        a, b = (values(batch, groups, *size, channels) for _ in range(2))
        arrays = {"query": a, "key": b}
        if kind == "av":
            arrays = {"attn": values(batch, groups, *size, math.prod(kernel)), "value": b}
        elif rng.random() < 0.7:
            arrays["rpb"] = values(groups, *(2 * k - 1 for k in kernel), dtype=real)
        return f"na{rank}d_{kind}", arrays, {"kernel_size": kernel, "dilation": dilation}
    if kind == "grid_sample":
        rank, padding_mode = rng.choice((2, 2, 3)), rng.choice(("zeros", "border", "reflection"))
        size, out = ([rng.choice((1, 2, 5, 8, 16, 37)[: 8 - rank]) for _ in range(rank)] for _ in range(2))
        grid = coordinates((batch, *out, rank), *rng.choice(((-1.25, 1.25), (-3.5, 3.5))), 32)
        if padding_mode == "reflection":  # A wild point has no digits left to reflect.
            grid[~(abs(grid) < 4)] = 1
        options = {"padding_mode": padding_mode, "align_corners": rng.random() < 0.5}
        return kind, {"input": values(batch, channels, *size), "grid": grid}, options
    if kind == "softsplat":
        size, mode = (rng.randint(1, 9), rng.randint(1, 37)), rng.choice(("sum", "sum", "avg", "linear", "soft"))
        arrays = {"input": values(batch, channels, *size), "flow": coordinates((batch, 2, *size), -3, 3, 4)}
        if mode in ("linear", "soft"):  # Linear weights of both signs could cancel.
            metric = values(batch, 1, *size, dtype=rng.choice((dtype, real)))
            arrays["metric"] = abs(metric) if mode == "linear" else metric
        guard = "" if mode == "sum" else rng.choice(("", "-addeps", "-zeroeps", "-clipeps"))
        return kind, arrays, {"mode": mode + guard}
    if kind == "attention_in_levels":
        shapes = [(rng.choice((1, 2, 5, 9)), rng.choice((1, 3, 8, 13))) for _ in range(rng.randint(1, 4))]
        counts = rng.choice((None, [rng.randint(1, 6) for _ in shapes]))
        taps = (sum(counts),) if counts else (len(shapes), rng.choice((1, 3, 4)))
        shape = batch, rng.choice((1, 7, 16, 45)), groups, *taps
        arrays = {
            "value": values(batch, sum(map(math.prod, shapes)), groups, channels),
            "sampling_locations": coordinates((*shape, 2), -0.25, 1.25, 64),
            "attention_weights": values(*shape, dtype=rng.choice((dtype, real))),
        }
        return kind, arrays, {"value_spatial_shapes": shapes, "num_points_list": counts}
    if kind in ("deformable_unfold", "convolution_at_once"):
        size, kernel = (rng.randint(5, 9), rng.randint(5, 20)), rng.choice(((3, 3), (1, 2), (1, 1), (2, 3)))
        options = {key: (rng.randint(least, 2), rng.randint(least, 2)) for key, least in WINDOW.items()}
        out, taps = (
            torch.conv2d(torch.ones(1, 1, *size), torch.ones(1, 1, *kernel), **options).shape[2:],
            math.prod(kernel),
        )
        arrays = {"input": values(batch, groups * channels, *size)}
        arrays["offset"] = coordinates((batch, 2 * groups * taps, *out), -3, 3, 8)
        if rng.random() < 0.7:
            arrays["mask"] = values(batch, groups * taps, *out, dtype=rng.choice((dtype, real)))
        if kind == "deformable_unfold":
            return kind, arrays, options | {"kernel_size": kernel}
        parts = rng.choice([n for n in (1, 1, 2, 3, channels) if groups * channels % n == 0])
        arrays["weight"] = values(parts * rng.choice((1, 5, 16)), groups * channels // parts, *kernel)
        if rng.random() < 0.5:
            arrays["bias"] = values(len(arrays["weight"]))
        return kind, arrays, options

    channels = rng.choice((channels, 32, 64)) if kind == "pyramid_lookup" else channels  # a GPU then takes boxes
    rank, levels, queries = rng.choice((1, 2, 2)), rng.randint(1, 3), (rng.randint(1, 11), rng.randint(1, 19))
    size = tuple(rng.randint(2 ** (levels - 1), 21) for _ in range(rank))
    if kind == "pyramid":
        options = {"levels": levels, "rank": rank, "scaled": rng.random() < 0.5, "channels_last": rng.random() < 0.5}
        return kind, {"features": values(batch, channels, *(queries[0], *size)[-2:])}, options
    rows, length = queries[0] if rank == 1 else 1, length_of(size, levels)
    if kind == "pairs_lookup":
        arrays = {"pairs": values(batch, math.prod(queries), length, dtype=real)}
    else:
        arrays = {"a": values(batch, 1, math.prod(queries), channels, dtype=real)}
        arrays["b"] = values(batch, rows, length, channels, dtype=real)
    arrays["coords"] = coordinates((batch, rng.randint(rank, 2), *queries), -4, max(size) + 3, 4)
    return kind, arrays, {"size": size, "levels": levels, "radius": rng.choice((0, 1, 2, 4)), "dtype": dtype}


def draw_extended_attention(seed, dtype=None):
    """A call of attention with some of NATTEN's further arguments."""
    rng, generator = random.Random(f"extended {seed}"), np.random.default_rng(seed)
    function, arrays, options = draw_call(seed, "attention", dtype)
    key = arrays["key"]
    (batch, *size, key_heads, channels), wanted = key.shape, rng.sample(range(5), rng.choice((1, 1, 2, 3, 5)))

    def values(*shape, dtype=key.dtype):
        return generator.uniform(-2, 2, shape).astype(dtype)

    heads = key_heads * (rng.randint(2, 3) if 0 in wanted else 1)
    width = rng.choice([each for each in (1, 8, 24, 64) if each != channels]) if 1 in wanted else channels
    arrays |= {"query": values(batch, *size, heads, channels), "value": values(batch, *size, key_heads, width)}
    if 2 in wanted:
        arrays["rpb"] = values(heads, *(2 * k - 1 for k in options["kernel_size"]), dtype=real_type(key.dtype.name))
    if 3 in wanted:
        count = rng.choice((1, 4, 19, 70))
        arrays["additional_keys"] = values(batch, count, key_heads, channels)
        arrays["additional_values"] = values(batch, count, key_heads, width)
    return function, arrays, options | {"return_lse": 4 in wanted}


def extended_attention(seed, dtype=None):
    """The kernel of such a call, or that of its gradients."""
    function, arrays, options = draw_extended_attention(seed, dtype)
    op, operands, _ = plan(function, {name: Spec(x.shape, x.dtype.name) for name, x in arrays.items()}, options)
    known = {buffer.name: arrays[operand] for buffer, operand in zip(op.inputs, operands)}
    (leaves, results), rng, names = expected(function, arrays, options), random.Random(f"kernel {seed}"), [*known]
    results = results if op.with_lse else [results]
    if rng.random() < 0.6:
        generator = np.random.default_rng(seed)
        slopes = {f"d_{x.name}": generator.uniform(-1, 1, x.shape).astype(numpy_type(x.dtype)) for x in op.results}
        d_results = [torch.tensor(x.astype(float)).view(y.shape) for x, y in zip(slopes.values(), results)]
        results = torch.autograd.grad(results, [leaves[each] for each in operands], d_results)
        known, (op, names, _) = known | slopes, op.all_gradients
    op = op.repeatable if rng.random() < 0.3 else op
    inputs = [known[name].reshape(buffer.shape) for name, buffer in zip(names, op.inputs)]
    return Case(f"seed {seed}: {op.key}", op, inputs, torch.cat([x.detach().flatten() for x in results]).numpy())


def spoilt_attention(name, poison, dtype):
    """Attention's arrays and `d_out`, of which one has a spoilt pixel, for a window of 3. Then the result and the three
    gradients without that, but NaN wherever it may reach."""
    generator, size = np.random.default_rng(0), (9, 11)
    names = "query", "key", "value", "d_out"
    arrays = {each: generator.uniform(-1, 1, (1, *size, 1, 16)).astype(numpy_type(dtype)) for each in names}
    options = {"kernel_size": [3, 3], "stride": [1, 1], "dilation": [1, 1], "is_causal": [False, False]}
    leaves, result = expected("na2d", {each: arrays[each] for each in names[:3]}, options)
    gradients = torch.autograd.grad(result, [*leaves.values()], torch.tensor(arrays["d_out"].astype(float)))
    arrays[name][0, 4, 5] = poison
    rows, columns = np.indices(size)
    distance = np.maximum(abs(rows - 4), abs(columns - 5))[None, ..., None, None]
    reach = 0 if name in ("query", "d_out") else 1  # to the queries; their keys lie one further
    found = zip([result.detach(), *gradients], [reach, reach, reach + 1, reach + 1])
    return arrays, [np.where(distance <= far, math.nan, x.numpy()) for x, far in found]


def expected(function, arrays, options):
    """The leaves, and the oracle's result."""
    leaves = {name: torch.tensor(x.astype(np.float64), requires_grad=True) for name, x in arrays.items()}
    return leaves, getattr(oracle_moving, function)(**leaves, **options)


def _with_nan_where_lost(op, known, gradients):
    """A point at NaN reads NaN, so its own gradients are NaN. The oracle gives them 0."""
    if "positions" not in known:
        return gradients
    positions = torch.tensor(known["positions"].astype(float)).view(op.places[0].shape)
    lost = positions.isnan().any([*op.places[0].axes].index("i"), keepdim=True)
    image, *weights, slopes = gradients
    own = *(each.reshape(lost.shape) for each in weights), slopes.reshape(positions.shape)
    return [image, *(torch.where(lost, math.nan, each) for each in own)]


def draw(seed, kind=None, dtype=None):
    """One kernel: the function's own, or one of its gradients or tangents, or all its gradients."""
    if kind == "extended attention" or (kind is None and seed % 8 == 6):
        return extended_attention(seed, dtype)
    rng = random.Random(f"kernel {seed}")
    function, arrays, options = draw_call(seed, kind or (rng.choice(LAYERS) if seed % 4 == 1 else None), dtype)
    op, operands, _ = plan(function, {name: Spec(x.shape, x.dtype.name) for name, x in arrays.items()}, options)
    role, index = rng.choice(("forward", "gradient", "gradient", "tangent")), rng.randrange(len(operands))
    role = role if op.gradients else "forward"
    for_an_image = role == "gradient" and op.inputs[index].name in ("a", "b", "image", "pairs")
    if (
        not function.startswith(("na", "matrix"))
        and (role == "forward" or for_an_image or "splat" in function)
        and rng.random() < 0.3
    ):
        spoilt = arrays.get("offset", arrays[operands[-1]])
        spoilt.flat[rng.randrange(spoilt.size)] = math.nan
    (leaves, result), name = expected(function, arrays, options), op.inputs[index].name
    known = {buffer.name: arrays[operand] for buffer, operand in zip(op.inputs, operands)}
    inputs, generator = [*known.values()], np.random.default_rng(seed)
    if role == "gradient" and op.all_gradients and rng.random() < 0.5:
        known["d_out"] = generator.uniform(-1, 1, result.shape).astype(numpy_type(op.dtype))
        d_out, (op, names, _) = torch.tensor(known["d_out"].astype(float)), op.all_gradients
        gradients = torch.autograd.grad(result, [leaves[each] for each in operands], d_out)
        result = torch.cat([each.flatten() for each in _with_nan_where_lost(op, known, gradients)])
        inputs = [known[each] for each in names]
    elif role != "forward":
        known["d_out"] = generator.uniform(-1, 1, result.shape).astype(numpy_type(op.output.dtype))
        known[f"t_{name}"] = generator.uniform(-1, 1, known[name].shape).astype(known[name].dtype)
        d_out, tangent = (torch.tensor(known[key].astype(float), requires_grad=True) for key in ("d_out", f"t_{name}"))
        (result,) = torch.autograd.grad(result, leaves[operands[index]], d_out, create_graph=True)
        if role == "tangent":
            (result,) = torch.autograd.grad(result, d_out, tangent)
        op, names, _ = op.gradients[name] if role == "gradient" else op.tangent(name)
        inputs = [known[each] for each in names]
    result = result.detach().numpy().reshape(op.output.shape if len(op.results) == 1 else -1)
    inputs = [x.reshape(buffer.shape) for x, buffer in zip(inputs, op.inputs)]
    if rng.random() < 0.3 and len(op.results) == 1 and (other := rng.choice([*op.layouts] or [None])):
        pairs = zip([*inputs, result], [*op.inputs, op.output], [*other.inputs, other.output])
        *inputs, result = (x.transpose([[*own.axes].index(key) for key in new.axes]).copy() for x, own, new in pairs)
        op = other
    op, canvas = op.repeatable if rng.random() < 0.3 else op, None
    if op.name == "deformable_attention" and rng.random() < 0.4:
        op, inputs = op.replace(shapes=()), [*inputs, np.int64(op.shapes)]
    if op.name == "pairs_lookup" and op.scatters and rng.random() < 0.5:
        op, canvas = op.become("add_to_pairs"), generator.uniform(-1, 1, result.shape).astype(op.output.dtype)
        result = result + canvas
    return Case(f"seed {seed}: {op.key}", op, inputs, result, canvas)
