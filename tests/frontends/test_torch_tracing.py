"""PyTorch's tracing, forward-mode derivatives, the profiler and the count of operations."""

import io

import pytest
import torch
from torch.nn import functional as F

import tvmpatch
from tests.frontends.test_torch import CALLS, SHIFTS, inputs
from tests.support import models

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", models.MODELS)
def test_a_saved_trace_serves_other_sizes(kind):
    model, *batches = models.build(kind)
    torch.jit.save(torch.jit.trace(model, batches[0]), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    for x in batches * 2:
        results = [each(x.requires_grad_()) for each in (loaded, model)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in results))


@pytest.mark.parametrize("name", CALLS)
def test_every_call_can_be_traced(name):
    function, arguments = CALLS[name][0], inputs(name)
    others = [x * x for x in arguments]
    torch.testing.assert_close(torch.jit.trace(function, arguments)(*others), function(*others))
    by_count = [lambda a: function(a), lambda a, b: function(a, b), lambda a, b, c: function(a, b, c)]
    graph = torch.fx.symbolic_trace(by_count[len(arguments) - 1])
    torch.testing.assert_close(graph(*others), function(*others))


def test_a_trace_still_checks_its_inputs():
    x = torch.rand(1, 2, 5, 6)
    traced = torch.jit.trace(lambda a, b: tvmpatch.cost_volume(a, b, SHIFTS, kernel_size=3), (x, x))
    with pytest.raises(RuntimeError, match="must have the shapes"):
        traced(x, x.mT)
    with pytest.raises(RuntimeError, match="positive sizes"):
        traced(x[:, :, :2], x[:, :, :2])
    with pytest.warns(torch.jit.TracerWarning):
        torch.jit.trace(lambda x: tvmpatch.unfold(x, x.shape[2]), x)
    with pytest.raises(TypeError, match="im2sequence: real_sizes would be frozen"):
        torch.jit.trace(lambda x, sizes: tvmpatch.im2sequence(x, 2, real_sizes=sizes), (x, torch.tensor([[3, 4]])))


@pytest.mark.parametrize("kind", models.MODELS)
def test_fx_keeps_each_call_whole(kind):
    model, _, x = models.build(kind)
    graph = torch.fx.symbolic_trace(model)
    assert {tvmpatch.correlation, tvmpatch.fold} & {node.target for node in graph.graph.nodes}
    torch.testing.assert_close(graph(x), model(x))


@pytest.mark.parametrize("name", CALLS)
def test_forward_mode(name):
    checks = {"check_forward_ad": True, "check_backward_ad": False, "check_batched_forward_grad": True}
    assert torch.autograd.gradcheck(CALLS[name][0], inputs(name), fast_mode=True, **checks)


def test_forward_mode_of_l1():
    def costs(a, b):
        return tvmpatch.cost_volume(a, b, SHIFTS, kernel_size=2, padding=1, metric="l1", fill=2, normalize=True)

    arguments = inputs("cost_volume")
    torch.testing.assert_close(
        *(jacobian(costs, (0, 1))(*arguments) for jacobian in (torch.func.jacfwd, torch.func.jacrev))
    )


@pytest.mark.parametrize("kind", models.MODELS)
def test_a_hessian(kind):
    model, x = models.build(kind)[0].double(), torch.rand(1, 3, 4, 3, dtype=torch.float64)

    def loss(x):
        return model(x).square().sum()

    torch.testing.assert_close(torch.func.hessian(loss)(x), torch.autograd.functional.hessian(loss, x))


def test_a_tangent_leaves_an_infinity_alone():
    x = torch.tensor([[[1, torch.inf, 3]]])
    _, tangent = torch.func.jvp(
        lambda b: tvmpatch.cost_volume(torch.ones_like(x), b, range(1)), (x,), (torch.ones_like(x),)
    )
    assert tangent.tolist() == [[[[1, 1, 1]]]]
    torch.testing.assert_close(
        *(torch.func.jacfwd(lambda x, f=f: f(x, 2))(torch.rand(1, 1, 3, 3)) for f in (F.unfold, tvmpatch.unfold))
    )


def test_the_profiler_names_each_call():
    model, x, _ = models.build(models.Block)
    model(x.requires_grad_()).sum().backward()
    with torch.profiler.profile() as profile:
        model(x).sum().backward()
    counts = {each.key: each.count for each in profile.key_averages() if each.key.startswith("tvmpatch::")}
    assert counts == {"tvmpatch::extract": 2, "tvmpatch::combine": 2}


def test_operations_are_counted_from_the_first_call(python):
    script = """
        import torch, tvmpatch
        from torch.utils.flop_counter import FlopCounterMode
        x = torch.rand(2, 4, 5, 6, requires_grad=True)
        for _ in range(2):
            with FlopCounterMode(display=False) as counter:
                tvmpatch.correlation(x, x, padding=1).sum().backward()
            print(counter.get_total_flops() / (2 * 9 * x.numel()))
    """
    assert python(script).split() == ["3.0", "3.0"]
