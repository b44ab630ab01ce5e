"""Neighbourhood attention with all of NATTEN's arguments, on every front end, and its modules."""

import math

import jax
import numpy as np
import pytest
import torch

import tvmpatch
import tvmpatch.relax
import tvmpatch.te
import tvmpatch.torch
from tests.frontends.test_jax import enable_x64
from tests.frontends.test_onnx import Calling
from tests.frontends.test_tvm import from_exported_program, relax, te, tvm
from tests.support import cases, cases_moving, emulator, harness, oracle_moving
from tvmpatch import jit
from tvmpatch.backends.cpu import processors
from tvmpatch.workloads import entries

WINDOW = {"kernel_size": (3, 2), "stride": (2, 1), "dilation": (1, 2), "is_causal": (False, True), "return_lse": True}
SHAPES = {
    "query": (2, 5, 6, 4, 8),
    "key": (2, 5, 6, 2, 8),
    "value": (2, 5, 6, 2, 3),
    "rpb": (4, 5, 3),
    "additional_keys": (2, 3, 2, 8),
    "additional_values": (2, 3, 2, 3),
}
ENTRY = {"op": "na2d", "shape": [2, 5, 6, 4, 8], "dtype": "float64", **WINDOW}
ENTRY |= {"biased": True, "key_heads": 2, "value_channels": 3, "additional": 3}
ARRAYS = [np.random.default_rng(0).uniform(-2, 2, shape) for shape in SHAPES.values()]


def attend(*arrays, library=tvmpatch):
    return library.na2d(**dict(zip(SHAPES, arrays)), **WINDOW)


def loss(mixed, lse):
    return (mixed**2).sum() + (lse**2).sum()


def with_gradients(function):
    leaves = [torch.tensor(x, requires_grad=True) for x in ARRAYS]
    results = function(*leaves)
    return [x.detach() for x in (*results, *torch.autograd.grad(loss(*results), leaves))]


EXPECTED = with_gradients(lambda *arrays: attend(*arrays, library=oracle_moving))


@pytest.mark.parametrize("seed", range(6))
def test_seeded_calls_with_gradients(seed):
    function, arrays, options = cases_moving.draw_extended_attention(seed, "float64")
    leaves, expected = cases_moving.expected(function, arrays, options)
    found = []
    for results in (getattr(tvmpatch, function)(**leaves, **options), expected):
        results = results if options["return_lse"] else [results]
        found.append([*results, *torch.autograd.grad(sum(x.square().sum() for x in results), [*leaves.values()])])
    torch.testing.assert_close(*found)


def test_warm_compiled_traced_and_mapped():
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=True)
    with pytest.warns(DeprecationWarning):
        traced = torch.jit.trace(lambda *arrays: attend(*arrays), [*map(torch.tensor, ARRAYS)], check_trace=False)
    for function in (attend, attend, compiled, traced):
        torch.testing.assert_close(with_gradients(function), EXPECTED)
    query, key, value, rpb, *others = map(torch.tensor, ARRAYS)
    mapped, _ = torch.vmap(lambda x: attend(query, key, value, x, *others))(torch.stack([2 * rpb, rpb]))
    torch.testing.assert_close(mapped[1], EXPECTED[0])
    with pytest.raises(NotImplementedError, match="only first derivatives, in reverse mode"):
        torch.func.jvp(lambda x: attend(query, key, x, rpb, *others), (value,), (value,))


def test_numpy_with_out():
    out = tuple(np.empty(x.shape) for x in EXPECTED[:2])
    for _ in range(2):
        assert tvmpatch.na2d(**dict(zip(SHAPES, ARRAYS)), **WINDOW, out=out) is out
        torch.testing.assert_close([*map(torch.tensor, out)], EXPECTED[:2])


def test_jax():
    with enable_x64():
        arrays = [*map(jax.numpy.asarray, ARRAYS)]
        gradients = jax.jit(jax.grad(lambda *each: loss(*attend(*each)), range(6)))(*arrays)
        torch.testing.assert_close([torch.tensor(np.array(x)) for x in (*attend(*arrays), *gradients)], EXPECTED)


