"""`convert`, on the real libraries' models. torchvision's wheel does not import beside every PyTorch, so its tests run
where it does."""

import copy
import io
import logging

import pytest
import torch
import transformers
from torch import nn

import tvmpatch
from tvmpatch import jit
from tvmpatch.torch import convert

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def ran():
    """The names of the operators that run."""
    names = []
    jit.observers.append(lambda op: names.append(op.name))
    yield names
    jit.observers.pop()


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [32] * 4, "depths": [1] * 4}
    return transformers.ResNetConfig(**sizes, layer_type="basic", out_features=["stage2", "stage3", "stage4"])


SMALL = {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 6}
HEADS = {"d_model": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
HYBRID = {"encoder_in_channels": [32] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}


def detector(name, **options):
    config = getattr(transformers, f"{name}Config")(backbone_config=resnet(), **SMALL, **HEADS, **options)
    return getattr(transformers, f"{name}Model")(config)


def grounding_dino():
    text = transformers.BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    return detector("GroundingDino", text_config=text)


def mask2former():
    backbone = resnet()
    backbone.out_features = ["stage1", "stage2", "stage3", "stage4"]
    sizes = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim"], 32)
    layers = {"encoder_layers": 1, "decoder_layers": 2, "num_attention_heads": 2, "dim_feedforward": 16}
    config = transformers.Mask2FormerConfig(backbone_config=backbone, num_queries=6, **sizes, **layers)
    return transformers.Mask2FormerModel(config).pixel_level_module


MODELS = {
    "Deformable DETR": lambda: detector("DeformableDetr"),
    "Grounding DINO": grounding_dino,
    "RT-DETR": lambda: detector("RTDetr", **HYBRID),
    "RT-DETRv2": lambda: detector("RTDetrV2", **HYBRID),
    "D-FINE": lambda: detector("DFine", **HYBRID, decoder_n_points=[3, 6, 3]),
    "Mask2Former": mask2former,
}


def built(name):
    """A new model's points lie on pixels, where a slope has two sides. So its weights are stirred."""
    torch.manual_seed(0)
    model = MODELS[name]().double().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    inputs = {"pixel_values": torch.rand(2, 3, 64, 96, dtype=torch.float64)}
    if name == "Grounding DINO":
        inputs["input_ids"] = torch.tensor([[101, 7, 9, 1012, 102]] * 2)
    return model, inputs


def with_gradients(model, outputs):
    """The last hidden state, and the gradients of its weighted sum."""
    result = getattr(outputs, "last_hidden_state", None)
    result = outputs.decoder_last_hidden_state if result is None else result
    weights = torch.arange(result.numel()).cos().view(result.shape)
    learned = [each for each in model.parameters() if each.requires_grad]
    return result, torch.autograd.grad((result * weights).sum(), learned, materialize_grads=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_transformers(name, ran):
    model, inputs = built(name)
    expected = with_gradients(model, model(**inputs))
    assert not ran
    state, parameters = model.state_dict(), list(model.parameters())
    assert convert(model) is model
    torch.testing.assert_close(with_gradients(model, model(**inputs)), expected, rtol=1e-6, atol=1e-7)
    assert set(ran) == {"deformable_attention"}
    assert list(model.state_dict()) == list(state)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


@pytest.mark.breadth
@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_transformers_compiles(name, ran):
    torch.compiler.reset()
    model, inputs = built(name)
    expected = with_gradients(model, model(**inputs))
    compiled = torch.compile(convert(model), backend="aot_eager")
    torch.testing.assert_close(with_gradients(model, compiled(**inputs)), expected, rtol=1e-6, atol=1e-7)
    assert set(ran) == {"deformable_attention"}


@pytest.mark.parametrize("name", ["Deformable DETR", "RT-DETRv2", "D-FINE"])
def test_a_converted_model_is_copied_and_pickled(name, ran):
    model, inputs = built(name)
    expected = model(**inputs).last_hidden_state
    model, _ = built(name)  # A model that has run holds hooks of transformers' own, which no pickle takes.
    torch.save(convert(model), file := io.BytesIO())
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        ran.clear()
        torch.testing.assert_close(other(**inputs).last_hidden_state, expected)
        assert ran


@pytest.mark.parametrize("name", ["RTDetrV2", "DFine"])
def test_a_method_that_tvmpatch_lacks_is_left_alone(name, ran, caplog):
    with caplog.at_level(logging.INFO, "tvmpatch"):
        model = convert(detector(name, **HYBRID, decoder_method="discrete").eval())
    model(torch.rand(1, 3, 64, 64))
    assert not ran and "alone: tvmpatch lacks its method 'discrete'" in caplog.text


class Named(nn.Unfold):
    def __init__(self, name):
        super().__init__(2, stride=2)
        self.name = name


class Doubling(nn.Fold):
    def forward(self, x):
        return 2 * super().forward(x)


def test_pytorchs_layers_keep_their_classes_and_hooks(ran, caplog):
    model = nn.Sequential(Named("first"), nn.Fold(4, 2, stride=2), nn.Unfold(3), Doubling(4, 3), nn.Unfold(1))
    model[4].forward = lambda x: x + 1
    model[1].register_forward_hook(lambda layer, inputs, result: -result)
    x = torch.rand(2, 3, 4, 4)
    expected = model(x)
    with caplog.at_level(logging.INFO, "tvmpatch"):
        torch.testing.assert_close(convert(model)(x), expected)
    assert ran == ["extract", "combine", "extract"]
    assert isinstance(model[0], Named) and model[0].name == "first"
    assert caplog.messages == [
        "convert swapped 0 (Named)",
        "convert swapped 1 (Fold)",
        "convert swapped 2 (Unfold)",
        "convert left 3 (Doubling) alone: it has its own forward",
        "convert left 4 (Unfold) alone: it has its own forward",
        "convert swapped 3 of the model's layers",
    ]


def test_converting_twice_changes_nothing():
    layer, ours = convert(nn.Unfold(2)), tvmpatch.torch.Unfold(2)
    kinds = type(layer), type(ours)
    assert kinds[0] is not nn.Unfold and (type(convert(layer)), type(convert(ours))) == kinds
    with pytest.raises(TypeError, match="convert: model must be"):
        convert(layer.state_dict())


def test_no_other_library_is_imported(python):
    script = """
        import sys, torch, tvmpatch.torch
        tvmpatch.torch.convert(torch.nn.Unfold(2))(torch.ones(1, 1, 3, 3))
        print({"transformers", "torchvision"} & set(sys.modules))
    """
    assert python(script) == "set()"


def test_torchvisions_deformable_convolution(ran):
    layer = pytest.importorskip("torchvision").ops.DeformConv2d(6, 4, 3, padding=1, groups=2).double()
    inputs = [torch.randn(2, channels, 7, 9, dtype=torch.float64, requires_grad=True) for channels in (6, 36, 18)]

    def run():
        result = layer(*inputs)
        return result, torch.autograd.grad(result.square().sum(), [*inputs, *layer.parameters()])

    expected = run()
    convert(layer)
    torch.testing.assert_close(run(), expected)
    assert "deformable_columns" in ran


@pytest.mark.parametrize("compiles", [False, True])
def test_torchvisions_raft(compiles, ran):
    torch.manual_seed(0)
    model = pytest.importorskip("torchvision").models.optical_flow.raft_small().eval()
    images = torch.rand(2, 1, 3, 128, 144).unbind()

    def run(function):
        flow = function(*images, num_flow_updates=2)[-1]
        return flow, torch.autograd.grad(flow.square().mean(), model.feature_encoder.conv.weight)

    expected = run(model)
    convert(model)
    found = run(torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert "pyramid" in ran
