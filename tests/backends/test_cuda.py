"""The CUDA kernels, with no GPU: emulated, and compiled by NVRTC."""

import itertools
import os
import random
import re
import shutil
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

from tests import stress
from tests.support import cases, cases_moving, emulator
from tvmpatch import compiler
from tvmpatch.backends.cuda import driver, nvrtc
from tvmpatch.backends.cuda.codegen import variants
from tvmpatch.core.dtypes import DTYPES
from tvmpatch.core.op import OPS
from tvmpatch.measure import conformance

ORDERS = ["".join(order) for order in itertools.permutations("ncko")]
BLOCK = {"size": (3, 3), "levels": 1, "radius": 1, "dtype": "float64"}
CASES = [
    *((kind, dtype, order) for kind in ("extract", "combine") for order, dtype in zip(ORDERS, itertools.cycle(DTYPES))),
    *((kind, dtype, None) for kind in ("cost_volume", "gradient") for dtype in cases.REAL),
    *((kind, dtype, None) for kind in ("aggregate", "scaled extract") for dtype in ("float16", "bfloat16", "float32")),
]


@pytest.fixture(autouse=True)
def cpp(needs):
    needs("g++")


@pytest.mark.parametrize(("seed", "choice"), list(enumerate(CASES)), ids=str)
def test_every_operator_order_and_type_on_the_default_schedule(seed, choice, tmp_path):
    case = cases.draw(seed, *choice, style="small")
    emulator.check(case, case.op.exact, {}, tmp_path, which="small" if seed % 3 == 0 else "fast")


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_random_schedules(seed):
    stress.check(seed, cuda=True)


@pytest.mark.parametrize("seed", range(4, 244, 20))
def test_blending_in_place(seed):
    stress.check(seed, cuda=True)


def test_a_sample_of_conformance(root, tmp_path):
    for case in random.Random(0).sample(list(conformance.read(root / "tests" / "conformance")), 12):
        forward, *gradients = case.ops
        known = dict(zip([*(buffer.name for buffer in forward.inputs), "d_out"], case.inputs))
        operands = [[buffer.name for buffer in forward.inputs], *(each.operands for each in forward.gradients.values())]
        for op, names, expected in zip([forward, *gradients], operands, case.expected):
            result = emulator.run(emulator.build(op.exact, {}, tmp_path), op, op.exact, [*map(known.get, names)])
            np.testing.assert_allclose(result.reshape(expected.shape), expected, 1e-5, 1e-5, err_msg=case.name)


@pytest.mark.parametrize("which", ["small", "fast"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 32, 6, 36), {"shifts": [range(-4, 5)] * 2}),
        ((1, 19, 5, 35), {"shifts": [range(-4, 5, 2), range(20, -21, -2)], "metric": "l1"}),
        ((1, 2, 20, 50), {"shifts": [range(2), range(-3, 4)], "kernel_size": (5, 25), "padding": "same"}),
    ],
)
@pytest.mark.breadth
def test_a_cost_volume_of_several_tiles_with_its_gradients(shape, options, which, tmp_path):
    a, b = np.random.default_rng(0).random((2, *shape), np.float32)
    w = cases.planned("cost_volume", options, a=a, b=b)
    known = {"a": a, "b": b, "d_out": np.random.default_rng(1).random(w.output.shape, np.float32)}
    calls = [(w, "ab"), *(each[:2] for each in w.gradients.values())]
    results = cases.oracle.cost_volume(a, b, **options), *cases.oracle.cost_volume_grad(known["d_out"], a, b, **options)
    for (op, names), expected in zip(calls, results, strict=True):
        case = cases.Case(op.key, op, [known[name] for name in names], expected)
        emulator.check(case, op.exact, {}, tmp_path, which=which)


def test_a_small_constant_of_double_precision_keeps_its_digits(tmp_path):
    a = np.ones((1, 300_000, 1))
    w = cases.planned("cost_volume", {"shifts": [range(1)], "normalize": True}, a=a, b=a)
    assert abs(emulator.run(emulator.build(w.exact, None, tmp_path), w, w.exact, [a, a]).item() - 1) < 1e-15


