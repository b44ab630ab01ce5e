"""Real launches. Run them with `pytest -m gpu`."""

import pytest
import torch

import tvmpatch
from tests.support import cases, cases_moving, draws_layers, harness
from tvmpatch.backends import BACKENDS
from tvmpatch.frontends import arrays
from tvmpatch.measure import data

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


def step(x):
    return tvmpatch.fold(tvmpatch.unfold(tvmpatch.correlation(x, x, padding=1), 3), x.shape[2:], 3)


@pytest.mark.parametrize("draw", [cases.draw, cases_moving.draw])
@pytest.mark.parametrize("seed", range(60))
def test_random_calls(draw, seed):
    case = draw(seed)
    blanks = map(harness.poisoned, case.op.results) if case.canvas is None else [case.canvas]
    inputs, results = ([data.to_tensor(x.copy(), BACKENDS["cuda"]) for x in each] for each in (case.inputs, blanks))
    arrays.torch_frontend().run(case.op, inputs, results)
    case.check([*map(arrays.as_numpy, results)])


@pytest.mark.parametrize("seed", range(36))
def test_whole_layers(seed):
    draws_layers.check(seed, "cuda")


def test_a_graph_reads_the_levels_shapes_from_a_tensor():
    shapes, graph = torch.tensor([[12, 16], [3, 4]], device="cuda"), torch.cuda.CUDAGraph()
    value, *others = (torch.rand(each, device="cuda") for each in ((2, 204, 2, 8), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3)))
    with pytest.raises(ValueError, match="must add up"):
        tvmpatch.multi_scale_deformable_attn(value, shapes + 1, *others)
    tvmpatch.multi_scale_deformable_attn(value, shapes, *others)
    with torch.cuda.graph(graph):
        result = tvmpatch.multi_scale_deformable_attn(value, shapes, *others)
    shapes.copy_(shapes.flip(1))
    graph.replay()
    torch.testing.assert_close(result, tvmpatch.multi_scale_deformable_attn(value, shapes.tolist(), *others))


def test_gradients_and_a_view_at_an_odd_offset():
    x = torch.rand(1 + 2 * 4 * 16 * 16)[1:].view(2, 4, 16, 16).requires_grad_()
    view = torch.cat([torch.zeros(1), x.detach().flatten()]).cuda()[1:].view_as(x).requires_grad_()
    for each in (x, view):
        step(each).square().sum().backward()
    torch.testing.assert_close(view.grad.cpu(), x.grad)


def test_tiles():
    x, mask = torch.rand(1, 2, 70, 90), torch.arange(70 * 90).view(70, 90) < 999
    for options in ({}, {"halo": 2, "pad_mode": "reflect"}, {"mask": mask}):
        expected = tvmpatch.map_tiles(torch.fliplr, x, 32, 20, **options)
        torch.testing.assert_close(tvmpatch.map_tiles(torch.fliplr, x.cuda(), 32, 20, **options).cpu(), expected)
        torch.testing.assert_close(tvmpatch.map_tiles(torch.fliplr, x, 32, 20, device="cuda", **options), expected)


def test_a_side_stream_without_synchronising():
    x, stream = torch.rand(2, 4, 16, 16), torch.cuda.Stream()
    late, source = torch.zeros_like(x).cuda(), x.cuda()
    step(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        result = step(late.copy_(source))
        assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(result.cpu(), step(x))


def test_a_graph():
    x, graph = torch.zeros(2, 4, 16, 16, device="cuda"), torch.cuda.CUDAGraph()
    step(x)
    with torch.cuda.graph(graph):
        result = step(x)
    x.uniform_()
    graph.replay()
    torch.testing.assert_close(result.cpu(), step(x.cpu()))


def test_a_graph_with_weights_from_the_host():
    patches, graph = torch.zeros(1, 2, 2, 2, 3, 3, device="cuda"), torch.cuda.CUDAGraph()
    tvmpatch.combine(patches, 4, weights=[[1, 2], [3, 4]])
    with torch.cuda.graph(graph):
        result = tvmpatch.combine(patches, 4, weights=[[1, 2], [3, 4]])
    patches.uniform_()
    graph.replay()
    torch.testing.assert_close(result.cpu(), tvmpatch.combine(patches.cpu(), 4, weights=[[1, 2], [3, 4]]))


def test_a_scatter_repeats_when_asked():
    values, positions = torch.randn(1, 8, 50_000, device="cuda"), torch.rand(1, 1, 1, 2, 50_000, device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(*(tvmpatch.splat(values, positions, 2) for _ in range(2)))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_the_second_gpu():
    x = torch.rand(2, 4, 16, 16)
    result = step(x.to("cuda:1"))
    assert result.device.index == 1 and torch.cuda.current_device() == 0
    torch.testing.assert_close(result.cpu(), step(x))
    with pytest.raises(ValueError, match="one device"):
        tvmpatch.correlation(x.to("cuda:0"), x.to("cuda:1"))


def test_cupy():
    cupy, x = pytest.importorskip("cupy"), torch.rand(2, 4, 16, 16)
    with cupy.cuda.Stream(non_blocking=True):
        result = step(cupy.asarray(x.numpy())[..., ::-1])
        torch.testing.assert_close(torch.from_numpy(result.get()), step(x.flip(-1)))


def test_a_bundle_and_the_commands(cli, fresh, tmp_path):
    workload, x = ["unfold", "--shape", "2,4,16,16", "kernel_size=3", "--target", "cuda"], torch.rand(2, 4, 16, 16)
    assert "default ms" in cli("tune", *workload, "--trials", 4)
    assert "geometric mean" in cli("bench", *workload, "--rounds", 1)
    cli("export", *workload, "-o", tmp_path / "gpu")
    torch.testing.assert_close(tvmpatch.load(tmp_path / "gpu")["unfold"](x.cuda()).cpu(), tvmpatch.unfold(x, 3))
