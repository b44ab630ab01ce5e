"""The operators whose windows move, through ONNX, JAX and TVM."""

import jax
import numpy as np
import pytest
import torch

import tvmpatch
import tvmpatch.relax
from tests.api import test_conformance_moving
from tests.api.test_moving import CALLS, expected, inputs, ours
from tests.frontends.test_jax import enable_x64
from tests.frontends.test_onnx import Calling, direct, exported, run
from tests.frontends.test_tvm import computed, from_exported_program, relax, te, tvm
from tests.support import cases_moving
from tvmpatch.core.plan import Spec, plan
from tvmpatch.ops.onnx.values import CODES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def every_name(x):
    """From one `(N, 8, H, W)`."""
    flow, heads = 3 * x[:, :2] - 1, x.permute(0, 2, 3, 1).reshape(x.shape[0], x.shape[2], x.shape[3], 2, 4)
    locations = heads.reshape(x.shape[0], -1, 2, 1, 2, 2)
    by_head = heads.permute(0, 3, 1, 2, 4)
    results = [
        tvmpatch.CorrBlock(x, x * x, 2, 1)(5 * flow),
        tvmpatch.CorrBlock1D(x, x * x, 2, 1)(5 * flow),
        tvmpatch.local_correlation_with_flow(x, x * x, flow, 1, "border", 2),
        tvmpatch.deform_conv2d(x, x[:, :6] - 0.5, torch.ones(2, 4, 3, 1), padding=(1, 0), mask=x[:, :3]),
        tvmpatch.multi_scale_deformable_attn(
            heads.reshape(x.shape[0], -1, 2, 4), [x.shape[2:]], locations, locations[..., 0]
        ),
        tvmpatch.na2d(heads, heads * heads, 1 - heads, 3, is_causal=(False, True)),
        *tvmpatch.na2d(
            heads,
            heads[..., :1, :],
            heads[..., 1:, :3],
            3,
            stride=(2, 1),
            dilation=(1, 2),
            rpb=x[0, :2, :5, :5],
            additional_keys=heads[:, 0, :3, :1],
            additional_values=heads[:, 1, :3, :1, :3],
            return_lse=True,
        ),
        tvmpatch.splat(x, flow[:, None, None], x.shape[2:]),
        tvmpatch.grid_sample(x, flow.permute(0, 2, 3, 1), padding_mode="border"),
        tvmpatch.softsplat(x, flow, x[:, :1], "soft"),
        tvmpatch.na2d_av(tvmpatch.na2d_qk(by_head, by_head, 3, 2, rpb=x[0, :2, :5, :5]), by_head, 3, 2),
    ]
    return torch.cat([each.flatten() for each in results])


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.breadth
def test_every_name_in_onnx_at_other_sizes(dynamo):
    images = [torch.rand(shape) for shape in ((2, 8, 8, 10), (3, 8, 11, 7))]
    graph = exported(Calling(every_name), images[0], dynamo, (0, 2, 3))
    for x in images:
        np.testing.assert_allclose(run(graph, x), every_name(x), 1e-4, 1e-4)


def test_every_name_in_onnx_at_one_size():
    x = torch.rand(2, 8, 8, 10)
    graph = exported(Calling(every_name), x, True, ())
    np.testing.assert_allclose(run(graph, x), every_name(x), 1e-4, 1e-4)
    types = {each.type.tensor_type.elem_type for each in graph.graph.value_info}
    types |= {each.data_type for each in graph.graph.initializer}
    assert CODES["float32"] in types and CODES["float64"] not in types


@pytest.mark.parametrize(("opset", "kind"), [(20, "DeformConv"), (18, "GridSample")])
def test_the_default_exporters_opset_decides(opset, kind):
    model, x = Calling(lambda x: tvmpatch.deform_conv2d(x, x, torch.ones(3, 2, 1, 1))), torch.rand(1, 2, 4, 5)
    graph = exported(model, x, True, opset_version=opset)
    assert {node.op_type for node in graph.graph.node} & {"DeformConv", "GridSample"} == {kind}
    np.testing.assert_allclose(run(graph, x), model(x), 1e-5, 1e-5)


