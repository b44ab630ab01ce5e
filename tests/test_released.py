"""What users stored with a release opens whole. Each release wrote its own folder in `released`: never edit one."""

import json
import math
import os
import pickle
import platform
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import tvmpatch
import tvmpatch.torch as layers
from tests.support import oracle, oracle_moving
from tvmpatch import jit
from tvmpatch.backends.cpu.processors import X86_LEVELS, host
from tvmpatch.deploy import bundle
from tvmpatch.jit import records
from tvmpatch.workloads import entries

STORED = Path(__file__).with_name("released") / "0.1.0"
X = np.random.default_rng(0).random((2, 3, 5, 6), np.float32)
needs_its_pytorch = pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch cannot load a later one's program")


def test_a_workload_file():
    listed = entries.read(STORED / "calls.json")
    assert [entry.fields for entry in listed] == json.loads((STORED / "calls.json").read_text())
    assert [(entry.op.name, entry.plan.shape) for entry in listed] == [
        ("cost_volume", (2, 9, 8, 9)),
        ("aggregate", (2, 4, 8, 9)),
        ("aggregate", (2, 4, 8, 9)),
        ("extract", (1, 16, 3, 3, 40, 40)),
        ("cost_volume", (1, 1, 5, 5, 24, 40)),
        ("combine", (1, 1, 4)),
        ("extract", (9, 4)),
    ]
    assert [listed[3].options["pad_value"], listed[4].options["fill"]] == [1.5, -math.inf]


@pytest.mark.parametrize("name", ["extract-1", "cost_volume-1"])
def test_a_record_stays_in_use_with_no_warning(name):
    (kernel,) = (entry.kernel for entry in entries.read(STORED / "calls.json") if entry.name == name)
    (path,) = STORED.glob(f"records/*/{kernel.name}-*.json")
    with warnings.catch_warnings(action="error"):
        record = records.find(kernel, X86_LEVELS[0], STORED / "records")
        assert jit.decisions_for(kernel, X86_LEVELS[0], record) == json.loads(path.read_text())["decisions"]


def test_a_record_outlives_a_choice_that_was_replaced(fresh):
    """These windows are now transposed, which has no use for `merge` and `prefetch`."""
    (path,) = STORED.glob("records/*/extract-*.json")
    fields, x = json.loads(path.read_text()), np.ones((1, 16, 64, 64), np.float32)
    fields["workload"]["axes"] = [{"size": 64, "windows": 4, "kernel": 16, "stride": 16}] * 2
    (folder := records.user_folder() / host().name).mkdir(parents=True)
    (folder / path.name).write_text(json.dumps(fields))
    with warnings.catch_warnings(action="error"):
        assert tvmpatch.unfold(x, 16, stride=16).all()
    assert [decisions for _, _, decisions in fresh] == [fields["decisions"]]
    assert records.read(folder / path.name).to_json() == fields


