"""Seeded whole calls of the layers around the moving windows, with their gradients, against plain PyTorch.

A layer's draws lie on both sides of each size at which it changes its method, in every type, with and without autocast.
"""

import contextlib
import random
from unittest import mock

import jax
import torch

import tvmpatch
from tests.support import oracle_layers, oracle_moving
from tvmpatch.api import convolution, flow, products
from tvmpatch.backends import BACKENDS, CPU
from tvmpatch.frontends import arrays

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
CHANNELS = 2, 3, 4, 16, 32  # a CPU runs along them from 3 on, and its scatters from 4; a GPU takes boxes from 32
POSITIONS = "coords", "flow", "sampling_locations", "offset"


def off_the_pixels(*shape, reach):
    """Exact in float32 whatever is added, and never on a pixel, where the slope would be a matter of rounding."""
    return (torch.randint(int(-64 * reach / 4), int(64 * reach), shape) + 0.5) / 64


def block(rng, name):
    batch, channels, levels = rng.choice((1, 2)), rng.choice(CHANNELS), rng.choice((1, 2, 3))
    size = rng.randint(1, 6), rng.randint(1, 20)
    other = rng.choice([(41, 50), (4, 501), *[(rng.randint(4, 9), rng.randint(4, 30))] * 3])
    other = other if name == "CorrBlock" else (size[0], other[1])
    given = {"fmap1": torch.randn(batch, channels, *size), "fmap2": torch.randn(batch, channels, *other)}
    return given | {"coords": off_the_pixels(batch, 2, *size, reach=rng.choice(other) + 4)}, {
        "num_levels": levels,
        "radius": rng.choice((0, 2)),
    }


def local_correlation(rng, name):
    batch, channels, size = rng.choice((1, 2)), rng.choice(CHANNELS), (rng.randint(2, 9), rng.randint(2, 40))
    given = {key: torch.randn(batch, channels, *size) for key in ("feature0", "feature1")}
    options = {"local_radius": 1, "padding_mode": rng.choice([*flow.GRID_SAMPLE_MODES]), "dilation": rng.choice((1, 2))}
    return given | {"flow": off_the_pixels(batch, 2, *size, reach=12)}, options


def deformable_attention(rng, name):
    sizes = [(rng.choice((1, 2, 8)), rng.choice((1, 4, 16))) for _ in range(rng.randint(1, 3))]
    batch, heads, queries = rng.choice((1, 2)), 2, rng.randint(1, 40)
    value = torch.randn(batch, sum(height * width for height, width in sizes), heads, rng.choice(CHANNELS))
    shape = batch, queries, heads, len(sizes), 3
    given = {"value": value, "sampling_locations": off_the_pixels(*shape, 2, reach=1.25)}
    return given | {"attention_weights": torch.rand(shape)}, {"value_spatial_shapes": sizes}


