"""The layers around the moving windows: their types, their copies, and PyTorch's tracers."""

import io

import draws_layers
import jax
import numpy as np
import onnx
import oracle_layers
import pytest
import torch
from test_onnx import needs_the_new_exporter, run

import tvmpatch
from tvmpatch.torch import DeformConv2d

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
BLOCKS = [tvmpatch.CorrBlock, tvmpatch.CorrBlock1D]


@pytest.mark.parametrize("seed", range(30))
def test_whole_calls(seed):
    draws_layers.check(seed)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("most", [0, 2**28])
@pytest.mark.parametrize("library", [torch.asarray, np.asarray])
def test_a_block_keeps_its_own_features(block, most, library, monkeypatch):
    monkeypatch.setattr("tvmpatch.api.blocks.ON_CPU", (most, 1e9, 0))
    a, b = (library(x.permute(0, 3, 1, 2)) for x in torch.rand(2, 1, 9, 12, 4))
    coords, built = library(9 * torch.rand(1, 2, 9, 12)), block(a, b, 2, 2)
    before = built(coords)
    a[...], b[...] = 0, 0
    assert (built(coords) == before).all()


@pytest.mark.parametrize(("block", "height"), [(BLOCKS[0], 40), (BLOCKS[0], 41), (BLOCKS[1], 40)])
def test_a_block_has_its_features_precision_under_autocast_and_with_jaxs_coords(block, height):
    (a, b), coords = torch.randn(2, 1, 4, height, 50), 40 * torch.rand(1, 2, height, 50)
    expected = getattr(oracle_layers, block.__name__)(a.double(), b.double(), coords.double(), 2, 2).float()
    with torch.autocast("cpu"):
        torch.testing.assert_close(block(a, b, 2, 2)(coords), expected)
        assert block(a.bfloat16(), b, 2, 2)(coords).dtype == torch.float32
    np.testing.assert_allclose(block(a.numpy(), b.numpy(), 2, 2)(jax.numpy.asarray(coords.numpy())), expected, 0, 1e-5)


def test_large_costs_stay_finite_in_float16():
    features, coords = torch.full((1, 16, 8, 16), 100, dtype=torch.float16), torch.zeros(1, 2, 8, 16)
    results = [block(features, features, 4, 0)(coords) for block in BLOCKS]
    results.append(tvmpatch.local_correlation_with_flow(features, features, coords, 0))
    assert all(each.dtype == torch.float16 and (each == 40_000).all() for each in results)


def test_a_convolution_under_autocast_does_not_overflow():
    layer, x = DeformConv2d(4, 2, 1), 1e6 * torch.rand(1, 4, 5, 5)
    with torch.autocast("cpu", torch.float16):
        result = layer(x, torch.zeros(1, 2, 5, 5, dtype=torch.float16))
    torch.testing.assert_close(result, torch.conv2d(x, layer.weight, layer.bias), rtol=1e-5, atol=1)


def test_resetting_a_subclass_leaves_its_own_parameters():
    layer = DeformConv2d(4, 2, 3)
    layer.gain, before = torch.nn.Parameter(torch.ones(2)), [layer.weight.clone(), layer.bias.clone()]
    layer.reset_parameters()
    assert layer.gain.tolist() == [1, 1] and not any(map(torch.equal, before, (layer.weight, layer.bias)))


def test_a_flow_may_be_a_number():
    a, b = torch.rand(2, 1, 4, 6, 7)
    expected = oracle_layers.local_correlation_with_flow(a, b, torch.zeros(1, 2, 6, 7), 4, "reflection")
    torch.testing.assert_close(tvmpatch.local_correlation_with_flow(a, b, 0.0, 4, "reflection"), expected)


class Attending(torch.nn.Module):
    def forward(self, value, shapes, locations, weights):
        return tvmpatch.multi_scale_deformable_attn(value, shapes, locations, weights)


def to_onnx(model, inputs, dynamo):
    if dynamo:
        needs_the_new_exporter()
        graph = torch.onnx.export(model, inputs, dynamo=True, verbose=False).model_proto
    else:
        torch.onnx.export(model, inputs, file := io.BytesIO(), dynamo=False)
        graph = onnx.load_from_string(file.getvalue())
    return lambda *inputs: torch.from_numpy(run(graph, *inputs))


def exported(model, inputs):
    if torch.__version__ < "2.8":
        pytest.skip("this PyTorch cannot export sizes that data gives")
    return torch.export.export(model, inputs).module()


TRACERS = {
    "trace": torch.jit.trace,
    "export": exported,
    "compile": lambda model, inputs: torch.compile(model, backend="aot_eager"),
    "ONNX by tracing": lambda *arguments: to_onnx(*arguments, dynamo=False),
    "ONNX": lambda *arguments: to_onnx(*arguments, dynamo=True),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_reads_the_levels_shapes_in_each_run(tracer):
    value, locations, weights = torch.rand(2, 204, 2, 4), torch.rand(2, 5, 2, 2, 3, 2), torch.rand(2, 5, 2, 2, 3)
    first, *others = ([[12, 16], [3, 4]], [[16, 12], [4, 3]], [[1, 12], [8, 24]])
    graph = TRACERS[tracer](Attending(), (value, torch.tensor(first), locations, weights))
    for shapes in (first, *others):
        expected = oracle_layers.multi_scale_deformable_attn(value, locations, weights, shapes)
        torch.testing.assert_close(graph(value, torch.tensor(shapes), locations, weights), expected)
    with pytest.raises(Exception, match=r"(?i)reshape|add up|assertion"):
        graph(value, torch.tensor([[12, 16], [3, 3]]), locations, weights)


def every_layer(x, weight):
    value = x.flatten(2).mT.unflatten(2, (2, 4))
    locations = value.unflatten(3, (1, 2, 2))
    return [
        tvmpatch.CorrBlock(x, x * x, 2, 1)(9 * x[:, :2]),
        tvmpatch.CorrBlock1D(x, x * x, num_levels=2)(9 * x[:, :2]),
        tvmpatch.local_correlation_with_flow(x, x * x, 0.0, 1),
        tvmpatch.deform_conv2d(x, x[:, :6], weight, padding=(1, 0)),
        tvmpatch.multi_scale_deformable_attn(value, [x.shape[2:]], locations, locations[..., 0]),
    ]


def test_every_layer_compiles_whole_with_dynamic_shapes_and_passes_through_fx():
    torch.compiler.reset()
    compiled = torch.compile(every_layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for graph in (compiled, torch.fx.symbolic_trace(every_layer)):
        for shape in ((2, 8, 9, 10), (3, 8, 12, 17)):
            x, weight = torch.rand(shape), torch.rand(4, 8, 3, 1)
            torch.testing.assert_close(graph(x, weight), every_layer(x, weight), rtol=1e-5, atol=1e-5)


def test_fx_on_the_module():
    layer, inputs = DeformConv2d(4, 2, 1), (torch.rand(1, 4, 5, 5), torch.rand(1, 2, 5, 5), torch.rand(1, 1, 5, 5))
    torch.testing.assert_close(torch.fx.symbolic_trace(layer)(*inputs), layer(*inputs))