def test_a_kit_report(cli, tmp_path):
    assert "Kept 1 record" in cli("adopt", STORED / "report.json", "--logs", tmp_path)
    (row,), (path,) = json.loads((STORED / "report.json").read_text())["workloads"], tmp_path.glob("*/*.json")
    kernel = entries.parse(row["entry"]).kernel
    assert jit.decisions_for(kernel, X86_LEVELS[0], records.read(path)) == row["default_and_best"][-1]["decisions"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundle is for x86-64")
def test_a_bundle():
    kernels, x = tvmpatch.load(STORED / "bundle"), X
    patches = kernels["cut"](x)
    np.testing.assert_array_equal(patches, oracle.extract(x, 3, padding=1, pad_value=1.5))
    np.testing.assert_allclose(kernels["join"](patches.reshape(2, 27, 30), size=(5, 6)), x, 1e-6)


@needs_its_pytorch
def test_an_exported_program():
    x, shifts = torch.tensor(X, requires_grad=True), [range(-1, 2)] * 2
    patches, mixed = torch.export.load(STORED / "program.pt2").module()(x)
    np.testing.assert_array_equal(patches.detach(), oracle.extract(X, 3, padding=1, pad_value=1.5))
    expected = oracle.aggregate(oracle.cost_volume(X, X, shifts, fill=-2.5), X, shifts)
    np.testing.assert_allclose(mixed.detach(), expected, 1e-5)
    assert torch.autograd.grad(patches.sum(), x)[0].max() == 9


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundle is for x86-64")
def test_a_bundle_that_is_whole_is_not_called_damaged(monkeypatch):
    monkeypatch.setattr(bundle, "_opened", {})
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as under conda-forge's Python
    assert "cut" in tvmpatch.load(STORED / "bundle")
    monkeypatch.setattr(bundle, "_opened", {})
    monkeypatch.setattr(bundle, "Library", mock.Mock(side_effect=OSError("libgomp.so.1: no such file")))
    with pytest.raises(OSError, match="is whole, but this system cannot load it: libgomp"):
        tvmpatch.load(STORED / "bundle")


def test_pickled_modules():
    x = torch.from_numpy(X)
    twins = [
        (layers.Unfold(2, 2, 1, 3), [x]),
        (layers.Fold((5, 6), 2, stride=2), [torch.rand(2, 8, 6)]),
        (layers.SlidingWindow(2, 1), [x]),
        (layers.SlidingWindowTranspose((3, 3), (2, 2)), [torch.rand(1, 1, 2, 2, 2, 2)]),
        (layers.Im2Sequence(2, 2, out_stride=2), [x, [[8, 8], [10, 12]]]),
        (layers.Correlation(pad_size=2, max_displacement=2, corr_multiply=0), [x, x * x]),
        (layers.Correlation(max_displacement=2, padding=2, is_multiply=False), [x, x * x]),
        (layers.SpatialCorrelationSampler(1, 3), [x, x * x]),
    ]
    for module, (twin, inputs) in zip(pickle.loads((STORED / "modules.pickle").read_bytes()), twins, strict=True):
        assert repr(module) == repr(twin)
        torch.testing.assert_close(module(*inputs), twin(*inputs))


# The next release stored one model's calls of every function whose windows move.
MOVING = STORED.with_name("0.2.0")
RESULTS = {name: torch.from_numpy(x) for name, x in np.load(MOVING / "results.npz").items()}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("file", ["trace.pt", pytest.param("program.pt2", marks=needs_its_pytorch)])
def test_a_saved_model_with_moving_windows(file):
    model = torch.jit.load(MOVING / file) if file == "trace.pt" else torch.export.load(MOVING / file).module()
    x = RESULTS["x"].clone().requires_grad_()
    results = model(x)
    torch.testing.assert_close([*results], [RESULTS[f"result{i}"] for i in range(8)])
    (gradient,) = torch.autograd.grad(sum(each.square().sum() for each in results), x)
    torch.testing.assert_close(gradient, RESULTS["gradient"], rtol=1e-4, atol=1e-4)


def test_a_pickled_deformable_convolution():
    (layer, correlation), x = pickle.loads((MOVING / "modules.pickle").read_bytes()), RESULTS["x"]
    torch.testing.assert_close(layer(x, x[:, :6] - 0.5, x[:, :3]), RESULTS["result0"])
    assert repr(correlation) == repr(layers.FlowNet2Correlation(2, 1, 2))


def test_a_workload_file_of_moving_windows_and_tiles():
    listed = entries.read(MOVING / "calls.json")
    assert [entry.fields for entry in listed] == json.loads((MOVING / "calls.json").read_text())
    for entry in listed:
        assert entry.op.to_json() == entry.fields.get("kernel", entry.op.to_json())
    kinds = {"lookup", "sample", "attention", "attention_gradients", "cut", "blend", "combine"}
    assert {entry.op.name for entry in listed} == kinds


def test_records_of_moving_windows_serve_todays_calls():
    spread = entries.parse({"name": "splat", "op": "splat", "shape": [1, 32, 40, 48], "reduce": "sum"})
    read = {"name": "read", "op": "sample", "shape": [1, 32, 40, 48], "taps": 9, "weighted": True}
    for entry in (spread, *(entries.parse(read | {"grad": i}) for i in (0, 2))):
        with warnings.catch_warnings(action="error"):
            record = records.find(entry.kernel, X86_LEVELS[0], MOVING / "records")
            assert record.path.is_relative_to(MOVING) and records.is_exact(record, entry.kernel)
            assert jit.decisions_for(entry.kernel, X86_LEVELS[0], record) == record.decisions


def test_a_kit_report_of_moving_windows(cli, tmp_path):
    assert "Kept 1 record" in cli("adopt", MOVING / "report.json", "--logs", tmp_path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundle is for x86-64")
def test_a_bundle_of_moving_windows():
    kernels, x = tvmpatch.load(MOVING / "bundle"), RESULTS["x"]
    positions, weights, heads = 7 * x[:, :6].reshape(2, 1, 3, 2, 6, 7), x[:, None, :3], x.reshape(2, 6, 7, 2, 4)
    centres, first_tap = positions[:, 0, 0], positions[:, :, :1]
    pairs = [
        (kernels["costs"](x, x * x, centres), oracle_moving.lookup(x, x * x, centres, [range(-1, 2)] * 2)),
        (kernels["read"](x, positions, weights), oracle_moving.sample(x, positions, weights)),
        (kernels["spread"](x, first_tap), oracle_moving.splat(x, first_tap, (6, 7))),
        (kernels["attend"](*[heads] * 3), oracle_moving.na2d(*[heads] * 3, [3, 3], [1, 1], [1, 1], [False] * 2)),
    ]
    torch.testing.assert_close(*zip(*pairs))
