"""The layers around the moving windows: their types, their copies, and PyTorch's tracers."""

import contextlib
import functools
import io

import jax
import numpy as np
import onnx
import pytest
import torch

import tvmpatch
from tests.frontends.test_onnx import needs_the_new_exporter, run
from tests.support import cases, draws_layers, oracle_layers, oracle_moving
from tvmpatch import compiler, jit
from tvmpatch.api import deformable
from tvmpatch.backends import CPU
from tvmpatch.backends.cpu import processors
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
    monkeypatch.setattr(CPU, "lookup_costs", (most, 1e9, 0))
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


def test_a_convolution_in_pieces_of_one_half_type_under_autocast_to_the_other(monkeypatch):
    x, offset, weight = (torch.rand(shape).half() for shape in ((3, 8, 9, 9), (3, 18, 7, 7), (2, 8, 3, 3)))
    whole = tvmpatch.deform_conv2d(x, offset, weight.requires_grad_())
    monkeypatch.setattr("tvmpatch.api.convolution.SMALL_COLUMNS", 0)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(tvmpatch.deform_conv2d(x, offset, weight), whole)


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


@contextlib.contextmanager
def kernels_run():
    jit.observers.append((ran := []).append)
    try:
        yield ran
    finally:
        jit.observers.pop()


def attention_inputs(*taps):
    shape = 2, 5, 2, *taps
    return torch.rand(2, 204, 2, 4), torch.rand(*shape, 2), torch.rand(shape)


def test_each_level_may_have_its_own_number_of_points():
    (value, locations, weights), shapes = attention_inputs(7), [[12, 16], [3, 4]]
    expected = oracle_moving.attention_in_levels(value, locations, weights, shapes, [5, 2])
    with kernels_run() as ran:
        found = tvmpatch.multi_scale_deformable_attn(value, shapes, locations, weights, [5, 2])
    torch.testing.assert_close(found, expected)
    assert len(ran) == 1
    with pytest.raises(ValueError, match=r"sampling_locations must have the shape \(2, 5, 2, 6, 2\)"):
        tvmpatch.multi_scale_deformable_attn(value, shapes, locations, weights, [4, 2])


@pytest.mark.parametrize(
    "wrong",
    [
        [[12, 16], [3, 3]],
        [[12, 16], [300, 400]],
        [[-12, -16], [3, 4]],
        [[2**40, 1], [3, 4]],
        [[12 + 2**32, 16], [3, 4]],
    ],
)
def test_a_table_of_wrong_shapes_gives_nan(wrong):
    """This is how a GPU takes its shapes, with no wait."""
    given, right = attention_inputs(2, 3), [[12, 16], [3, 4]]
    found = deformable.attention_by_table(*given, torch.tensor(right), None)
    torch.testing.assert_close(found, oracle_layers.multi_scale_deformable_attn(*given, right))
    assert deformable.attention_by_table(*given, torch.tensor(wrong), None).isnan().all()


def test_the_layers_fill_out():
    x, weight, (value, *others) = torch.rand(2, 8, 9, 10), torch.rand(4, 8, 3, 1), attention_inputs(2, 3)
    calls = [
        functools.partial(tvmpatch.CorrBlock(x, x, 2, 1), 9 * x[:, :2]),
        functools.partial(tvmpatch.CorrBlock1D(x, x, 2, 1), 9 * x[:, :1]),
        functools.partial(tvmpatch.multi_scale_deformable_attn, value, [[12, 16], [3, 4]], *others),
        functools.partial(tvmpatch.deform_conv2d, x, x[:, :6], weight, padding=(1, 0)),
        functools.partial(tvmpatch.deform_conv2d, x, x[:, :6], weight.clone().requires_grad_(), padding=(1, 0)),
    ]
    for call in calls:
        out = torch.empty_like(expected := call())
        assert call(out=out) is out and torch.equal(out, expected)
        with pytest.raises(ValueError, match="out must have the shape"):
            call(out=out[1:].detach())


