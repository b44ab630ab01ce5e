import itertools
import json
import re

import numpy as np
import pytest
import torch

from tests.support import cases_moving
from tvmpatch.backends.cpu import processors
from tvmpatch.bench import baselines, draws, limits, rows, suites, sweep
from tvmpatch.core.plan import Spec, plan
from tvmpatch.measure import contest, data
from tvmpatch.measure.contest import Machine
from tvmpatch.workloads import entries


def test_the_command(cli, tmp_path):
    workload = ["fold", "--shape", "2,3,9,9", "kernel_size=2", "stride=2", "padding=1", "--rounds", 1]
    output = cli("bench", *workload, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png")
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert {"PyTorch eager", "PyTorch view", "NumPy view", "torch.compile", "PyTorch index_add_"} <= set(
        row["baselines"]
    )
    assert row["limit"] > 0 and {"tvmpatch", "torch.compile"} <= set(row["training"]) and "geometric mean" in output
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "no workload is named" in cli("bench", "--only", "nothing", fails=True)


def test_the_limit_of_correlation_is_in_proportion_to_its_work(monkeypatch):
    monkeypatch.setattr(rows, "baselines", lambda *_: {})
    monkeypatch.setattr(
        rows, "race", lambda calls, *_, **__: dict.fromkeys(calls, 2.0) | {("limit", "multiply-adds"): 1.0}
    )
    entry = entries.parse({"name": "small", "op": "correlation", "shape": [1, 4, 8, 8], "padding": 1})
    assert rows.measure(entry, processors.host(), 1).limit == 4 * 8 * 8 * 9 / limits.PRODUCTS


def test_a_wrong_result_stops_it(cli, monkeypatch):
    monkeypatch.setattr(rows, "baselines", lambda w, *_: {"NumPy view": lambda x: x + 1})
    assert "a wrong result from NumPy view" in cli("bench", "unfold", "--shape", "1,1,4,4", "kernel_size=1", fails=True)


def test_the_limit_of_a_copy_writes_all_of_the_result():
    source = data.sample([5000], "uint8")
    for mode, streams in itertools.product(range(len(limits.MODES)), limits.STREAMS):
        sink = data.poisoned([2**18], "uint8")
        limits._built("traffic")(source.ctypes.data, source.nbytes, sink.ctypes.data, sink.nbytes, mode, streams, 2)
        assert np.count_nonzero(sink == 0xA5) <= 256  # the lines at its ends


@pytest.mark.parametrize("seed", range(3))
def test_the_baselines_compute_the_same(seed, monkeypatch):
    monkeypatch.setattr(draws, "MOST_BYTES", 2**18)
    monkeypatch.setattr(draws, "TYPES", {"float32": 4, "uint8": 1})
    for number in range(12):
        drawn = draws.draw(seed, number)
        for w in (drawn.entry.op, *(each.op for each in drawn.entry.op.gradients.values() if drawn.training)):
            inputs, found = data.inputs_of(w), baselines.baselines(w, Machine(), with_torch=False) | baselines.plain(w)
            assert found or w is not drawn.entry.op
            for name, baseline in found.items():
                result = baseline(*(inputs if "NumPy" in name else map(data.to_tensor, inputs)))
                assert baselines.agrees(w, result, contest.problem(w).expected[0]), (name, drawn.description)


@pytest.mark.parametrize("kind", ["lookup", "sample", "attention"])
def test_the_baselines_of_moving_windows_compute_the_same(kind):
    compared = set()
    for seed in range(40):
        function, arrays, options = cases_moving.draw_call(seed, kind, "float32", wild=False)
        w, operands, _ = plan(function, {name: Spec(x.shape, x.dtype.name) for name, x in arrays.items()}, options)
        expected = cases_moving.expected(function, arrays, options)[1].detach().numpy()
        for name, baseline in baselines.plain(w).items():
            result = baseline(*(torch.tensor(arrays[key]).view(each.shape) for key, each in zip(operands, w.inputs)))
            assert baselines.agrees(w, result, expected), (name, seed)
            assert not expected.any() or not baselines.agrees(w, result * 1.01, expected)
            compared.add((name, len(w.size)))
    assert len(compared) == {"sample": 3, "lookup": 6, "attention": 12}[kind]


def test_the_sweep_lists_the_worst_first(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(draws, "MOST_BYTES", 2**18)
    output = cli("bench", "--sweep", 6, "--seed", 4, "--rounds", 1, "--json", tmp_path / "out.json")
    listed = json.loads((tmp_path / "out.json").read_text())["rows"]
    printed = [float(each) for each in re.findall(r"^ *(\d+\.\d\d)x ", output, re.MULTILINE)]
    assert printed == sorted(round(row["speedup"], 2) for row in listed) and len(printed) == 6
    assert [row["call"] for row in listed] == [draws.draw(4, number).description for number in range(6)]
    assert "takes no workload" in cli("bench", "--sweep", 1, "--unseen", fails=True)
    monkeypatch.setattr(
        baselines, "plain", lambda w, device: {"PyTorch wrong": lambda *x: torch.full(w.output.shape, 99.0)}
    )
    with pytest.raises(RuntimeError, match="disagree"):
        sweep.measure(draws.draw(4, 0)._replace(training=False), 1, processors.host())


def test_the_sweep_varies_everything():
    drawn = [draws.draw(0, number) for number in range(400)]
    ops = [each.entry.op for each in drawn if each.entry.fields["op"] in draws.FUNCTIONS]
    assert {each.entry.fields["op"] for each in drawn} == {*draws.FUNCTIONS, *draws.MOVING}
    assert {w.dtype for w in ops} == set(draws.TYPES) and {len(w.axes) for w in ops} == {1, 2, 3}
    assert {1, 1024} <= {axis.kernel for w in ops for axis in w.axes}
    assert all({getattr(each, flag) for each in drawn} == {False, True} for flag in draws.Draw._fields[1:])


def test_every_rival_gets_used_pages(python):
    script = """
        import resource, sys, tvmpatch.cli
        sys.argv[1:] = "bench extract --shape 1,1,4 kernel_size=1 --rounds 1".split()
        tvmpatch.measure.data.has_torch = lambda: False
        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            b"x" * 2**26
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        fresh = min(faults(), faults())
        try:
            tvmpatch.cli.main()
        finally:
            print(min(faults(), faults()) < fresh / 4)
    """
    assert python(script).endswith("True")


def test_unseen_shapes_are_new_each_time():
    first, second = ({entry.op for entry in suites.unseen(seed)} for seed in (1, 2))
    assert len(first) == 12 and len(first - second) >= 8


@pytest.mark.breadth
def test_the_rows_that_only_a_gpu_has_agree_with_their_baselines(monkeypatch):
    """FlexAttention has no gradients on a CPU, and is slow to compile, so its mask is checked without the compiler."""
    import torch

    from tvmpatch.backends import CPU
    from tvmpatch.bench import layers
    from tvmpatch.bench.baselines import extensions

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    (row,) = layers.measure("flow", layers.layers.correlation([1, 4, 9, 12], 2, 2, "float16"), CPU, 1)
    assert {"tvmpatch", "banded product"} <= set(row.training)
    layer = layers.layers.neighbourhood_attention([1, 3, 5, 6, 2, 16], [2, 3, 4])
    flex = extensions.neighbourhood_attention([3, 5, 6], [2, 3, 4])["FlexAttention"]
    torch.testing.assert_close(flex(*layer.inputs), layer.ours(*layer.inputs))
