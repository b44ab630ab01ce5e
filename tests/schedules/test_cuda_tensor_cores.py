"""Attention and correlation on tensor cores, against hand-written kernels that were timed on an H100. `python -m
tests.schedules.test_cuda_tensor_cores` prints the counts."""

import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests import stress
from tests.schedules.test_cuda_layers import operators
from tests.support import cases, cases_moving, emulator
from tests.support.emulator import counts
from tvmpatch import compiler
from tvmpatch.backends.cuda import driver


class Yardstick(NamedTuple):
    op: object  # Our last launch for it does the hand-written kernel's work.
    loaded: float | None  # millions of sectors
    instructions: float  # in its inner loop, for 32 columns of attention or for one row of a correlation


def attention(shape, kernel_size, loaded, instructions, dtype="float16"):
    (op,) = operators(op=f"na{len(shape) - 3}d", shape=shape, kernel_size=kernel_size, dtype=dtype)
    ops = {"": op, "'s queries": op.gradients["query"].op, "'s keys": op.all_gradients.op}
    halved = (count / 2 for count in instructions)  # the hand-written loop takes 64 columns
    return dict(zip(ops, map(Yardstick, ops.values(), loaded or [None] * 3, halved)))


def correlation(shape, reach, step, loaded, instructions):
    (op,) = operators(
        op="correlation", shape=shape, max_displacement=reach, padding=reach, stride2=step, dtype="float16"
    )
    ops = {"": op, "'s first gradient": op.gradients["a"].op, "'s second gradient": op.gradients["b"].op}
    return dict(zip(ops, map(Yardstick, ops.values(), loaded, instructions)))


# Attention's sectors are the profiler's, where it ran. Correlation's follow from the kernels' structure.
ROWS = {
    "7x7": attention([64, 56, 56, 2, 32], 7, [9.9, 13.2, 12.2], [558, 520, 620]),
    "31x31": attention([1, 128, 128, 8, 128], 31, [68, 73, 77], [873, 819, 985]),
    "bfloat16": attention([16, 64, 64, 6, 64], 7, None, [645, 623, 739], "bfloat16"),
    "3-D": attention([1, 16, 32, 32, 8, 64], [5, 9, 9], None, [645, 623, 739]),
    "1-D": attention([4, 8192, 8, 64], 255, None, [645, 623, 739]),
    "flownetc": correlation([8, 256, 48, 64], 20, 2, [4.49, 4.76, 7.41], [643, 614, 806]),
    "pwc-level4": correlation([8, 96, 28, 64], 4, 1, [0.54, 0.43, 0.53], [246, 203, 234]),
}
YARDSTICKS = {row + kernel: each for row, kernels in ROWS.items() for kernel, each in kernels.items()}


def counted(yardstick, folder):
    op = yardstick.op
    code = max(each for each in counts.machine_code(op.exact, folder).items() if "fast" in each[0])[1]
    step = code.tensor_core_step
    found = {"instructions": step.instructions, "products": step.count("HMMA"), "spills": step.count(r"\b(STL|LDL)")}
    found["atomics"] = code.count(r"(?<!BAR\.)\b(RED|ATOM)")
    if yardstick.loaded:
        trace = counts.trace(op, folder, EMULATOR_SAMPLE="8")
        found |= {"loaded": trace.moved(stores=False) / 1e6, "stored": trace.moved(stores=True) / 1e6}
    return found


@pytest.fixture(autouse=True)
def cpp(needs):
    needs("g++")


@pytest.mark.breadth
@pytest.mark.parametrize("name", YARDSTICKS)
def test_counts(name, tmp_path):
    yardstick = YARDSTICKS[name]
    found = counted(yardstick, tmp_path)
    assert found["products"] and not found["atomics"] and found["spills"] <= found["instructions"] / 50
    assert found["instructions"] <= 1.5 * yardstick.instructions
    assert not yardstick.loaded or 0 < found["loaded"] <= 1.3 * yardstick.loaded


@pytest.mark.parametrize("seed", range(11, 171, 20))
def test_seeded_bands(seed):
    stress.check(seed, cuda=True)


