import copy
import io
import math
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import tvmpatch
import tvmpatch.torch as layers
from tvmpatch.core.plan import Spec, plan
from tvmpatch.frontends.torch import ops

SHIFTS = [range(-1, 2), range(2, -1, -2)]
IMAGE, PATCHES, COSTS = (2, 4, 5, 6), (2, 4, 2, 2, 4, 5), (2, 2, 3, 2, 5, 6)
CALLS = {
    "extract": (lambda x: tvmpatch.extract(x, (2, 3), 2, 1, pad_value=1.5, order="okcn"), [IMAGE]),
    "reflect": (lambda x: tvmpatch.unfold(x, 3, padding=2, pad_mode="reflect"), [IMAGE]),
    "mean": (lambda p: tvmpatch.combine(p, (5, 6), reduce="mean", weights="hann"), [PATCHES]),
    "weights": (lambda p, w: tvmpatch.combine(p, (5, 6), reduce="mean", weights=w), [PATCHES, (2, 2)]),
    "table": (lambda p: tvmpatch.combine(p, (5, 6), weights=[[1, 2], [3, 4]]), [PATCHES]),
    "cost_volume": (
        lambda a, b: tvmpatch.cost_volume(
            a, b, SHIFTS, kernel_size=2, stride=(1, 2), groups=2, normalize=True, fill=3.0
        ),
        [IMAGE, IMAGE],
    ),
    "aggregate": (lambda w, v: tvmpatch.aggregate(w, v, SHIFTS), [COSTS, IMAGE]),
    "correlation_grad": (
        lambda d, a, b: (pair := tvmpatch.correlation_grad(d, a, b))[0] + pair[1],
        [(2, 9, 3, 4), IMAGE, IMAGE],
    ),
    "im2sequence": (lambda x: tvmpatch.im2sequence(x, 2)[0], [IMAGE]),
    "ragged": (lambda x: tvmpatch.im2sequence(x, 2, real_sizes=[[3, 4], [5, 6]])[0], [IMAGE]),
    "ragged_grad": (lambda d: tvmpatch.im2sequence_grad(d, IMAGE, 2, real_sizes=[[3, 4], [5, 6]]), [(26, 16)]),
}


def inputs(name, **options):
    torch.manual_seed(0)
    return [(torch.rand(shape, dtype=torch.float64, **options) + 0.5).requires_grad_() for shape in CALLS[name][1]]


