"""Exported graphs hold only standard operators, and match in ONNX Runtime."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import tvmpatch
from tests.support import cases, models
from tvmpatch.core.plan import Spec
from tvmpatch.ops.onnx.values import CODES, expressed

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
SHIFTS = [range(-1, 2), range(2, -1, -2)]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def needs_the_new_exporter():
    if torch.__version__ < "2.8":
        pytest.skip("this PyTorch's dynamo=True cannot take our operators")


def exported(model, x, dynamo, free=(), **options):
    if dynamo:
        needs_the_new_exporter()
        shapes = (dict.fromkeys(free, torch.export.Dim.DYNAMIC),) if free else None
        return torch.onnx.export(model, (x,), dynamo=True, dynamic_shapes=shapes, verbose=False, **options).model_proto
    axes = {"x": {i: f"size{i}" for i in free}}
    torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False, input_names=["x"], dynamic_axes=axes, **options)
    return onnx.load_from_string(file.getvalue())


def run(graph, *inputs):
    assert {node.domain for node in graph.graph.node} == {""} and not graph.functions
    onnx.checker.check_model(graph)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    return session.run(None, {each.name: np.asarray(x) for each, x in zip(session.get_inputs(), inputs)})[0]


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("kind", models.MODELS)
def test_a_model_of_any_batch_and_size(kind, dynamo):
    model, *inputs = models.build(kind)
    graph = exported(model, inputs[0], dynamo, (0, 2, 3))
    for x in inputs:
        np.testing.assert_allclose(run(graph, x), model(x).detach(), 1e-4, 1e-5)


def test_a_program_that_was_exported_before():
    needs_the_new_exporter()
    model, x, _ = models.build(models.Block)
    graph = torch.onnx.export(torch.export.export(model, (x,)), dynamo=True, verbose=False).model_proto
    np.testing.assert_allclose(run(graph, x), model(x).detach(), 1e-4, 1e-5)


def every_kind(x):
    patches = tvmpatch.extract(x, (2, 3), 2, "same", pad_mode="reflect", order="nock")
    costs = tvmpatch.cost_volume(x, x * x, SHIFTS, fill=0.1, groups=2, normalize=True)
    results = [
        tvmpatch.combine(patches, x.shape[2:], 2, "same", pad_mode="circular", order="nock", weights="hann"),
        tvmpatch.combine(patches, x.shape[2:], 2, "same", order="nock", reduce="mean", weights=[[1, 2, 3], [4, 5, 6]]),
        tvmpatch.extract(x, 6, 5, "cover", pad_value=1 / 3),
        tvmpatch.aggregate(costs, x, SHIFTS),
        tvmpatch.correlation(x, x * x, 3, 1, 2, padding=2, is_multiply=False),
        *tvmpatch.im2sequence(x, 2),
    ]
    return torch.cat([each.flatten().double() for each in results])


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.breadth
def test_every_kind_of_call_at_other_sizes(dynamo):
    inputs = [torch.rand(shape, dtype=torch.float64) for shape in ((2, 4, 8, 9), (1, 4, 13, 4))]
    graph = exported(Calling(every_kind), inputs[0], dynamo, (0, 2, 3))
    for x in inputs:
        np.testing.assert_allclose(run(graph, x), every_kind(x), 1e-12, 1e-12)


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.breadth
def test_padding_that_depends_on_a_dynamic_size(dynamo):
    def function(x):
        windows = [(3, 2, "cover"), (2, 3, "cover"), (4, 4, "cover"), (3, 1, "cover"), (2, 3, "same"), (3, 2, "same")]
        cut = [tvmpatch.extract(x, *window) for window in windows]
        joined = [tvmpatch.combine(each, x.shape[2:], *window[1:]) for each, window in zip(cut, windows)]
        return torch.cat([each.flatten() for each in (*cut, *joined)])

    graph = exported(Calling(function), torch.rand(2, 3, 12, 13), dynamo, (0, 2, 3))
    for x in (torch.rand(1, 3, 2, 14), torch.rand(3, 3, 7, 4)):
        np.testing.assert_allclose(run(graph, x), function(x), 1e-6)


@pytest.mark.skipif(torch.__version__ >= "2.8", reason="this PyTorch's dynamo=True takes our operators")
def test_an_older_pytorchs_new_exporter_is_refused_by_name():
    with pytest.raises(Exception, match=r"dynamo=True needs PyTorch 2\.8|No ONNX function found.*tvmpatch.extract"):
        torch.onnx.export(Calling(lambda x: tvmpatch.unfold(x, 2)), (torch.ones(1, 1, 3, 3),), dynamo=True)


@pytest.mark.parametrize("dynamo", [True, False])
def test_fixed_real_sizes(dynamo):
    model, x = Calling(lambda x: tvmpatch.im2sequence(x, 2, real_sizes=[[3, 4], [5, 6]])[0]), torch.rand(2, 3, 5, 6)
    np.testing.assert_array_equal(run(exported(model, x, dynamo), x), model(x))


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_graph_does_not_grow_with_the_image(dynamo):
    def function(x):
        patches = tvmpatch.unfold(x, 3, padding=1, pad_mode="reflect")
        return tvmpatch.cost_volume(x, tvmpatch.fold(patches, x.shape[2:], 3, padding=1, reduce="mean"), SHIFTS, fill=1)

    small, large = (exported(Calling(function), torch.rand(1, 2, n, n), dynamo).ByteSize() for n in (20, 400))
    assert large < 1.1 * small


@pytest.mark.parametrize("dynamo", [True, False])
def test_what_it_cannot_hold_is_named(dynamo):
    model = Calling(lambda x: tvmpatch.fold(x, (3, 3), 2, reduce="mean"))
    with pytest.raises(Exception, match="fold: ONNX cannot hold reduce='mean' of int64"):
        exported(model, torch.ones(1, 4, 4, dtype=torch.int64), dynamo)


class Direct:
    """Builds a graph with no exporter, which is a hundred times as fast."""

    def __init__(self, opset):
        self.opset, self.nodes, self.shapes = opset, [], []

    def node(self, kind, inputs, dtype, shape, **attributes):
        self.nodes.append(helper.make_node(kind, inputs, [name := f"v{len(self.nodes)}"], **attributes))
        self.shapes.append(helper.make_tensor_value_info(name, CODES[dtype], shape))
        return name

    def constant(self, array):
        return self.node("Constant", [], array.dtype.name, array.shape, value=numpy_helper.from_array(array))

    def sizes(self, dims):
        return self.constant(np.array(dims, np.int64))


@pytest.mark.parametrize("seed", range(240))
def test_seeded_draws(seed):
    kinds = "extract", "combine", "combine", "cost_volume", "gradient", "aggregate"
    case = cases.draw_ragged(seed) if seed % 13 == 0 else cases.draw(seed, kinds[seed % 6], style="small")
    direct(case, 16 if seed % 4 == 3 else 18)


def direct(case, opset=18):
    op, graph = case.op, Direct(opset)
    names = [(buffer.name, buffer.dtype) for buffer in op.inputs]
    mean = getattr(op, "reduce", "") == "mean" and op.dtype.endswith("int64") and not op.weights

    def specs():
        return [(name, Spec(buffer.shape, dtype)) for (name, dtype), buffer in zip(names, op.inputs)]

    if op.dtype.startswith("complex") or mean or (op.name == "aggregate" and op.fill):
        with pytest.raises((TypeError, ValueError), match="ONNX"):
            expressed(graph, op, specs())
        return
    if op.dtype == "bfloat16":  # which the runtime cannot exchange with NumPy
        names = [(name, dtype.replace("bfloat16", "float32")) for name, dtype in names]
    result = graph.node(
        "Cast",
        expressed(graph, op, specs()),
        to := op.output.dtype.replace("bfloat16", "float32"),
        op.output.shape,
        to=CODES[to],
    )
    inputs = [helper.make_tensor_value_info(name, CODES[dtype], b.shape) for (name, dtype), b in zip(names, op.inputs)]
    body = helper.make_graph(graph.nodes, result, inputs, graph.shapes[-1:], value_info=graph.shapes[:-1])
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", graph.opset)], ir_version=10)
    onnx.shape_inference.infer_shapes(model, strict_mode=True)  # the shapes that the exporters are told
    arrays = (x.astype(dtype).reshape(b.shape) for x, (_, dtype), b in zip(case.inputs, names, op.inputs))
    case.check(run(model, *arrays).astype(cases.numpy_type(op.output.dtype)))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_traced_tiles_refuse_another_shape():
    model = Calling(lambda x: tvmpatch.map_tiles(lambda tiles: tiles * 2, x, (8, 8), stride=4))
    x, y = torch.rand(2, 1, 3, 12, 16)
    graph, trace = exported(model, x, False, (0, 1, 2, 3)), torch.jit.trace(model, x)
    for result in (run(graph, y), trace(y)):
        np.testing.assert_allclose(result, y * 2, 1e-5)
    for other in (y.mT, y.transpose(0, 1)):  # as many elements, so a reshape would take them
        with pytest.raises(RuntimeError, match="split_sizes to sum exactly"):
            trace(other)
        with pytest.raises(Exception, match="Cannot split"):
            run(graph, other)