def test_bands_are_the_default_for_many_channels_on_tensor_cores():
    def algorithm(channels, arch="sm_80", dtype="float16"):
        (op,) = operators(op="correlation", shape=[1, channels, 9, 16], max_displacement=2, padding=2, dtype=dtype)
        return compiler.decide(op.exact, driver.target_for(arch), {}).get("algorithm", "direct")

    assert algorithm(96) == algorithm(256, dtype="bfloat16") == "bands"
    assert algorithm(32) == algorithm(96, "sm_75") == algorithm(96, dtype="float32") == "direct"


@pytest.mark.parametrize(("spoilt", "poison"), [("value", math.nan), ("key", math.inf), ("d_out", math.nan)])
def test_a_nan_reaches_only_the_windows_that_hold_it(spoilt, poison, tmp_path):
    arrays, expected = cases_moving.spoilt_attention(spoilt, poison, "float16")
    query, key, value, d_out = arrays.values()
    op = cases.planned("na2d", {"kernel_size": 3}, query=query, key=key, value=value)
    result, (d_value, d_query, d_key) = (
        emulator.run(emulator.build(each.exact, {}, tmp_path), each, each.exact, inputs)
        for each, inputs in ((op, [value, query, key]), (op.all_gradients.op, [d_out, value, query, key]))
    )
    for own, clean in zip((result, d_query, d_key, d_value), expected):
        np.testing.assert_allclose(own.reshape(clean.shape)[np.isfinite(clean)], clean[np.isfinite(clean)], 2e-3, 2e-3)
    assert not np.isfinite(d_query).all()


def attending(channels, dtype, size=(5, 7), kernel=3, spread=1):
    """The cases of attention and of its gradients."""
    generator, options = np.random.default_rng(0), {"kernel_size": [kernel] * len(size)}
    query, key, value, d_out = generator.uniform(-1, 1, (4, 1, *size, 1, channels)).astype(cases.numpy_type(dtype))
    arrays = {"query": query * spread, "key": key, "value": value}
    options |= {"stride": [1] * len(size), "dilation": [1] * len(size), "is_causal": [False] * len(size)}
    op = cases.planned(f"na{len(size)}d", options, **arrays)
    leaves, result = cases_moving.expected(f"na{len(size)}d", arrays, options)
    result.backward(result.new_tensor(d_out.astype(float)))
    gradients = np.concatenate([leaves[name].grad.ravel() for name in ("value", "query", "key")])
    inputs = [value, arrays["query"], key]
    return (
        cases.Case(op.key, op, inputs, result.detach().numpy()),
        cases.Case(op.key, op.all_gradients.op, [d_out, *inputs], gradients),
    )


def test_a_peak_that_keeps_rising(tmp_path):
    for case in attending(16, "float64", (150,), 140, spread=200):
        emulator.check(case, case.op.exact, {}, tmp_path)


@pytest.mark.breadth
@pytest.mark.parametrize(("channels", "dtype"), [(256, "bfloat16"), (128, "float32"), (256, "float64")])
def test_wide_heads(channels, dtype, tmp_path):
    for case in attending(channels, dtype):
        listing = compiler.listing(case.op.exact, emulator.TARGET, {})
        assert ("in_dynamic_shared(" in listing.partition("__global__")[2]) == (dtype == "float64")
        emulator.check(case, case.op.exact, {}, tmp_path)
        assert counts.compiled(listing, tmp_path)


@pytest.mark.breadth
def test_before_sm_80_the_same_tiles_take_plain_products(tmp_path, monkeypatch):
    monkeypatch.setattr("tvmpatch.schedules.cuda.hardware._capability", lambda _: 75)
    monkeypatch.setattr(emulator, "rounds_weights", lambda _: False)
    for case in attending(24, "float16"):
        kernels = compiler.listing(case.op.exact, emulator.TARGET, {}).partition("__global__")[2]
        assert "from_lane(" in kernels and "multiply(" not in kernels and "start_copy" not in kernels
        emulator.check(case, case.op.exact, {}, tmp_path)


def test_the_emulator_catches_a_copy_that_is_not_waited_for(tmp_path):
    case, _ = attending(16, "float16")
    with pytest.raises((emulator.Fault, AssertionError)):
        emulator.check(case, case.op.exact, {}, tmp_path, lambda text: text.replace("wait_for_copies();", ""))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for row, its_own in YARDSTICKS.items():
            print(row, {key: round(value, 2) for key, value in counted(its_own, Path(scratch)).items()}, its_own[1:])
