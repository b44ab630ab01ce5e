"""Whatever a program may do to PyTorch's own layers, or to their results, works on ours. Each test runs on both."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tvmpatch
import tvmpatch.torch as layers

WINDOWS = {"Unfold": ((3,), (2, 16, 64, 64)), "Fold": (((64, 64), 3), (2, 144, 62 * 62))}  # large enough to recycle


@pytest.fixture(params=WINDOWS)
def name(request):
    return request.param


@pytest.fixture(params=[nn, layers], ids=["PyTorch", "tvmpatch"])
def kind(request, name):
    return getattr(request.param, name)


@pytest.fixture
def layer(kind, name):
    return kind(*WINDOWS[name][0])


@pytest.fixture
def theirs(name):
    return getattr(nn, name)(*WINDOWS[name][0])


@pytest.fixture
def x(name):
    return torch.randint(-9, 9, WINDOWS[name][1]).float().requires_grad_()


def step(layer, x):
    result = layer(x)
    return result, *torch.autograd.grad(result.square().sum(), x)


def test_subclasses(kind, name, theirs, x):
    class Bare(kind):
        pass

    class Scaled(kind):
        gain: nn.Parameter
        names: tuple = ("mine",)

        def __init__(self, gain):
            super().__init__(*WINDOWS[name][0])
            self.gain, self.function = nn.Parameter(torch.tensor(gain)), torch.neg

        def forward(self, x):
            return self.function(super().forward(input=x)) * self.gain

    torch.testing.assert_close(step(Bare(*WINDOWS[name][0]), x), step(theirs, x))
    torch.testing.assert_close(Scaled(2.0)(x), -2 * theirs(x))
    assert list(Scaled(2.0).state_dict()) == ["gain"] and isinstance(Scaled(2.0), type(theirs))


def test_swapping_the_class_and_changing_attributes(kind, layer, theirs, x):
    swapped = copy.deepcopy(theirs)
    swapped.__class__ = kind
    assert repr(swapped) == repr(theirs) and vars(layer).keys() == vars(theirs).keys()
    torch.testing.assert_close(swapped(x), theirs(x))
    layer.kernel_size = theirs.kernel_size = (3, 1)
    layer.padding = theirs.padding = (0, 0)
    x = x if x.ndim == 4 else x.new_ones(2, 24, 62 * 64)
    torch.testing.assert_close(layer(x), theirs(x))


@pytest.mark.parametrize("which", range(2), ids=["result", "gradient"])
def test_resizing_and_freeing(layer, x, which):
    y = step(layer, x)[which].detach()
    values, storage = y.clone(), y.untyped_storage()
    y.resize_(2 * values.numel())
    assert torch.equal(y[: values.numel()], values.flatten())
    storage.resize_(0)
    assert storage.nbytes() == 0
    other = layer(x + 1)
    storage.resize_(y.nbytes)
    assert y.fill_(7).mean() == 7 and torch.equal(other, layer(x + 1))


def test_editing_in_place(layer, theirs, x):
    def edited(layer):
        def forward(x):
            y = layer(x).add_(1)
            y[0] *= 2
            return y

        return step(forward, x)

    torch.testing.assert_close(edited(layer), edited(theirs))
    inner = x * 1
    y = layer(inner)
    inner.zero_()  # the gradient does not need it
    y.sum().backward()


def test_sharing_and_saving(layer, theirs, x):
    y, file = layer(x).detach(), io.BytesIO()
    torch.save([y, layer], file)
    array, shared = layer(x).detach().numpy(), y.share_memory_()
    layer(x + 1)
    saved, loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (torch.from_numpy(array), shared, saved, loaded(x)):
        assert torch.equal(each, theirs(x))
    assert shared.is_shared()


def test_nothing_holds_on_to_a_result_or_an_input(layer, x):
    inner = x * 1
    y = layer(inner)
    references = [weakref.ref(each) for each in (inner, y)]
    gc.disable()
    try:
        del inner
        assert references[0]() is None
        del y
        assert references[1]() is None
    finally:
        gc.enable()


def test_hooks(layer, theirs, x):
    def hooked(layer):
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
        layer.register_forward_hook(lambda _, inputs, y: y.register_hook(lambda gradient: gradient * 3) and y)
        layer.register_full_backward_hook(lambda _, gradients, __: (gradients[0] - 1,))
        return step(layer, x)

    torch.testing.assert_close(hooked(layer), hooked(theirs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_offloading(layer, theirs, x, reentrant):
    with torch.autograd.graph.save_on_cpu():
        checkpoint(lambda x: layer(x).square(), x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, step(theirs, x)[1])


def test_vectorised_derivatives(kind, name):
    def derivatives(kind):
        layer = kind(2) if name == "Unfold" else kind((3, 3), 2)
        jacobian = torch.autograd.functional.jacobian(layer, x, vectorize=True)
        return jacobian, torch.autograd.functional.hessian(lambda x: (layer(x) ** 3).sum(), x, vectorize=True)

    x = torch.rand((1, 2, 3, 3) if name == "Unfold" else (1, 8, 4))
    torch.testing.assert_close(derivatives(kind), derivatives(getattr(nn, name)))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (layers.SpatialCorrelationSampler, {"patch_size": 9}),
        (layers.Correlation, {"pad_size": 4, "max_displacement": 4}),
        (layers.FlowNet2Correlation, {"pad_size": 4, "max_displacement": 4}),
        (layers.SlidingWindow, {"kernel_size": 3}),
        (layers.Im2Sequence, {"kernels": 3}),
    ],
)
def test_subclasses_of_the_other_layers(kind, arguments):
    class Noted(kind):
        note: str = "mine"

    inputs = [torch.rand(1, 2, 9, 9)] * (2 if "Correlation" in kind.__name__ else 1)
    torch.testing.assert_close(Noted(**arguments)(*inputs), kind(**arguments)(*inputs))


@pytest.mark.parametrize("kept", [0, 400])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, _: tvmpatch.unfold(x, 3),
        lambda x, out: tvmpatch.unfold(torch.ones(x.shape), 1, out=out),
        lambda x, _: tvmpatch.combine(x, 15, weights=torch.ones(8, requires_grad=True)),
        lambda x, _: tvmpatch.map_tiles(abs, x, 4, 2),
    ],
)
def test_a_freed_storage_is_an_error(call, kept):
    x = torch.ones(1, 2, 8, 8)
    views, out = (x, x.mT), x.flatten(2)
    x.untyped_storage().resize_(kept)
    for view in views:
        with pytest.raises(ValueError, match="its storage has only"):
            call(view, out)


def test_a_storage_freed_before_the_backward_pass_is_an_error():
    a, b = torch.ones(1, 2, 8, 8, requires_grad=True), torch.ones(1, 2, 8, 8)
    total = tvmpatch.correlation(a, b).sum()
    b.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage has only"):
        total.backward()
