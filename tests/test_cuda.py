"""The CUDA kernels, with no GPU: emulated, and compiled by nvcc."""

import itertools
import random
import re

import cases
import emulator
import numpy as np
import pytest
import stress

from tvmpatch import compiler
from tvmpatch.bench import suites
from tvmpatch.core import targets
from tvmpatch.core.dtypes import DTYPES
from tvmpatch.runtime import toolchain
from tvmpatch.tuning.kit import conformance_cases
from tvmpatch.workloads import entries

ORDERS = ["".join(order) for order in itertools.permutations("ncko")]
CASES = [
    *((kind, dtype, order) for kind in ("extract", "combine") for order, dtype in zip(ORDERS, itertools.cycle(DTYPES))),
    *((kind, dtype, None) for kind in ("cost_volume", "gradient") for dtype in cases.REAL),
    *((kind, dtype, None) for kind in ("aggregate", "scaled extract") for dtype in ("float16", "bfloat16", "float32")),
]
MODELS = suites.shipped()["model layers"]


@pytest.fixture(autouse=True)
def cpp(needs):
    needs("g++")


@pytest.mark.parametrize(("seed", "choice"), list(enumerate(CASES)), ids=str)
def test_every_operator_order_and_type_on_the_default_schedule(seed, choice, tmp_path):
    case = cases.draw(seed, *choice, style="small")
    emulator.check(case, case.op.exact, {}, tmp_path)


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_random_schedules(seed):
    stress.check(seed, cuda=True)


@pytest.mark.parametrize("seed", range(4, 244, 20))
def test_blending_in_place(seed):
    stress.check(seed, cuda=True)


def test_a_sample_of_conformance(root, tmp_path):
    for fields, inputs, expected in random.Random(0).sample(
        list(conformance_cases(root / "tests" / "conformance")), 24
    ):
        entry = entries.parse(fields)
        named = dict(zip(entry.inputs, inputs))
        program = emulator.build(emulator.source(entry.kernel, {}, tmp_path), tmp_path)
        result = emulator.run(program, entry.op, entry.kernel, [named[name] for name in entry.plan.operands])
        np.testing.assert_allclose(result.reshape(expected.shape), expected, 1e-5, 1e-5, err_msg=fields["name"])


@pytest.mark.parametrize(
    ("pattern", "replacement", "error", "message"),
    [
        (r"__syncthreads\(\);", "", AssertionError, "nan location"),
        (r"= a\[", "= a[1 + ", emulator.Fault, "heap-buffer-overflow"),
        (r"(second_shared\w*)\[(\d+)\];", r"\1[\2 - 1];", emulator.Fault, "global-buffer-overflow"),
        (r"__syncthreads\(\);", "if (threadIdx.x) __syncthreads();", emulator.Fault, "only some"),
    ],
)
def test_the_emulator_catches_a_broken_kernel(pattern, replacement, error, message, tmp_path):
    a = np.random.default_rng(0).random((1, 4, 9, 40), np.float32)
    shifts = [range(-1, 2)] * 2
    w = cases.planned("cost_volume", {"shifts": shifts}, a=a, b=a)
    case = cases.Case("broken", w, [a, a], cases.oracle.cost_volume(a, a, shifts))
    with pytest.raises(error, match=message):
        emulator.check(case, w.exact, {}, tmp_path, lambda text: re.sub(pattern, replacement, text))


def test_the_emulator_catches_a_misaligned_vector(tmp_path):
    x = np.ones((1, 2, 8, 8), np.float32)
    w = cases.planned("extract", {"kernel_size": 1}, x=x)
    case = cases.Case("misaligned", w, [x], x)
    with pytest.raises(emulator.Fault, match="misaligned"):
        emulator.check(case, w.exact, {}, tmp_path, lambda text: text.replace("% 16 == 0", "% 1 == 0"))


def test_the_kernels_have_the_shape_that_makes_them_fast():
    sources = {entry.name: compiler.listing(entry.kernel, emulator.TARGET, {}) for entry in MODELS}
    assert all("*(uint4*)(out" in sources[name] for name in ("resnet-56", "local-window-3", "deepfill"))
    assert "*(uint4*)(image" in sources["deepfill"]
    assert all("__shared__" in sources[name] for name in ("local-window-3", "crnn-ocr", "flownetc", "pwc-level2"))
    assert not any("atomic" in source for source in sources.values())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_nvcc_compiles_the_defaults_with_no_spills(arch, needs, tmp_path):
    needs("nvcc")
    kernels = [entry.kernel for entry in MODELS]
    kernels += [each.op for kernel in kernels if kernel.name == "cost_volume" for each in kernel.gradients.values()]
    for i, kernel in enumerate(kernels):
        compiler.emit(kernel, targets.cuda(arch), {}, tmp_path / f"kernel{i}")
    flags = [f"-arch={arch}", f"-I{toolchain.RUNTIME}", "-cubin", "-Xptxas=-v"]
    report = toolchain.execute(*toolchain.nvcc(), *flags, *tmp_path.glob("*.cu"), cwd=tmp_path)
    spills = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert spills == [("0", "0", "0")] * 2 * len(kernels)


@pytest.mark.parametrize("seed", range(3))
def test_nvcc_builds_the_blend(seed, needs, tmp_path):
    needs("nvcc")
    library = compiler.build(cases.draw_blend(seed)[0], targets.cuda("sm_80"), {}, tmp_path)
    assert "tvmpatch_kernel" in toolchain.execute("nm", "-D", "--defined-only", library)


@pytest.mark.parametrize("seed", range(6))
def test_nvcc_builds_a_library_of_each_kind(seed, needs, tmp_path):
    needs("nvcc")
    case = cases.draw(seed, cases.KINDS[seed], ["uint8", "int64", "float16", "bfloat16", "float64", "float16"][seed])
    library = compiler.build(case.op.generic, targets.cuda("sm_80"), {}, tmp_path)
    assert "tvmpatch_kernel" in toolchain.execute("nm", "-D", "--defined-only", library)
