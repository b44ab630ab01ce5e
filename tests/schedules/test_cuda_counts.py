"""What the default CUDA schedules would spend on an sm_90. `python -m tests.schedules.test_cuda_counts` prints the
counts."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.emulator import counts
from tvmpatch.backends.cuda.codegen import banks
from tvmpatch.bench import suites
from tvmpatch.workloads import entries

SHIFTS = {"op": "correlation", "max_displacement": 4, "padding": 4}
OTHERS = {
    "odd": {"op": "unfold", "shape": [4, 24, 45, 77], "kernel_size": 5, "stride": 2, "padding": 2},
    "dilated": {"op": "unfold", "shape": [2, 48, 65, 65], "kernel_size": 3, "dilation": 2, "padding": 2},
    "half": {"op": "unfold", "shape": [8, 128, 28, 28], "dtype": "float16", "kernel_size": 3, "padding": 1},
    "patch-14": {"op": "unfold", "shape": [8, 3, 518, 518], "kernel_size": 14, "stride": 14},
    "volume": {"op": "unfold", "shape": [2, 8, 16, 32, 32], "kernel_size": 3, "padding": 1},
    "window-5": {"op": "sliding_window", "shape": [2, 32, 40, 60], "kernel_size": 5, "padding": 2},
    "sequence": {"op": "im2sequence", "shape": [16, 64, 8, 100], "kernels": [8, 3], "paddings": [0, 1, 0, 1]},
    "frames": {
        "op": "extract",
        "shape": [16, 1, 64000],
        "kernel_size": 512,
        "stride": 128,
        "padding": 256,
        "pad_mode": "reflect",
    },
    "kitti": {"shape": [2, 64, 47, 155], **SHIFTS},
    "half-flow": {"shape": [4, 64, 96, 128], "dtype": "float16", **SHIFTS},
    "stride2": {"shape": [2, 128, 40, 96], **SHIFTS, "max_displacement": 10, "stride2": 2, "padding": 10},
    "stereo": {"op": "cost_volume", "shape": [1, 32, 96, 312], "shifts": [[0, 1], [-47, 1]]},
}
ROWS = suites.with_gradients(suites.shipped()["model layers"])
UNSEEN = suites.with_gradients([entries.parse({"name": name, **fields}) for name, fields in OTHERS.items()])
PLACED = {  # with few channels, as every access is traced
    "lookup": {"op": "lookup", "shape": [1, 16, 56, 128], "shifts": [-2, 3]},
    "attention": {"op": "na2d", "shape": [4, 56, 56, 2, 32], "kernel_size": 7},
    "deformable": {"op": "sample", "shape": [1, 8, 96, 96], "taps": 9, "weighted": True},
    "heads": {
        "op": "sample",
        "shape": [1, 64, 64, 256],
        "groups": 8,
        "taps": 4,
        "reduce": "sum",
        "channels_last": True,
    },
}
MOVING = suites.with_gradients([entries.parse({"name": name, **fields}) for name, fields in PLACED.items()])


def counted(entry, folder):
    """Of the variant that the call takes; but no variant may spill."""
    trace, variants = counts.trace(entry.op, folder), counts.machine_code(entry.kernel, folder)
    code = variants[trace.name]
    found = {"blocks": trace.blocks, "bank conflicts": trace.bank_conflicts, "sectors": trace.sectors}
    found["spills"] = sum(each.count(r"\b(STL|LDL)") for each in variants.values())
    if entry in MOVING:  # they read their images where they lie
        return found
    if code.count(r"\bSTS"):
        found["in flight"] = code.in_flight
    if entry.op.products:
        found["shared loads"] = code.shared_loads_per_product
    elif entry.op.name == "combine" and entry.op.pad_mode == "zeros":
        found["instructions"] = code.executed(trace.trips) / trace.elements
        found["per element moved"] = found["instructions"] * entry.op.output.nbytes / entry.op.nbytes
    return found


@pytest.mark.breadth
@pytest.mark.parametrize("entry", [*ROWS, *UNSEEN, *MOVING], ids=lambda entry: entry.name)
def test_counts(entry, tmp_path, needs):
    needs("g++")
    found = counted(entry, tmp_path)
    assert found["blocks"] >= 132 and found["bank conflicts"] <= 2 and found["sectors"] <= 2 and not found["spills"]
    assert found.get("in flight", math.inf) >= 8
    assert found.get("shared loads", 0) <= (0.2 if entry.op.name == "cost_volume" else 0.3)
    assert found.get("per element moved", 0) <= 17  # half of what an H100 can issue while it moves a float32
    assert entry.fields["op"] != "fold" or found.get("instructions", 0) <= 36


WIDE = {  # a few queries of these fill shared memory, and one of the last overfills it
    "31x31": {"op": "na2d", "shape": [1, 32, 32, 1, 16], "kernel_size": 31},
    "queries": {"op": "na3d", "shape": [1, 8, 12, 12, 1, 16], "kernel_size": [5, 9, 9], "grad": 1},
    "keys": {"op": "na3d", "shape": [1, 8, 12, 12, 1, 16], "kernel_size": [5, 9, 9], "grad": 2},
    "prime": {"op": "na1d", "shape": [1, 1100, 1, 16], "kernel_size": 1031},
    "lookup": {"op": "lookup", "shape": [1, 8, 12, 12], "shifts": [-55, 56], "pad_mode": "replicate"},
}


@pytest.mark.parametrize("name", WIDE)
@pytest.mark.breadth
def test_a_wide_windows_work_is_in_proportion_to_its_taps(name, tmp_path, needs):
    """The general schedule works a score out again for each channel that it weighs."""
    needs("g++")
    op = entries.parse({"name": name, **WIDE[name]}).op
    trace = counts.trace(op, tmp_path)
    queries_of_a_block = -(-op.points // trace.blocks)
    accesses = np.unique(trace.accesses["block"], return_counts=True)[1].max() / queries_of_a_block
    assert trace.threads >= 128 and accesses <= 12 * op.terms * op.channels


def test_the_counts_show_a_poor_schedule(tmp_path, needs):
    needs("g++")
    rows = {entry.name: entry for entry in ROWS}
    assert counts.trace(rows["vit-b16"].op, tmp_path, {"shared": 0}).sectors > 7
    code = counts.machine_code(rows["pwc-level2"].kernel, tmp_path, {"pixels": 1})["cost_volume_fast"]
    assert code.shared_loads_per_product > 1
    assert counts.machine_code(rows["resnet-56"].kernel, tmp_path, {"each": 1})["extract_fast"].in_flight == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(banks, "best", lambda body, tile, shape, room: banks.dense(shape))
        assert counts.trace(rows["crnn-ocr"].op, tmp_path).bank_conflicts == 32


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for entry in (*ROWS, *UNSEEN, *MOVING):
            print(
                entry.name,
                *(f"{name} {round(value, 2)}" for name, value in counted(entry, Path(scratch)).items()),
                sep=", ",
            )