def test_a_graph_does_not_grow_with_the_taps_or_the_channels():
    def nodes(channels, reach):
        def function(x):
            heads, flow = x.permute(0, 2, 3, 1)[:, :, :, None], x[:, :2]
            results = [
                tvmpatch.CorrBlock(x, x, 2, reach)(flow),
                tvmpatch.local_correlation_with_flow(x, x, flow, reach),
                tvmpatch.na2d(heads, heads, heads, 2 * reach + 1),
                tvmpatch.unfold(x, 2 * reach + 1),
            ]
            return torch.cat([each.flatten() for each in results])

        return len(exported(Calling(function), torch.rand(1, channels, 16, 16), False).graph.node)

    assert nodes(4, 4) == nodes(32, 7)


def test_every_name_compiles_whole():
    x = torch.rand(2, 8, 8, 10, requires_grad=True)
    results = [function(x) for function in (every_name, torch.compile(every_name, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in results), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(120))
def test_seeded_draws_in_onnx(seed):
    """The opsets lie on both sides of `GridSample` and `DeformConv`."""
    kinds = (
        *cases_moving.KINDS,
        *(kind for kind in cases_moving.LAYERS if kind != "matrix_product"),
    )  # a graph has MatMul
    dtype = ("float32", "float64", "float32", "float16", "float32")[seed % 5]
    function, given, options = cases_moving.draw_call(seed, kinds[seed % len(kinds)], dtype)
    if function == "grid_sample":  # It becomes a bare `GridSample`, so a wild point is the runtime's affair.
        given["grid"] = given["grid"].clip(-100, 100)
    op, operands, _ = plan(function, {name: Spec(x.shape, x.dtype.name) for name, x in given.items()}, options)
    wanted = cases_moving.expected(function, given, options)[1].detach().numpy()
    opset = (20, 16 if "splat" in function else 13, 20, 18, 20, 16, 19)[seed % 7]
    direct(cases_moving.Case(op.key, op, [given[name] for name in operands], wanted), opset)


@pytest.mark.parametrize("pad_mode", ["zeros", "replicate", "reflect"])
def test_a_point_at_nan_adds_nothing_in_onnx(pad_mode):
    model, x = (
        Calling(lambda x: tvmpatch.splat(x, 5 * x[:, None, None, :2], (5, 6), pad_mode=pad_mode)),
        torch.rand(1, 3, 5, 6),
    )
    x[0, 1, 2, 2] = torch.nan
    result = run(exported(model, x, False), x)
    np.testing.assert_allclose(result, model(x), 1e-5, 1e-6, equal_nan=False)


@pytest.mark.parametrize("name", CALLS)
def test_jax(name):
    with enable_x64(True):
        arrays = [jax.numpy.asarray(x.detach().numpy()) for x in inputs(name)]
        gradients = jax.jit(jax.grad(lambda *xs: (ours(name)(*xs) ** 2).sum(), (0, 1, 2)))(*arrays)
        for found, wanted in zip([ours(name)(*arrays), *gradients], expected(name), strict=True):
            np.testing.assert_allclose(found, wanted.detach(), 1e-9, 1e-9)


@pytest.mark.parametrize(
    ("function", "case"), test_conformance_moving.CASES[1::12], ids=[*test_conformance_moving.FILES]
)
def test_the_upstream_names_in_jax(function, case):
    given, stored = test_conformance_moving.load(function, case)
    moving = {name: jax.numpy.asarray(given[name]) for name in given if f"d_{name}" in case["grads"]}
    result, pull = jax.vjp(
        jax.jit(lambda xs: test_conformance_moving.call(function, given | xs, case["kwargs"])), moving
    )
    np.testing.assert_allclose(result, stored["y"], 2e-4, 2e-4)
    for name, gradient in pull(stored["dy"])[0].items():
        np.testing.assert_allclose(gradient, stored[f"d_{name}"], 2e-4, 2e-4)


@pytest.mark.parametrize("name", CALLS)
def test_a_definition_under_stock_tvm(name):
    arrays = [x.detach().numpy() for x in inputs(name, torch.float32)]
    computed(CALLS[name][0], [te.placeholder(x.shape) for x in arrays], arrays)


def test_relax():
    model, x = (
        Calling(lambda x: tvmpatch.na1d(x, x, tvmpatch.sample(x, 4 * x[:, None, None, :2], reduce="sum"), 3)),
        torch.rand(2, 4, 5, 6),
    )
    module = from_exported_program(torch.export.export(model, (x,)), custom_convert_map=tvmpatch.relax.convert_map())
    (result,) = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"](tvm.runtime.tensor(x.numpy()))
    np.testing.assert_array_equal(result.numpy(), model(x))