def with_gradients(function, arguments):
    result = function(*arguments)
    return result, *torch.autograd.grad(result.square().sum(), arguments)


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(name):
    assert torch.autograd.gradcheck(CALLS[name][0], inputs(name), fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(CALLS[name][0], inputs(name), fast_mode=True, check_batched_grad=True)


def test_l1_has_one_derivative():
    a, b = inputs("cost_volume")
    assert torch.autograd.gradcheck(
        lambda a, b: tvmpatch.cost_volume(a, b, SHIFTS, metric="l1", padding=1), (a, b), fast_mode=True
    )
    (gradient,) = torch.autograd.grad(tvmpatch.cost_volume(a, b, SHIFTS, metric="l1").sum(), a, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize("name", CALLS)
def test_func_grad_and_vmap(name):
    function, arguments = CALLS[name][0], inputs(name)
    gradients = torch.func.grad(lambda *xs: function(*xs).square().sum(), tuple(range(len(arguments))))
    torch.testing.assert_close(gradients(*arguments), with_gradients(function, arguments)[1:])
    for mapped in range(len(arguments)):
        variants = [[x * scale if i == mapped else x for i, x in enumerate(arguments)] for scale in (1, 2, 3)]
        stacked = [
            torch.stack([each[i] for each in variants], 1) if i == mapped else x for i, x in enumerate(arguments)
        ]
        dims = tuple(1 if i == mapped else None for i in range(len(arguments)))
        torch.testing.assert_close(
            torch.vmap(function, dims)(*stacked), torch.stack([function(*each) for each in variants])
        )
        torch.testing.assert_close(torch.vmap(gradients, dims)(*stacked)[0][2], gradients(*variants[2])[0])


def test_forward_mode_in_an_exported_program_is_refused_rather_than_wrong():
    (x,) = inputs("extract")
    program = torch.export.export(layers.Unfold(2), (x,)).module()
    with pytest.raises(NotImplementedError):
        torch.func.jvp(program, (x,), (x,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        program(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))


@pytest.mark.parametrize("name", CALLS)
def test_compile_as_one_graph(name):
    torch.compiler.reset()
    whole = torch.__version__ >= "2.9" or not name.startswith("ragged")  # before, `real_sizes` breaks the graph
    function, arguments = CALLS[name][0], inputs(name)
    compiled = torch.compile(function, fullgraph=whole, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, arguments), with_gradients(function, arguments))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.correlation, self.unfold = layers.Correlation(2, 1, 2), layers.Unfold(3, padding=1)

    def forward(self, x):
        costs = self.correlation(x, x.sin())
        return tvmpatch.fold(self.unfold(costs) * 2, x.shape[2:], 3, padding=1)


def test_inductor_compiles_once_for_all_shapes(monkeypatch):
    monkeypatch.setenv("CI", "true")  # which makes it stricter
    torch.compiler.reset()
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True)
    for i, shape in enumerate([(2, 3, 8, 9), (4, 3, 11, 7)]):
        x = [torch.rand(shape, requires_grad=True)]
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            torch.testing.assert_close(with_gradients(compiled, x), with_gradients(Model(), x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_shapes(strict):
    free, file = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC), io.BytesIO()
    torch.export.save(
        torch.export.export(Model(), (torch.rand(2, 3, 8, 9),), dynamic_shapes=[free], strict=strict), file
    )
    x = [torch.rand(4, 3, 11, 7, requires_grad=True)]
    torch.testing.assert_close(with_gradients(torch.export.load(file).module(), x), with_gradients(Model(), x))


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize(("name", "options"), [("extract", {"kernel_size": 2}), ("cost_volume", {"shifts": SHIFTS})])
def test_opcheck(name, options, gradient):
    w = plan(name, dict.fromkeys("x" if name == "extract" else "ab", Spec(IMAGE, "float32")), options).op
    w = next(iter(w.gradients.values())).op if gradient else w
    arguments = [torch.rand(buffer.shape, requires_grad=True) for buffer in w.inputs]
    assert set(
        torch.library.opcheck(getattr(torch.ops.tvmpatch, w.name).default, (arguments, *ops.pack(w))).values()
    ) == {"SUCCESS"}


@pytest.mark.parametrize("name", CALLS)
def test_meta_tensors(name):
    result = CALLS[name][0](*inputs(name, device="meta"))
    assert result.is_meta and result.shape == CALLS[name][0](*inputs(name)).shape


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_and_autocast(dtype):
    a, b = torch.rand(2, *IMAGE).to(dtype)
    expected = tvmpatch.correlation(a.float(), b.float())
    torch.testing.assert_close(tvmpatch.correlation(a, b), expected.to(dtype))
    with pytest.raises(TypeError, match="one type"):
        tvmpatch.correlation(a, b.float())
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(tvmpatch.correlation(a, b.float()), expected)


def test_views_and_memory_formats():
    x = torch.rand(2, 6, 5, 5)
    for view in (x.to(memory_format=torch.channels_last), x.mT, x[:, 1:4], x[1:], x[:1].expand_as(x), (x * 1j).conj()):
        with torch.inference_mode():
            torch.testing.assert_close(tvmpatch.unfold(view, torch.Size([2, 2])), F.unfold(view, 2))
    tvmpatch.unfold(x.requires_grad_(), 2).sum().backward()  # a broadcast gradient
    torch.testing.assert_close(x.grad, F.fold(torch.ones(2, 24, 16), 5, 2))


def test_tracing_sees_the_operators_and_large_results_are_ordinary():
    x = torch.rand(4, 8, 64, 64)
    traced = make_fx(lambda x: tvmpatch.unfold(x, 3))(x)
    torch.testing.assert_close(traced(x + 1), F.unfold(x + 1, 3))
    result = tvmpatch.unfold(x.requires_grad_(), 3)
    result.relu_().sum().backward()
    assert x.grad.max() == 9
    assert not tvmpatch.unfold(torch._efficientzerotensor(IMAGE), 2).any()


def test_out_and_mixed_arguments():
    x, out = torch.rand(IMAGE), torch.empty(2, 16, 20)
    version = out._version
    assert tvmpatch.unfold(x, 2, out=out) is out and out._version > version
    torch.testing.assert_close(out, F.unfold(x, 2))
    for bad, why in ((torch.empty(2, 20, 16).mT, "contiguous"), (out.double(), "type"), (out.numpy(), "alike")):
        with pytest.raises((ValueError, TypeError), match=f"unfold: out .*{why}"):
            tvmpatch.unfold(x, 2, out=bad)
    with pytest.raises(ValueError, match="overlap"):
        tvmpatch.unfold(x, 1, out=x.flatten(2))
    with pytest.raises(ValueError, match="one device"):
        tvmpatch.correlation(x, x.to("meta"))
    tvmpatch.unfold(x.requires_grad_(), 2, out=out).sum().backward()
    assert x.grad.max() == 4


def test_out_in_a_compiled_function():
    x, out = torch.rand(IMAGE), torch.empty(2, 16, 20)
    torch.compile(lambda x, out: tvmpatch.unfold(x, 2, out=out), fullgraph=True, backend="aot_eager")(x, out)
    torch.testing.assert_close(out, F.unfold(x, 2))


def test_attention_masks_outside_the_image():
    q, k, v = (torch.rand(IMAGE, requires_grad=True) for _ in range(3))
    scores = tvmpatch.cost_volume(q, k, SHIFTS, fill=-math.inf)
    tvmpatch.aggregate(scores.flatten(2, 3).softmax(2).view_as(scores), v, SHIFTS).sum().backward()
    assert scores.isinf().any() and all(x.grad.isfinite().all() for x in (q, k, v))


@pytest.mark.parametrize(
    ("module", "function", "shapes"),
    [
        (layers.Unfold(2, 2, 1, 3), torch.nn.Unfold(2, 2, 1, 3), [IMAGE]),
        (layers.Fold((5, 6), 2, stride=2), torch.nn.Fold((5, 6), 2, stride=2), [(2, 8, 6)]),
        (layers.SlidingWindow(2, 1), lambda x: tvmpatch.sliding_window(x, 2, 1), [IMAGE]),
        (
            layers.SlidingWindowTranspose((3, 3), (2, 2)),
            lambda x: tvmpatch.sliding_window_transpose(x, 3, 2),
            [(1, 1, 2, 2, 2, 2)],
        ),
        (layers.Im2Sequence(2, 2), lambda x: tvmpatch.im2sequence(x, 2, 2), [IMAGE]),
        (
            layers.Correlation(pad_size=2, max_displacement=2, corr_multiply=1),
            lambda a, b: tvmpatch.correlation(a, b, 1, 2, padding=2),
            [IMAGE] * 2,
        ),
        (
            layers.SpatialCorrelationSampler(1, 3),
            lambda a, b: tvmpatch.spatial_correlation_sample(a, b, 1, 3),
            [IMAGE] * 2,
        ),
    ],
)
def test_modules(module, function, shapes):
    arguments = [torch.rand(shape) for shape in shapes]
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        torch.testing.assert_close(each(*arguments), function(*arguments))
    assert repr(eval(repr(module), vars(layers))) == repr(module)


def test_dataloader_workers(python):
    python("""
        import torch, tvmpatch
        x = torch.rand(4, 8, 64, 64)
        expected = tvmpatch.unfold(x, 3)
        collate = lambda images: tvmpatch.unfold(torch.stack(images), 3)
        loader = torch.utils.data.DataLoader(x, 2, num_workers=2, collate_fn=collate)
        assert torch.equal(torch.cat(list(loader)), expected)
    """)


def test_the_first_call_may_be_inside_a_compiled_function(python):
    python("""
        import torch, tvmpatch
        x = torch.rand(4, 8, 64, 64)
        compiled = torch.compile(lambda x: tvmpatch.unfold(x, 3), fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(x), torch.nn.functional.unfold(x, 3))
    """)