def deformable_convolution(rng, name):
    batch, groups, moving = (rng.choice((1, 2)) for _ in range(3))
    channels, kernel, size = 2 * rng.choice(CHANNELS), rng.choice([(3, 3), (1, 2)]), [rng.randint(5, 12) for _ in "hw"]
    options = {"stride": rng.choice((1, 2)), "padding": rng.choice((0, 2)), "dilation": rng.choice((1, 2))}
    x, weight = torch.randn(batch, channels, *size), torch.randn(6, channels // groups, *kernel)
    out, taps = torch.conv2d(x, weight, groups=groups, **options).shape[2:], moving * kernel[0] * kernel[1]
    given = {"input": x, "offset": off_the_pixels(batch, 2 * taps, *out, reach=4), "weight": weight}
    return given | {"bias": torch.randn(6), "mask": torch.rand(batch, taps, *out)}, options


def attention(rng, name):
    """A head is copied to a plane of its own if there are several, of 8 channels or more, and it fits the cache."""
    heads, channels = rng.choice((1, 2)), rng.choice((2, 4, 8))
    size = rng.randint(3, 9), rng.randint(3, 12)
    if rng.random() < 0.15:
        heads, channels, size = 2, 512, (rng.choice((16, 17)), 24)
    options = {"kernel_size": (3, 3), "stride": (1, 1), "dilation": (1, 1), "is_causal": (False, rng.random() < 0.3)}
    batch = rng.choice((1, 2))
    return {key: torch.randn(batch, *size, heads, channels) for key in ("query", "key", "value")}, options


LAYERS = {
    "CorrBlock": block,
    "CorrBlock1D": block,
    "local_correlation_with_flow": local_correlation,
    "multi_scale_deformable_attn": deformable_attention,
    "deform_conv2d": deformable_convolution,
    "na2d": attention,
}


def call(name, given, options):
    if not name.startswith("CorrBlock"):
        return getattr(tvmpatch, name)(**given, **options)
    return getattr(tvmpatch, name)(given["fmap1"], given["fmap2"], **options)(given["coords"])


def check(seed, device="cpu"):
    rng, name = random.Random(f"layers {seed}"), [*LAYERS][seed % len(LAYERS)]
    torch.manual_seed(seed)
    given, options = LAYERS[name](rng, name)
    dtype, autocast = rng.choice([torch.float32, *TOLERANCES]), rng.choice((None, None, torch.bfloat16, torch.float16))
    wide = torch.promote_types(dtype, torch.float32)
    given = {key: x.to(wide if key in POSITIONS else dtype) for key, x in given.items()}
    if rng.random() < 0.3:
        given = {key: x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for key, x in given.items()}
    first = next(iter(given))
    if autocast and dtype == torch.float32 and name != "multi_scale_deformable_attn" and rng.random() < 0.3:
        given[first] = given[first].to(autocast)  # as from a convolution; two types take the wider

    leaves = {key: x.to(torch.float64, copy=True).requires_grad_() for key, x in given.items()}
    expected = (getattr(oracle_layers, name, None) or getattr(oracle_moving, name))(**leaves, **options)
    d_out = torch.randn(expected.shape).to(dtype)
    gradients = torch.autograd.grad(expected, [*leaves.values()], d_out.double())

    def close(found, wanted, dtype, what):
        described = f"seed {seed}: {what} of {name} in {dtype}, autocast {autocast}, {options}"
        assert (found.dtype, found.shape) == (dtype, wanted.shape), described
        # A convolution in a half type also rounds its columns, and its product before the bias.
        roundings = 3 if name == "deform_conv2d" and d_out.itemsize == 2 else 1
        tolerance = roundings * max(TOLERANCES[dtype], TOLERANCES[d_out.dtype]) * (wanted.abs().max() + 1e-3)
        assert (found.double().cpu() - wanted).abs().max() <= tolerance, described

    with (
        mock.patch.object(BACKENDS[device], "lookup_costs", rng.choice(((0, 0, 0), (2**28, 1e9, 0), CPU.lookup_costs))),
        mock.patch.object(convolution, "SMALL_COLUMNS", rng.choice((0, convolution.SMALL_COLUMNS))),
        mock.patch.multiple(products, THIN=1, WORTH_A_KERNEL=rng.choice((1, products.WORTH_A_KERNEL))),
    ):
        tensors = {key: x.to(device, copy=True).requires_grad_() for key, x in given.items()}
        with torch.autocast(device, autocast) if autocast else contextlib.nullcontext():
            result = call(name, tensors, options)
        close(result, expected, dtype, "the result")
        assert result.is_contiguous()
        for key, found, wanted in zip(
            given, torch.autograd.grad(result, [*tensors.values()], d_out.to(device)), gradients
        ):
            close(found, wanted, given[key].dtype, f"the gradient for {key}")
        if given[first].dtype == dtype and device == "cpu":
            plain = {key: arrays.as_numpy(x) for key, x in given.items()}
            close(arrays.as_tensor(call(name, plain, options)), expected, dtype, "NumPy's result")
            if dtype != torch.float64 and rng.random() < 0.3:
                moved = [key for key in plain if key in POSITIONS] if rng.random() < 0.5 else plain
                mixed = plain | {key: jax.numpy.asarray(plain[key]) for key in moved}
                close(arrays.as_tensor(jax.device_get(call(name, mixed, options))), expected, dtype, "JAX's result")
