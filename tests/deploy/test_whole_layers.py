"""A recorded program's layers, exported under their own names."""

import json

import pytest
import torch

import tvmpatch
from tvmpatch.workloads import entries

PROGRAM = """
    import torch, tvmpatch
    for height, width in ((8, 10), (12, 9)):
        x, flow = torch.rand(1, 16, height, width), torch.rand(1, 2, height, width)
        for kind, features in ((tvmpatch.CorrBlock, x), (tvmpatch.CorrBlock1D, x.repeat(1, 16, 1, 1))):
            block = kind(features, features, 2, 1)
            for _ in range(3):
                block(flow)
        tvmpatch.grid_sample(x, flow.permute(0, 2, 3, 1), padding_mode="border")
        tvmpatch.softsplat(x, flow, flow[:, :1].contiguous(), "soft")
        value, weights = torch.rand(1, height * width + 4, 2, 8), torch.rand(1, height * width + 4, 2, 2, 3).half()
        tvmpatch.multi_scale_deformable_attn(value, [(height, width), (2, 2)], torch.rand(*weights.shape, 2), weights)
        tvmpatch.deform_conv2d(x, flow, torch.rand(4, 16, 1, 1), torch.rand(4))
        tvmpatch.sample(x, torch.rand(1, 1, 1, 2, 7))
"""


@pytest.fixture
def recorded(python, tmp_path):
    python(PROGRAM, TVMPATCH_RECORD=tmp_path / "calls.json")
    return tmp_path / "calls.json"


def test_a_recorded_program_serves_other_sizes(recorded, cli, tmp_path):
    listed = json.loads(recorded.read_text())
    functions = ["CorrBlock", "CorrBlock1D", "grid_sample", "softsplat", "multi_scale_deformable_attn"]
    assert [each["op"] for each in listed] == 2 * [*functions, "deform_conv2d", "sample"]
    assert [(each["calls"], each["stored"]) for each in listed[:2]] == [(3, False), (3, True)]
    assert listed[2]["layout"] == {"planar": True}
    seconds = [each.fields["program_seconds"] for each in entries.read(recorded) if "program_seconds" in each.fields]
    assert seconds == [listed[0]["program_seconds"]]

    cli("export", recorded, "-o", tmp_path / "flow", "--dynamic", "--target", "cpu")
    kernels = tvmpatch.load(tmp_path / "flow")
    assert len(kernels) == 11

    x, y, flow = torch.rand(2, 16, 7, 13), torch.rand(2, 16, 7, 13), 2 * torch.rand(2, 2, 7, 13) - 1
    for name, (a, b) in {"CorrBlock": (x, y), "CorrBlock1D": torch.rand(2, 2, 256, 7, 13)}.items():
        prepared = kernels[f"{name}-1_queries"](a), kernels[f"{name}-1_pyramid"](b)
        expected = getattr(tvmpatch, name)(a, b, 2, 1)(6 * flow)
        torch.testing.assert_close(kernels[f"{name}-1_costs"](*prepared, 6 * flow), expected)
    with pytest.raises(ValueError, match="too small for 2 levels"):
        kernels["CorrBlock-1_pyramid"](y[:, :, :1])

    grid, filters, bias = flow.permute(0, 2, 3, 1), torch.rand(4, 16, 1, 1), torch.rand(4)
    value, shapes, weights = torch.rand(2, 29, 2, 8), torch.tensor([[4, 5], [3, 3]]), torch.rand(2, 29, 2, 2, 3).half()
    locations, positions = torch.rand(*weights.shape, 2), torch.rand(2, 1, 1, 2, 7)
    pairs = [
        (kernels["grid_sample-1"](x, grid), tvmpatch.grid_sample(x, grid, padding_mode="border")),
        (kernels["softsplat-1"](x, flow, y[:, :1]), tvmpatch.softsplat(x, flow, y[:, :1], "soft")),
        (kernels["deform_conv2d-1"](x, flow, filters, bias), tvmpatch.deform_conv2d(x, flow, filters, bias)),
        (kernels["sample-1"](x, positions), tvmpatch.sample(x, positions)),
        (
            kernels["multi_scale_deformable_attn-1"](value, locations, weights, shapes),
            tvmpatch.multi_scale_deformable_attn(value, shapes, locations, weights),
        ),
    ]
    for found, expected in pairs:
        torch.testing.assert_close(found, expected)

    header = tmp_path / "flow" / "tvmpatch_flow.h"
    for line in (
        "coords: float32 (dim0, 2, dim2, dim3) is [batch][coordinate (x, y) 2][query]",
        "out: float32 (dim0, 18, dim2, dim3) is [batch][level 2][shift x 3][shift y 3][query]",
        "fmap2: float32 (dim0, 16, dim2, dim3) is [batch][channel 16][y][x]",
        "offset: float32 (dim0, 2, ?, ?) is [batch][coordinate (y, x) 2][window]",
    ):
        assert line in header.read_text()


def test_recorded_gradients_have_their_functions_names(python, tmp_path):
    script = """
        import torch, tvmpatch
        x, grid = torch.rand(1, 3, 5, 6), torch.rand(1, 4, 4, 2, requires_grad=True)
        tvmpatch.grid_sample(x, grid).sum().backward()
    """
    python(script, TVMPATCH_RECORD=tmp_path / "calls.json")
    forward, gradient = entries.read(tmp_path / "calls.json")
    assert (forward.fields["points"], gradient.name) == ([4, 4], "grid_sample-1-grad1")


def test_what_cannot_be_dynamic_is_named(tmp_path):
    call = entries.parse({"name": "patches", "op": "unfold", "shape": [1, 2, 5, 5], "kernel_size": 2})
    with pytest.raises(ValueError, match="own names no function"):
        tvmpatch.export([{"name": "own", "op": "kernel", "kernel": call.op.to_json()}], tmp_path, dynamic=True)
    other = {"name": "costs", "op": "cost_volume", "shape": [1, 2, 5, 5], "shifts": [0, 2], "inputs": {}}
    other["inputs"]["b"] = {"shape": [1, 2, 5, 5]}
    with pytest.raises(ValueError, match="the inputs of costs fix its image's size"):
        tvmpatch.export([other], tmp_path, dynamic=True)
    with pytest.raises(ValueError, match="no layout"):
        entries.parse(call.fields | {"layout": {"planar": True}})
