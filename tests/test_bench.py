import json

import pytest

from tvmpatch.bench import peers, rows, suites
from tvmpatch.core import targets
from tvmpatch.measure import contest, data
from tvmpatch.workloads import entries


def test_the_command(cli, tmp_path):
    workload = ["fold", "--shape", "2,3,9,9", "kernel_size=2", "stride=2", "padding=1", "--rounds", 1]
    output = cli("bench", *workload, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png")
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert {"PyTorch eager", "PyTorch view", "NumPy view", "torch.compile", "PyTorch index_add_"} <= set(row["peers"])
    assert row["limit"] > 0 and row["training"]["tvmpatch"] > 0 and "geometric mean" in output
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "no workload is named" in cli("bench", "--only", "nothing", fails=True)


def test_the_limit_of_correlation_is_in_proportion_to_its_work(monkeypatch):
    monkeypatch.setattr(rows, "peers", lambda *_: {})
    monkeypatch.setattr(rows, "race", lambda calls, *_, **__: dict.fromkeys(calls, 2.0) | {("limit", "PyTorch"): 1.0})
    entry = entries.parse({"name": "small", "op": "correlation", "shape": [1, 4, 8, 8], "padding": 1})
    assert rows.measure(entry, targets.host(), 1).limit == 4 * 8 * 8 * 9 / 1024**3


def test_a_wrong_result_stops_it(cli, monkeypatch):
    monkeypatch.setattr(rows, "peers", lambda w, *_: {"NumPy view": lambda x: x + 1})
    assert "a wrong result from NumPy view" in cli("bench", "unfold", "--shape", "1,1,4,4", "kernel_size=1", fails=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"op": "extract_image_patches", "ksizes": 2, "strides": 2, "padding": "SAME"},
        {"op": "extract_image_patches", "ksizes": 2, "strides": 2, "padding": "SAME", "grad": 0},
        {"op": "pack_col2patch", "patch_size": 2, "stride": 3},
        {"op": "correlation", "max_displacement": 2, "stride2": 2, "padding": 2},
        {"op": "correlation", "max_displacement": 1, "padding": 1, "grad": 0},
        {"op": "cost_volume", "shifts": [[1, 3, 1], [0, -3, -1]], "metric": "l1", "groups": 2},
    ],
)
def test_the_peers_compute_the_same(fields):
    w = entries.parse({"name": "small", "shape": [2, 6, 7, 9], **fields}).op
    inputs = data.inputs_of(w)
    eager = {name: peer for name, peer in peers.peers(w).items() if "compile" not in name}
    assert len(eager) >= 2
    for name, peer in eager.items():
        assert data.agrees(
            peer(*(inputs if "NumPy" in name else map(data.to_tensor, inputs))), contest.problem(w).expected[0]
        ), name


def test_unseen_shapes_are_new_each_time():
    first, second = ({entry.op for entry in suites.unseen(seed)} for seed in (1, 2))
    assert len(first) == 12 and len(first - second) >= 8