@pytest.mark.parametrize("block", BLOCKS)
def test_a_blocks_lookups_add_into_one_gradient(block, monkeypatch):
    monkeypatch.setattr(CPU, "lookup_costs", (2**28, 1e9, 0))
    features = [torch.rand(1, 3, 5, 6, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    coords, oracle = 6 * torch.rand(4, 1, 2, 5, 6, dtype=torch.float64), getattr(oracle_layers, block.__name__)
    ours, theirs = [*map(block(*features, 2, 1), coords)], [oracle(*features, each, 2, 1) for each in coords]
    for used in ([0, 1, 2, 3], [1], [0, 2], [0, 1, 2, 3]):  # no pass leaves anything behind for the next
        with kernels_run() as ran:
            found, expected = (
                torch.autograd.grad(sum(costs[i].square().sum() for i in used), features, retain_graph=True)
                for costs in (ours, theirs)
            )
        torch.testing.assert_close(found, expected)
        assert [op.name for op in ran] == ["pairs_lookup", *["add_to_pairs"] * (len(used) - 1), "pyramid"]
    assert torch.autograd.gradgradcheck(lambda *x: (*map(block(*x, 2, 1), coords[:2]),), features, fast_mode=True)
    assert torch.autograd.gradcheck(
        lambda *x: (*map(block(*x, 2, 1), coords[:2]),), features, fast_mode=True, check_batched_grad=True
    )


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.breadth
def test_a_convolution_in_pieces_whose_offsets_come_from_its_input(batch, monkeypatch):
    def layer(x, weight):
        offset = torch.cat([x, x[:, :2]], 1)[..., ::2, :]
        return tvmpatch.deform_conv2d(x, offset, weight, stride=(2, 1), padding=1, mask=x[:, :9, ::2])

    inputs = [
        torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((batch, 16, 21, 5), (2, 8, 3, 3))
    ]
    whole = layer(*inputs)
    monkeypatch.setattr("tvmpatch.api.convolution.SMALL_COLUMNS", 0)
    with kernels_run() as ran:
        pieces = layer(*inputs)
    assert len(ran) > 1
    torch.testing.assert_close(*([x, *torch.autograd.grad(x.square().sum(), inputs)] for x in (pieces, whole)))
    assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True)


@pytest.mark.parametrize("shapes", ["(1, 64, 400, 400), (64, 64, 3, 3)", "(32, 512, 3, 3), (2048, 512, 3, 3)"])
@pytest.mark.breadth
def test_a_convolutions_training_needs_at_most_four_times_its_arrays(shapes, python):
    script = f"""
        import re, torch, tvmpatch
        kib = lambda key: int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
        x, weight = (torch.rand(shape, requires_grad=True) for shape in ({shapes}))
        offset = torch.rand(len(x), 18, *x.shape[2:], requires_grad=True)
        tvmpatch.api.convolution.SMALL_COLUMNS = 0
        tvmpatch.deform_conv2d(x[:1, :, :3, :3], offset[:1, :, :3, :3], weight, padding=1).sum().backward()
        weight.grad, before = None, kib("VmRSS")
        (y := tvmpatch.deform_conv2d(x, offset, weight, padding=1)).backward(y)
        print((kib("VmHWM") - before) * 1024 / sum(each.nbytes for each in (x, offset, weight, y)))
    """
    assert float(python(script, MALLOC_MMAP_THRESHOLD_=65536)) < 4


def test_a_few_points_do_not_copy_a_large_image():
    image, positions = np.ones((1, 32, 1000, 1000), "f"), np.ones((1, 1, 1, 2, 200), "f")
    few, many = (cases.planned("sample", {}, image=image, positions=x) for x in (positions, positions.repeat(999, 4)))
    kernels = [kernel for op in (few, many) for kernel in (op.exact, op.generalised([few.exact, many.exact]))]
    found = [compiler.decide(kernel, processors.host(), {})["algorithm"] for kernel in kernels]
    assert found == ["pixel_pairs", "pixel_pairs", "rows", "rows"]


def test_workload_files_and_bundles_name_the_layers(tmp_path):
    x, weight, (value, *others) = torch.rand(2, 8, 9, 10), torch.rand(4, 4, 3, 1), attention_inputs(2, 3)
    window, shapes, coords = {"kernel_size": [3, 1], "padding": [1, 0]}, [[12, 16], [3, 4]], 9 * x[:, :2]
    attend = {"shape": [None, 204, 2, 4], "value_spatial_shapes": shapes, "queries": 5, "points": 3}
    listed = [
        {"name": "attend", "op": "multi_scale_deformable_attn", **attend},
        {
            "name": "convolve",
            "op": "deform_conv2d",
            "shape": [None, 8, None, None],
            "out_channels": 4,
            "groups": 2,
            **window,
        },
        {"name": "columns", "op": "deformable_unfold", "shape": x.shape, **window},
        {"name": "raft", "op": "CorrBlock", "shape": x.shape, "num_levels": 2, "radius": 1},
    ]
    kernels = tvmpatch.load(tvmpatch.export(listed, tmp_path / "layers", "cpu"))
    features = kernels["raft_queries"](x), kernels["raft_pyramid"](x)
    pairs = [
        (kernels["attend"](value, *others), tvmpatch.multi_scale_deformable_attn(value, shapes, *others)),
        (kernels["convolve"](x, x[:, :6], weight), tvmpatch.deform_conv2d(x, x[:, :6], weight, padding=(1, 0))),
        (kernels["columns"](x, 0 * x[:, :6]), tvmpatch.unfold(x, (3, 1), padding=(1, 0))),
        (
            kernels["raft_costs"](*features, coords),
            tvmpatch.CorrBlock(x, x, 2, 1)(coords),
        ),
    ]
    for found, expected in pairs:
        torch.testing.assert_close(found, expected)


def test_the_benchmark_of_layers(cli, monkeypatch):
    from tvmpatch.bench import layers

    small = {
        "raft": lambda: layers.layers.raft(2, (8, 9), 2),
        "stereo": lambda: layers.layers.raft_stereo(2, (2, 9), 2),
        "attention": lambda: layers.layers.deformable_attention(2, [(4, 5), (2, 3)]),
        "convolution": lambda: layers.layers.deformable_convolution(2, 8, (5, 6), 2),
        "warp": lambda: layers.layers.warp(2, 2, (4, 5, 6)),
    }
    monkeypatch.setitem(layers.ROWS, "cpu", small)
    printed = cli("bench", "--layers", "--rounds", 1)
    assert all(name in printed.partition("milliseconds")[2] for name in small) and "in training" in printed
    assert "no layer is named 'other'" in cli("bench", "--layers", "--only", "other", fails=True)
