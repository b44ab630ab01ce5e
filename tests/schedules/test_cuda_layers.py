"""The layers' CUDA kernels, against hand-written ones that were timed on an H100. `python -m
tests.schedules.test_cuda_layers` prints the counts."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.support import cases, cases_moving, emulator
from tests.support.emulator import counts
from tvmpatch import compiler
from tvmpatch.backends.cuda import driver
from tvmpatch.workloads import entries


def operators(**fields):
    return [entry.op for entry in entries.parse_all([{"name": "row", **fields}], "the rows")]


LEVELS = [[100, 152], [50, 76], [25, 38], [13, 19]]
(ATTENTION,) = operators(op="multi_scale_deformable_attn", shape=[2, 20197, 8, 32], value_spatial_shapes=LEVELS)
*_, STORED = operators(op="CorrBlock", shape=[1, 256, 55, 128], stored=True)
*_, ON_DEMAND = operators(op="CorrBlock", shape=[1, 256, 55, 128])
(WARP,) = operators(op="sample", shape=[8, 3, 436, 1024], reduce="sum")


class Yardstick(NamedTuple):
    """A hand-written kernel's counts, and our kernels that do its work."""

    ops: list
    loaded: float  # millions of sectors, by the profiler
    added: float  # the sectors that it adds to atomically, by its structure
    instructions: float  # for a multiply-add of its inner loop, or if it has none, for a thread


# A form of the hand-written kernel that first chains the points by pixel adds to far fewer, and is 1.4x as fast.
EVERY_CORNER = 2 * 20197 * 8 * 16 * 4 * 4 / 1e6
WINDOWS_ROWS = 7040 * 4 * 10 * (1 + 9 / 8) / 1e6
QUERIES_AND_BOXES = (7040 * 4 + 112 * (17**2 + 13**2 + 11**2 + 10**2)) * 32 / 1e6
SHIFTED_ROWS = 8 * 436 * 1024 / 32 * 3 * (4 + 5) * 2 / 1e6
YARDSTICKS = {
    "attention": Yardstick([ATTENTION], 75, 0, 236 / 64),
    "attention's gradients": Yardstick([ATTENTION.all_gradients.op], 76, EVERY_CORNER, 367 / 64),
    "stored pairs": Yardstick([STORED], 0.48, 0, 866),
    "adding to pairs": Yardstick([STORED.gradients["pairs"].op.become("add_to_pairs")], 0.29, WINDOWS_ROWS, 937),
    "on demand": Yardstick([ON_DEMAND], 3.9, 0, 594 / 512),
    "on demand's gradients": Yardstick(
        [ON_DEMAND.gradients[name].op for name in "ab"], 4.6, QUERIES_AND_BOXES, 297 / 256
    ),
    "warp": Yardstick([WARP], 11.4, 0, 127),
    "warp's adjoint": Yardstick([WARP.gradients["image"].op], 2.2, SHIFTED_ROWS, 152),
}
ROUNDS = 7  # of the loop in which a thread adds to pairs, two at a time


def instructions(op, code):
    """Counted as for its yardstick."""
    if op.name == "add_to_pairs":
        return code.instructions + (ROUNDS - 1) * code.loops[0].instructions
    if op.channels > 3:
        return code.instructions_per_product
    return code.instructions


def counted(yardstick, folder):
    found = {"loaded": 0, "added": 0, "instructions": 0, "spills": 0, "launches": 0}
    for op in yardstick.ops:
        trace, variants = counts.trace(op, folder, EMULATOR_SAMPLE="8"), counts.machine_code(op.exact, folder)
        code = variants[trace.name]
        found["loaded"] += trace.moved(stores=False) / 1e6
        found["added"] += trace.moved(stores=True) / 1e6 if code.count(r"\bRED") else 0
        found["instructions"] = max(found["instructions"], instructions(op, code))
        found["spills"] += sum(each.count(r"\b(STL|LDL)") for each in variants.values())
        found["launches"] += sum(bool(each.count("LDG")) for name, each in variants.items() if "fast" in name)
    return found


