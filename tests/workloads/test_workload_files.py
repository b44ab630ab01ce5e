import json

import numpy as np
import pytest

from tvmpatch.workloads import entries

GOOD = {"name": "größe", "op": "unfold", "shape": [1, 3, 8, 8], "kernel_size": 3}


def raw(**fields):
    kernel = {"op": "extract", "dtype": "float32", "batch": 1, "channels": 1, "axes": [{"size": 4, "windows": 4}]}
    return {"name": "raw", "op": "kernel", "kernel": kernel | fields}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_people_save_them(encoding, tmp_path):
    path = tmp_path / "mes données.json"
    path.write_text(json.dumps([GOOD], indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert entries.read(path) == entries.parse_all([GOOD], "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"name": "a",}]', "not valid JSON"),
        ("{}", "holds a JSON list"),
        ("[3]", "entry 1: an entry is a JSON object"),
        ('[{"name": "a", "op": "fold", "op": "unfold"}]', "'op' is given twice"),
        ([GOOD, GOOD], "entry 2 ('größe'): duplicate name"),
        ([GOOD | {"strides": 2}], "entry 1 ('größe'): unknown key 'strides'"),
        ([GOOD | {"op": "unfld"}], "op must be one of"),
        ([GOOD | {"dtype": "float"}], "dtype must be one of"),
        ([GOOD | {"shape": "1,3,8,8"}], "shape must be a list"),
        ([GOOD | {"shape": [1, 3, 8.5, 8]}], "shape must hold integers"),
        ([GOOD | {"shape": [1, None, 8, 8]}], "not the channels"),
        ([GOOD | {"kernel_size": 9}], "no window fits"),
        ([raw(dtype="float")], "dtype must have one of the types"),
        ([raw(pad_mode="none")], "pad_mode must be one of"),
        ([raw(axes=[{"size": 4, "windows": 4, "before": "exit(1)"}])], "the sizes must be integers"),
        ([raw(axes=[{"size": 4, "windows": 4, "stride": 0}])], "positive sizes and steps"),
        ([raw(op="cut", axes=[{"size": 4, "windows": 9}])], "one row of tiles"),
        ([GOOD | {"grad": 1}], "grad must be 0"),
        ([{"name": "a", "op": "unfold", "shape": [1, 3, 8, 8]}], "'kernel_size' is missing"),
        ([{"name": "a", "op": "unfold"}], "'shape' is missing"),
    ],
)
def test_a_mistake_gets_one_line(text, message, tmp_path, cli):
    path = tmp_path / "calls.json"
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    error = cli("info", path, fails=True)
    assert str(path) in error and message in error


def test_a_real_process_shows_no_traceback(tmp_path):
    import subprocess
    import sys

    result = subprocess.run(
        [sys.executable, "-m", "tvmpatch", "tune", tmp_path / "none.json"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (1, f"tvmpatch: {tmp_path / 'none.json'}: No such file or directory\n")


def test_inline_workloads(cli):
    workload = [
        "cost_volume",
        "--shape",
        "1,4,8,8",
        "shifts=[[0,1,1],[0,-4,-1]]",
        "kernel_size=3,1",
        "padding=same",
        "fill=-inf",
    ]
    output = cli("info", *workload, "normalize=True", "--tir", "--asm")
    assert all(text in output for text in ("cpu/cost_volume", "the defaults run", "T.vectorized", ".text"))
    assert "needs --shape" in cli("info", "unfold", "kernel_size=3", fails=True)
    assert "a target is" in cli("info", "--target", "tpu", fails=True)


def test_recording_a_program(python, tmp_path):
    script = """
        import math, numpy as np, torch, tvmpatch
        x = torch.rand(2, 4, 8, 9, requires_grad=True)
        for _ in range(3):
            tvmpatch.correlation(x, x, padding=1).sum().backward()
        tvmpatch.fold(tvmpatch.unfold(np.ones((3, 8, 8), "f2"), np.int64(2)), (8, 8), 2)
        scores = tvmpatch.cost_volume(x, x, [range(-1, 2)] * 2, groups=2, fill=-math.inf).detach()
        tvmpatch.aggregate(scores, x.detach(), [range(-1, 2)] * 2)
        tvmpatch.combine(np.ones((1, 1, 2, 3)), 4, weights=[1, 2])
        tvmpatch.im2sequence(np.ones((1, 1, 4, 4)), 2)
        for value in range(5):
            tvmpatch.extract(np.ones((1, 1, 4)), 2, padding=1, pad_value=value)
    """
    for _ in range(2):
        python(script, TVMPATCH_RECORD=tmp_path / "calls.json")
    recorded = entries.read(tmp_path / "calls.json")
    summary = [(entry.fields["op"], entry.fields.get("grad"), entry.fields["calls"]) for entry in recorded]
    others = [(op, None, 2) for op in ("unfold", "fold", "cost_volume", "aggregate", "combine", "im2sequence")]
    assert summary == [
        ("correlation", None, 6),
        ("correlation", 0, 6),
        ("correlation", 1, 6),
        *others,
        ("extract", None, 10),
    ]
    assert [entry.name for entry in recorded[:3]] == ["correlation-1", "correlation-1-grad0", "correlation-1-grad1"]
    assert 0 < recorded[0].fields["program_seconds"] < 60
    assert recorded[5].options["fill"] == -np.inf


@pytest.mark.breadth
def test_no_call_is_dropped_and_compile_prepares_them_all(python, root, tmp_path, fresh):
    script = """
        import sys, torch, tvmpatch, tvmpatch.torch
        from tvmpatch import jit
        jit.observers.append((ran := []).append)
        x = torch.rand(2, 3, 8, 9, requires_grad=True)
        torch.export.load(sys.argv[1]).module()(x)
        (first,) = torch.autograd.grad(tvmpatch.correlation(x, x).square().sum(), x, create_graph=True)
        first.sum().backward()
        tvmpatch.map_tiles(abs, x.detach(), 4, 2)
        print(len(ran))
    """
    program, calls = root / "tests/released/0.1.0/program.pt2", tmp_path / "calls.json"
    count = python(script, program, TVMPATCH_RECORD=calls)
    assert sum(entry.fields["calls"] for entry in entries.read(calls)) == int(count)
    cache = {"TVMPATCH_CACHE_DIR": tmp_path / "prepared"}
    assert "kernels are in" in python("from tvmpatch.cli import main; main()", "compile", calls, **cache)
    assert python(script, program, PATH="", **cache) == count