def test_launches(root):
    environment = os.environ | {"LD_LIBRARY_PATH": str(emulator.program("libcuda.so.1").parent)}
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", "tests/support/emulator/launches.py"]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("pattern", "replacement", "error", "message"),
    [
        (r"__syncthreads\(\);", "", AssertionError, "nan location"),
        (r"= a\[", "= a[1 + ", emulator.Fault, "heap-buffer-overflow"),
        (r"(second_shared\w*)\[(\d+)\];", r"\1[\2 - 8];", emulator.Fault, "global-buffer-overflow"),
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
    x = np.ones((1, 8, 8, 8), np.float32)
    w = cases.planned("extract", {"kernel_size": 1, "channels_last": True, "order": "nokc"}, x=x)
    with pytest.raises(emulator.Fault, match="misaligned"):
        emulator.check(
            cases.Case("odd", w, [x], x), w.exact, {}, tmp_path, lambda text: text.replace("(out +", "(out + 1 +")
        )


def test_long_windows_and_repeated_padding_have_their_own_algorithms():
    x = np.empty((1, 32, 64, 128), np.float32)
    boxes = cases.planned("cost_volume", {"shifts": [range(-3, 4)] * 2, "kernel_size": 9}, a=x, b=x)
    mirrored = cases.planned("extract", {"kernel_size": 5, "padding": 2, "pad_mode": "reflect"}, x=x)
    ops = boxes, boxes.gradients["b"].op, mirrored.gradients["image"].op
    assert [compiler.decide(op.exact, emulator.TARGET, {})["algorithm"] for op in ops] == ["separable"] * 2 + ["rim"]
    assert not any(
        each.scratch
        for op in ops
        for each in variants(op.exact, emulator.TARGET, compiler.scheduler(op.exact, emulator.TARGET, {}))
    )


@pytest.mark.breadth
@pytest.mark.parametrize(("major", "arch"), [(12, "sm_70"), (12, "sm_90"), (13, "sm_75"), (13, "sm_120")])
def test_nvrtc_builds_every_operator_with_no_toolkit(major, arch, tmp_path, monkeypatch):
    (chosen,) = (each for each in nvrtc.installed() if each.major == major)
    (tmp_path / "bin").mkdir()
    for name in ("gcc", "as", "ld"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(nvrtc, "installed", lambda: [chosen])
    seed, types = int(arch[3:]), ["uint8", "int64", "float16", "bfloat16", "float64", "float16"]
    ops = [cases.draw(seed, kind, dtype, style="small").op for kind, dtype in zip(cases.KINDS, types)]
    ragged, blend = cases.draw_ragged(seed).op, cases.draw_blend(seed)[0]
    ops += [ragged, *(each.op for each in ragged.gradients.values()), ops[2].replace(metric="l1").become("l1_slope")]
    ops += [cases_moving.draw(seed, kind).op for kind in cases_moving.KINDS[:3]]
    attention = cases.planned(
        "na1d", {"kernel_size": 3}, **dict.fromkeys(("query", "key", "value"), np.ones((1, 9, 2, 8)))
    )
    ops += [attention, attention.all_gradients.op]
    ops += [cases_moving.draw(seed, kind).op for kind in cases_moving.LAYERS]
    pairs = cases.planned("pairs_lookup", BLOCK, pairs=np.ones((1, 6, 9)), coords=np.ones((1, 2, 2, 3)))
    ops += [pairs, pairs.become("add_to_pairs", result="pairs")]
    image, flow = np.ones((1, 2, 4, 5)), np.ones((1, 2, 4, 5))
    ops += [cases.planned("softsplat", {"mode": mode}, input=image, flow=flow) for mode in ("sum", "avg")]
    scores = cases.planned("na1d_qk", {"kernel_size": 3}, query=image, key=image, rpb=np.ones((2, 5)))
    ops += [scores, scores.gradients["bias"].op, *(cases_moving.extended_attention(seed + i).op for i in range(2))]
    kernels = [
        *(op.generic if major == 12 else op.exact for op in ops),
        blend,
        blend.become("cut", weights=None, reduce="sum"),
    ]
    assert {kernel.name for kernel in kernels} == {name for name, op in OPS.items() if "tvmpatch." in op.__module__}
    for kernel in kernels:
        assert arch.encode() in compiler.build(kernel, driver.target_for(arch), {}, tmp_path).read_bytes()


def test_the_choice_of_nvrtc(monkeypatch):
    early, late = nvrtc.installed()
    assert nvrtc.find(driver.target_for("sm_90a")) is early
    monkeypatch.setattr(nvrtc, "installed", lambda: [late])
    with pytest.raises(RuntimeError, match=r"cannot build for sm_70: NVRTC 13\.\d builds for sm_75 to"):
        nvrtc.find(driver.target_for("sm_70"))


@pytest.mark.parametrize(
    ("gpu", "code"), [("sm_103", "sm_100"), ("sm_121", "sm_120"), ("sm_110", "compute_100"), ("sm_130", "compute_120")]
)
def test_a_gpu_that_nvrtc_does_not_know(gpu, code, tmp_path, monkeypatch):
    early, late = nvrtc.installed()
    monkeypatch.setattr(early, "architectures", ["sm_80", "sm_90", "sm_100", "sm_120"])
    assert nvrtc.code_for(driver.target_for(gpu), early.architectures) == code
    assert nvrtc.find(driver.target_for(gpu)) is (late if gpu in late.architectures else early)
    monkeypatch.setattr(driver, "version", lambda: (12, 8))  # a driver that cannot run the later one's code
    kernel = cases.draw(0, "extract", style="small").op.exact
    library = compiler.build(kernel, driver.target_for(gpu), {}, tmp_path).read_bytes()
    assert (f"-arch {code} " if code.startswith("sm") else f".target sm_{code[8:]}").encode() in library


def test_nvrtc_is_found_outside_pythons_packages(python):
    (folder,) = {file.locate().parent for file in metadata.files("nvidia-cuda-nvrtc-cu12") if ".so" in file.name}
    script = """
        import ctypes, sys
        ctypes.CDLL("libnvrtc.so.12")
        sys.modules["nvidia"] = None
        from tvmpatch.backends.cuda import nvrtc
        print(*nvrtc.installed())
    """
    assert python(script, LD_LIBRARY_PATH=folder) == "NVRTC 12.9"
