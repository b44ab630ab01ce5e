"""JAX's arrays, under its transformations."""

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.test_util import check_grads

import tvmpatch
from tests.frontends.test_torch import CALLS, SHIFTS, inputs, with_gradients
from tests.support import cases
from tvmpatch.frontends.jax.primitive import run

enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


def close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert isinstance(a, jax.Array)
        np.testing.assert_allclose(a, b.detach() if torch.is_tensor(b) else b, 1e-9, 1e-9)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.breadth
def test_transformations_in_any_nesting(name):
    function, tensors = CALLS[name][0], inputs(name)
    with enable_x64(True):
        arrays = [jnp.asarray(x.detach().numpy()) for x in tensors]
        every = tuple(range(len(arrays)))
        gradient = jax.grad(lambda *xs: jnp.square(function(*xs)).sum(), every)
        for wrap in (lambda f: f, jax.jit):
            close([wrap(function)(*arrays), *wrap(gradient)(*arrays)], with_gradients(function, tensors))
        check_grads(function, arrays, 2)
        pair, axes = [jnp.stack([arrays[0], 2 * arrays[0]], 1), *arrays[1:]], (1, *[None] * (len(arrays) - 1))
        expected = jnp.stack([gradient(scale * arrays[0], *arrays[1:])[0] for scale in (1, 2)])
        outside = jax.grad(lambda *xs: jnp.square(jax.vmap(jax.jit(function), axes)(*xs)).sum())
        close([jax.jit(jax.vmap(gradient, axes))(*pair)[0], jnp.moveaxis(outside(*pair), 1, 0)], [expected] * 2)


def test_the_l1_metric():
    with enable_x64(True):
        arrays = [jnp.asarray(x.detach().numpy()) for x in inputs("cost_volume")]
        check_grads(
            lambda a, b: tvmpatch.cost_volume(a, b, SHIFTS, kernel_size=2, metric="l1", fill=1), arrays, 1, eps=1e-7
        )


@pytest.mark.parametrize("seed", range(40))
def test_seeded_draws(seed):
    case = cases.draw(seed, style="small")
    with enable_x64(True):
        arrays = [jnp.asarray(x).reshape(buffer.shape) for x, buffer in zip(case.inputs, case.op.inputs)]
        case.check(np.asarray(run(case.op, arrays)[0]))


def test_two_networks_match_pytorch():
    def flow(xp, x, mix):
        return tvmpatch.correlation(x, xp.einsum("nchw,cd->ndhw", 1 - x * x, mix[:3, :3]), 1, 2, padding=2).clip(min=0)

    def block(xp, x, mix):
        tokens = xp.einsum("nkl,kj->njl", tvmpatch.unfold(x, 3, padding=1, stride=2), mix)
        return x + tvmpatch.fold(tokens, x.shape[2:], 3, padding=1, stride=2, reduce="mean")

    tensors = [torch.rand(shape, requires_grad=True) for shape in ((2, 3, 12, 14), (27, 27))]
    for network in (flow, block):
        step = jax.jit(jax.value_and_grad(lambda *xs, f=network: jnp.square(f(jnp, *xs)).sum(), (0, 1)))
        result, *expected = with_gradients(lambda *xs, f=network: f(torch, *xs), tensors)
        loss, gradients = step(*(x.detach().numpy() for x in tensors))
        for ours, theirs in zip((loss, *gradients), (result.square().sum(), *expected)):
            np.testing.assert_allclose(ours, theirs.detach(), 1e-4, 1e-4)


def test_without_64_bit_types():
    x = np.arange(120, dtype=np.float32).reshape(2, 2, 5, 6)
    for options in ({}, {"real_sizes": [[3, 4], [5, 6]]}):
        close(
            jax.jit(lambda x, options=options: tvmpatch.im2sequence(x, 2, **options))(x),
            tvmpatch.im2sequence(x, 2, **options),
        )
    assert tvmpatch.unfold(jnp.zeros((0, 2, 5, 6)), 2).shape == (0, 8, 20)
    with pytest.raises(TypeError, match=r"fold: .*uint64: set jax_enable_x64"):
        tvmpatch.fold(jnp.ones((1, 4, 4), jnp.uint8), (3, 3), 2)
    with pytest.raises(TypeError, match="unfold: out cannot be filled"):
        tvmpatch.unfold(jnp.asarray(x), 2, out=jnp.zeros((2, 8, 20)))
    out = np.empty((2, 8, 20), np.float32)
    assert tvmpatch.unfold(jnp.asarray(x), 2, out=out) is out and (out == tvmpatch.unfold(x, 2)).all()


@pytest.mark.breadth
def test_gradients_under_shard_map(python):
    """Each loss is compared with the same on one device. The inputs of a kernel vary alike, or only one does."""
    script = """
        import jax, numpy as np, tvmpatch
        from jax.sharding import Mesh, PartitionSpec as P
        shard_map = getattr(jax, "shard_map", None) or __import__("jax.experimental.shard_map", fromlist=[""]).shard_map
        rng, mesh = np.random.default_rng(0), Mesh(np.array(jax.devices()), ("images",))
        x = rng.random((2, 2, 4, 4), np.float32) * np.float32([1, 10]).reshape(2, 1, 1, 1)
        shared = rng.random((1, 2, 4, 4), np.float32)
        losses = [
            lambda w, x: w[0, 0, 0, 0] * tvmpatch.unfold(x, 2, stride=2),
            lambda w, x: tvmpatch.unfold(w, 2) * x.mean(),
            lambda w, x: tvmpatch.correlation(w, x, padding=1) ** 2,
            lambda w, x: tvmpatch.combine(tvmpatch.extract(x, 2) ** 2, (4, 4), reduce="mean", weights=w[0, 0, :2, :2]),
            lambda w, x: tvmpatch.sample(x, 3 * w[None, None]),
            lambda w, x: tvmpatch.na1d(x, w, w * w, 2),
        ]
        for loss in losses:
            mean = lambda w, x: jax.lax.pmean(loss(w, x).mean(), "images")
            specs = {"mesh": mesh, "in_specs": (P(), P("images"))}
            expected = jax.grad(lambda w, x: (loss(w, x[:1]).mean() + loss(w, x[1:]).mean()) / 2, (0, 1))(shared, x)
            ways = [jax.grad(shard_map(mean, out_specs=P(), **specs), (0, 1))]
            if hasattr(jax, "shard_map"):  # before that, no gradient inside was summed over the mesh
                ways += [shard_map(jax.grad(mean, (0, 1)), out_specs=(P(), P("images")), **specs)]
            for gradients in (*ways, jax.jit(ways[-1])):
                for found, wanted in zip(gradients(shared, x), expected):
                    np.testing.assert_allclose(found, wanted, 1e-4, 1e-5)
        if hasattr(jax.sharding, "reshard"):  # with explicit sharding instead
            gradient = jax.grad(lambda x: (tvmpatch.correlation(x, x, padding=1) ** 2).sum())
            expected, explicit = gradient(x), jax.make_mesh((2,), ("images",), (jax.sharding.AxisType.Explicit,))
            with jax.set_mesh(explicit):
                np.testing.assert_allclose(gradient(jax.device_put(x, P("images"))), expected, 1e-5)
    """
    python(script, XLA_FLAGS="--xla_force_host_platform_device_count=2")


def test_large_integers_are_not_wrapped_round():
    with pytest.raises(TypeError, match="b holds integers that need int64"):
        tvmpatch.cost_volume(jnp.ones((1, 1, 3), jnp.int32), np.full((1, 1, 3), 2**40), range(1))