@pytest.fixture(autouse=True)
def cpp(needs):
    needs("g++")


@pytest.mark.parametrize("name", YARDSTICKS)
@pytest.mark.breadth
def test_counts(name, tmp_path):
    yardstick = YARDSTICKS[name]
    found = counted(yardstick, tmp_path)
    assert 0 < found["loaded"] <= 1.3 * yardstick.loaded and found["added"] <= 1.3 * yardstick.added
    assert found["instructions"] <= 1.5 * yardstick.instructions and not found["spills"]
    assert found["launches"] == len(yardstick.ops)  # besides clearing, which loads nothing


@pytest.mark.parametrize("flow", ["smooth", "wild", "outside"])
def test_boxes_of_several_chunks_and_tiles(flow, tmp_path):
    generator, options = np.random.default_rng(0), {"size": (19, 21), "levels": 2, "radius": 4, "dtype": "float32"}
    moves = {"smooth": 0.25, "wild": generator.integers(-80, 80, (1, 2, 9, 11)) / 4, "outside": 100}[flow]
    arrays = {"a": generator.random((1, 1, 99, 32), "f"), "b": generator.random((1, 1, 489, 32), "f")}
    arrays["coords"] = np.float32(np.indices((9, 11))[None, ::-1] + moves)
    op, (leaves, costs) = (
        cases.planned("pyramid_lookup", options, **arrays),
        cases_moving.expected("pyramid_lookup", arrays, options),
    )
    known = {"centres": arrays["coords"], "d_out": generator.uniform(-1, 1, costs.shape).astype("f")} | arrays
    costs.backward(costs.new_tensor(known["d_out"]))
    calls = [(op, ("a", "b", "centres"), costs.detach()), *((*op.gradients[x][:2], leaves[x].grad) for x in "ab")]
    for each, names, expected in calls:
        assert compiler.decide(each.exact, emulator.TARGET, {})["algorithm"] == "boxes"
        case = cases.Case(each.key, each, [known[name] for name in names], expected.numpy())
        emulator.check(case, each.exact, {}, tmp_path)


def test_a_wild_flow_multiplies_no_more_than_all_pairs():
    """A box has at most a level's pixels, and each tile walks it once."""
    script = compiler.script(ON_DEMAND.exact, emulator.TARGET, {})
    (chunks,) = re.findall(r'T.serial\(T.int64\((\d+)\), annotations={"Bounded"', script)
    assert int(chunks) * 128 == 55 * 128


def test_before_sm_90_a_warps_atomics_lie_side_by_side():
    op = ATTENTION.gradients["image"].op.exact
    early, late = (
        compiler.listing(op, driver.target_for(each), {}).partition("__global__")[2] for each in ("sm_80", "sm_90")
    )
    assert "add_lanes" in late and "add_lanes" not in early and "% 32)" in early


def test_the_emulator_catches_a_missed_shuffle(tmp_path):
    function, arrays, options = (
        "sample",
        {"image": np.ones((1, 3, 32), "f"), "positions": np.ones((1, 1, 1, 1, 9), "f")},
        {},
    )
    op = cases.planned(function, options | {"channels_last": True}, **arrays).gradients["positions"].op
    case = cases.Case("ones", op, [np.ones(each.shape, "f") for each in op.inputs], np.zeros(op.output.shape))
    emulator.check(case, op.exact, {}, tmp_path)
    with pytest.raises(emulator.Fault, match="missed a shuffle"):
        emulator.check(
            case, op.exact, {}, tmp_path, lambda text: text.replace("value += __shfl", "if (threadIdx.x) __shfl")
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for row, its_own in YARDSTICKS.items():
            print(row, {key: round(value, 2) for key, value in counted(its_own, Path(scratch)).items()}, its_own[1:])
