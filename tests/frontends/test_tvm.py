"""Inside programs that TVM compiles."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tvmpatch
import tvmpatch.relax
import tvmpatch.te
from tests.support import models
from tvmpatch import jit

# isort: split
import tvm
from tvm import relax, te
from tvm.relax.frontend.torch import from_exported_program

SHIFTS = [range(-1, 2)] * 2
IMAGE = 2, 4, 5, 6


@pytest.mark.parametrize("free", [(), (0,)])
@pytest.mark.parametrize("kind", models.MODELS)
def test_a_model_on_the_virtual_machine(kind, free, monkeypatch):
    model, x, _ = models.build(kind)
    program = torch.export.export(model, (x,), dynamic_shapes=(dict.fromkeys(free, torch.export.Dim.DYNAMIC),))
    module = from_exported_program(program, custom_convert_map=tvmpatch.relax.convert_map())
    machine, x = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu()), x.repeat(1 + len(free), 1, 1, 1)
    expected, ran = model(x).detach(), []
    jit.forget()  # A launch holds on to the list of observers.
    monkeypatch.setattr(jit, "observers", [ran.append])
    (result,) = machine["main"](tvm.runtime.tensor(x.numpy()))
    np.testing.assert_allclose(result.numpy(), expected, 1e-4, 1e-5)
    assert [op.name for op in ran] in (["cost_volume"], ["extract", "combine"])


CALLS = {
    "unfold": (lambda m, x: m.unfold(x, 3, padding=1, pad_mode="reflect"), [IMAGE]),
    "constant": (lambda m, x: m.extract(x, 2, padding=1, pad_value=2, order="okcn"), [IMAGE]),
    "both": (lambda m, x: m.fold(m.unfold(x, 2, stride=2, padding=1), (5, 6), 2, stride=2, padding=1), [IMAGE]),
    "weights": (lambda m, p, w: m.combine(p, (5, 6), reduce="mean", weights=w), [(2, 4, 2, 2, 4, 5), (2, 2)]),
    "correlation": (lambda m, a, b: m.correlation(a, b, 3, padding=2), [IMAGE, IMAGE]),
    "attention": (lambda m, a, b: m.aggregate(m.cost_volume(a, b, SHIFTS, fill=1, groups=2), b, SHIFTS), [IMAGE] * 2),
}


def computed(function, placeholders, arrays):
    result, expected = function(tvmpatch.te, *placeholders), function(tvmpatch, *arrays)
    compiled = tvm.compile(te.create_prim_func([*placeholders, result]), "llvm")
    compiled(*map(tvm.runtime.tensor, arrays), out := tvm.runtime.empty(expected.shape, expected.dtype.name))
    np.testing.assert_allclose(out.numpy().astype(float), expected.astype(float), 1e-5)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float32") for name in CALLS), *(("constant", each) for each in ("int8", "float16")), ("both", "uint8")],
)
def test_a_definition_on_tensors(name, dtype):
    function, shapes = CALLS[name]
    arrays = [
        np.random.default_rng(0).integers(1, 5, shape).astype(getattr(ml_dtypes, dtype, dtype)) for shape in shapes
    ]
    computed(function, [te.placeholder(shape, dtype) for shape in shapes], arrays)


def test_a_definition_of_dynamic_sizes():
    def there_and_back(m, x):
        window = {"kernel_size": 3, "stride": 2, "padding": "same"}
        return m.fold(m.unfold(x, **window), (x.shape[2], x.shape[3]), **window)

    x = te.placeholder([te.var("n", "int64"), 4, te.var("h", "int64"), te.var("w", "int64")])
    computed(there_and_back, [x], [np.random.default_rng(0).random(IMAGE, np.float32)])
    with pytest.raises(TypeError, match=r"unfold: input must be a te\.Tensor"):
        tvmpatch.te.unfold(np.ones(IMAGE), 2)