def test_te_and_relax():
    given = [te.placeholder(x.shape, "float64") for x in ARRAYS]
    function = tvm.compile(te.create_prim_func([*given, *attend(*given, library=tvmpatch.te)]), "llvm")
    arrays = [*map(tvm.runtime.tensor, ARRAYS)]
    results = [tvm.runtime.tensor(np.empty(x.shape)) for x in EXPECTED[:2]]
    function(*arrays, *results)
    program = torch.export.export(Calling(lambda arrays: attend(*arrays)), ([*map(torch.tensor, ARRAYS)],))
    module = from_exported_program(program, custom_convert_map=tvmpatch.relax.convert_map())
    for found in (results, relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"](*arrays)):
        torch.testing.assert_close([torch.tensor(x.numpy()) for x in found], EXPECTED[:2])


def test_a_bundle_of_any_size(tmp_path):
    entry = ENTRY | {"shape": [None, None, None, 4, 8]}
    kernels = tvmpatch.load(tvmpatch.export([entry | {"name": "attend"}], tmp_path / "attention"))
    results = kernels["attend"](*ARRAYS)
    torch.testing.assert_close([*map(torch.tensor, results)], EXPECTED[:2])


def test_a_recorded_call_names_its_arguments(python, tmp_path):
    script = f"""
        import torch, tvmpatch
        arrays = {{name: torch.rand(shape).double().requires_grad_() for name, shape in {SHAPES}.items()}}
        tvmpatch.na2d(**arrays, **{WINDOW})[0].sum().backward()
    """
    python(script, TVMPATCH_RECORD="calls.json")
    forward, backward = entries.read(tmp_path / "calls.json")
    assert forward.op == entries.parse(ENTRY | {"name": "attend"}).op and forward.fields["op"] == "na2d"
    assert backward.op == forward.op.all_gradients.op


def test_a_compiled_backward_pass_is_one_kernel():
    compiled = torch.compile(lambda *arrays: tvmpatch.na1d(*arrays, 3), backend="aot_eager")
    result, ran = compiled(*torch.rand(3, 1, 9, 2, 4, requires_grad=True)), []
    jit.observers.append(ran.append)
    try:
        result.sum().backward()
    finally:
        jit.observers.pop()
    assert [op.name for op in ran] == ["attention_gradients"]


@pytest.mark.parametrize("spoilt", ["query", "key", "value", "d_out"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_nan_reaches_only_the_windows_that_hold_it(spoilt, poison):
    arrays, expected = cases_moving.spoilt_attention(spoilt, poison, "float32")
    *leaves, d_out = (torch.tensor(x, requires_grad=True) for x in arrays.values())
    result = tvmpatch.na2d(*leaves, 3)
    for own, clean in zip([result, *torch.autograd.grad(result, leaves, d_out)], expected):
        np.testing.assert_allclose(own.detach()[np.isfinite(clean)], clean[np.isfinite(clean)], 1e-4, 1e-4)
    assert not torch.autograd.grad(tvmpatch.na2d(*leaves, 3), leaves[0], d_out)[0].isfinite().all()


def test_no_additional_keys_and_no_images():
    x, none = torch.rand(2, 5, 2, 4), torch.rand(2, 0, 2, 4)
    assert torch.equal(
        tvmpatch.na1d(x, x, x, 3, additional_keys=none, additional_values=none), tvmpatch.na1d(x, x, x, 3)
    )
    rpb = torch.rand(2, 5, requires_grad=True)
    tvmpatch.na1d(x[:0], x[:0], x[:0], 3, rpb=rpb).sum().backward()
    assert torch.equal(rpb.grad, torch.zeros(2, 5))


X = np.ones((1, 6, 4, 8), np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": X[:, :, :3], "value": X[:, :, :3]}, "the 3 heads of the key must divide the 4 of the query"),
        ({"key": X[..., :4]}, r"key must have the shape \(1, 6, 4, 8\)"),
        ({"value": X[:, :, :2]}, r"value must have the shape \(1, 6, 4, 8\)"),
        ({"rpb": np.ones((4, 3))}, r"rpb must have the shape \(4, 5\)"),
        ({"additional_keys": X}, "must both be arrays, or both None"),
        (
            {"additional_keys": X, "additional_values": X[:, :2]},
            r"additional_values must have the shape \(1, 6, 4, 8\)",
        ),
        ({"return_lse": "yes"}, "return_lse"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tvmpatch.na1d(**{"query": X, "key": X, "value": X, "kernel_size": 3} | arguments)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_modules(rank):
    kind = getattr(tvmpatch.torch, f"NeighborhoodAttention{rank}D")
    module = kind(dim=12, num_heads=3, kernel_size=3, rel_pos_bias=True, attn_drop=1e-12).double()
    shapes = {name: tuple(x.shape) for name, x in module.state_dict().items()}
    assert shapes.pop("rpb") == (3, *[5] * rank)
    assert shapes == {"qkv.weight": (36, 12), "qkv.bias": (36,), "proj.weight": (12, 12), "proj.bias": (12,)}
    x = torch.rand(2, *[4] * rank, 12, dtype=torch.float64)
    heads = module.qkv(x).view(*x.shape[:-1], 3, 3, 4).unbind(-3)
    mixed = oracle_moving.attention(*heads, *([each] * rank for each in (3, 1, 1, False)), rpb=module.rpb)
    for is_training in (True, False):  # with dropout, the two steps run apart
        torch.testing.assert_close(module.train(is_training)(x), module.proj(mixed.flatten(-2)))
    assert "rpb" not in kind(12, 3, 3, stride=2).state_dict()
    with pytest.raises(ValueError, match="attn_drop"):
        kind(12, 3, 3, stride=2, attn_drop=0.1)


@pytest.mark.parametrize("ordered", [False, True])
def test_more_images_than_tables_for_the_bias(ordered, tmp_path, needs):
    needs("g++")
    *arrays, d_out = np.random.default_rng(0).uniform(-1, 1, (4, 5, 3, 70, 2))
    arrays = dict(zip(("value", "query", "key"), arrays)) | {"rpb": np.ones((70, 3))}
    options = {"kernel_size": [2], "stride": [1], "dilation": [1], "is_causal": [False]}
    leaves, result = cases_moving.expected("na1d", arrays, options)
    expected = torch.cat([x.ravel() for x in torch.autograd.grad(result, [*leaves.values()], torch.tensor(d_out))])
    op = cases.planned("na1d", options, **arrays).all_gradients.op.replace(ordered=ordered)
    case = cases.Case(op.key, op, [d_out, *arrays.values()], expected.numpy())
    harness.run_on_cpu(case, op.exact, processors.host(), {"in_turn": int(ordered)}, tmp_path)
    case.check(emulator.run(emulator.build(op.exact, {}, tmp_path), op, op.exact, case.inputs))
