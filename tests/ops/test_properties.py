"""Seeded random calls against the oracle."""

import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvmpatch
from tests import stress
from tests.support import cases, harness, oracle
from tvmpatch.backends.cpu import processors

seeds = st.integers(0, 2**32)


@pytest.mark.parametrize("seed", range(150))
def test_random_call_on_a_random_schedule(seed):
    stress.check(seed)


@pytest.mark.parametrize("seed", [600, 3561, 5748])  # LLVM's masked store; an index below 0; all filled
def test_calls_that_found_faults(seed):
    stress.check(seed, style="small")


@pytest.mark.parametrize("seed", range(12))
def test_windows_one_column_wide(seed, tmp_path):
    """They have a schedule of their own, which few random calls reach."""
    rng = random.Random(seed)
    x = cases.values(rng, (2, 16, 7, rng.choice((5, 16, 33, 70))), rng.choice(("float32", "float64")))
    options = {
        "kernel_size": (rng.choice((1, 2, 3, 6)), 1),
        "padding": rng.choice((0, 1)),
        "order": rng.choice(("nock", "onck")),
    }
    w = cases.planned("extract", options, x=x)
    case = cases.Case(w.key, w, [x], oracle.extract(x, **options))
    harness.run_on_cpu(case, w.generic if seed % 3 == 0 else w.exact, processors.host(), {}, tmp_path)


@pytest.mark.parametrize(
    ("shifts", "window", "rows", "threads"),
    [
        (range(-4, 5), {}, 3, 1),
        (range(-4, 5), {}, 4, 5),
        (range(-1, 2), {}, 3, 2),
        (range(-6, 7, 2), {}, 2, 3),
        (range(6, -7, -3), {}, 4, 2),
        (range(0, 16, 4), {"stride": 2}, 3, 7),
        (range(3, -4, -1), {"kernel_size": 3}, 4, 40),
    ],
)
def test_rows_that_share_loads_and_a_ring(shifts, window, rows, threads, tmp_path):
    """Few random calls are large enough to be shared out among threads."""
    a, b = (cases.values(random.Random(seed), (2, 6, 47, 150), "float32") for seed in range(2))
    options = {"shifts": [shifts, range(-2, 3)], "groups": 2, **window}
    w = cases.planned("cost_volume", options, a=a, b=b)
    case, decisions = cases.Case(w.key, w, [a, b], oracle.cost_volume(a, b, **options)), {"rows": rows}
    kernel = w.generic if threads % 2 else w.exact
    harness.run_on_cpu(case, kernel, processors.host(), decisions | {"task_columns": 64}, tmp_path, threads)


@pytest.mark.skipif(processors.host().machine != "x86_64", reason="only x86-64 streams")
@pytest.mark.parametrize(
    ("dtype", "width", "order"),
    [
        ("float32", 112, "ncko"),
        ("float32", 36, "ncko"),
        ("float32", 56, "ncok"),
        ("float32", 301, "ncko"),
        ("float64", 129, "ckno"),
        ("uint8", 1031, "ncko"),
        ("complex64", 34, "ncko"),
    ],
)
@pytest.mark.parametrize("level", range(2))
def test_streamed_results(dtype, width, order, level, tmp_path):
    """In whole vectors, in pieces of them, and between the ends of odd rows. A misaligned one would crash."""
    from tvmpatch import compiler

    x = cases.values(random.Random(width), (2, 3, 9, width), dtype, full_range=True)
    options = {"kernel_size": 3, "padding": 1, "order": order, "pad_value": 1}
    w, target = cases.planned("extract", options, x=x), [processors.host(), processors.X86_LEVELS[-1]][level]
    case, decisions = cases.Case(w.key, w, [x], oracle.extract(x, **options)), {"stream_mib": 32}
    for name, kernel in {
        "exact": w.exact,
        **({"generic": w.generic} if order[-1] == "o" and x.dtype.kind != "c" else {}),
    }.items():
        assert "movnt" in compiler.listing(kernel, target, decisions)
        (tmp_path / name).mkdir()
        harness.run_on_cpu(case, kernel, target, decisions, tmp_path / name)


def test_no_line_is_streamed_in_part():
    """LLVM would make an ordinary store of every other piece, at a fifteenth of the speed."""
    from tvmpatch import compiler

    w = cases.planned("extract", {"kernel_size": 2, "stride": 2}, x=np.empty((1, 1, 300, 464), np.float32))
    blocks = re.split(r"^\.LBB|^\s+j", compiler.listing(w.exact, processors.X86_LEVELS[0], {}), flags=re.MULTILINE)
    streaming = [block for block in blocks if "movnt" in block]
    stores = {name for block in streaming for name in re.findall(r"(v\w+)\s+%[xyz]mm\d+, \S*\(%r(?!sp)", block)}
    assert stores and all("movnt" in name for name in stores), stores


def test_small_tiles_are_on_the_stack_and_large_ones_are_not():
    from tvmpatch import compiler

    for width, on_the_heap in ((40, False), (40_000, True)):
        options = {"kernel_size": 3, "padding": 1, "pad_mode": "reflect"}
        w = cases.planned("extract", options, x=np.empty((1, 16, 40, width), np.float32))
        assembly = compiler.listing(w.exact, processors.X86_LEVELS[0], {"pack": 1, "task_kib": 1024})
        frames = [int(size) for size in re.findall(r"subq\s+\$(\d+), %rsp", assembly)]
        assert ("AllocWorkspace" in assembly) == on_the_heap and max(frames) < 40_000


@pytest.mark.parametrize("seed", range(36))
def test_wide_images(seed, tmp_path):
    """Few random calls are large enough to have an interior, several portions, or several turned tiles."""
    rng = random.Random(seed)
    size = rng.choice([[rng.randint(3000, 9000)], *[[rng.randint(9, 70), rng.randint(12, 150)]] * 4])
    kernel = [rng.choice((2, 3, 3, 4, 5, 7)) for _ in size]
    window = {"stride": [rng.choice((1, 1, 2, 3)) for _ in size], "padding": rng.choice((0, 1, 5, "same"))}
    options = window | {"order": rng.choice(("ncko", "ncok", "nock", "nokc"))}
    x = cases.values(
        rng,
        (rng.choice((1, 2)), rng.choice((1, 3, 18)), *size),
        rng.choice(("float32", "float32", "float64", "float16", "bfloat16")),
    )
    w, patches = cases.planned("extract", options | {"kernel_size": kernel}, x=x), oracle.extract(x, kernel, **options)
    case = cases.Case(w.key, w, [x], patches)
    if seed % 3:
        options |= {"size": size, "reduce": rng.choice(("sum", "mean")), "weights": rng.choice((None, "hann"))}
        patches = cases.values(rng, patches.shape, x.dtype.name)
        w = cases.planned("combine", options, patches=patches)
        case = cases.Case(w.key, w, [patches], oracle.combine(patches, **options))
    target = rng.choice(stress.runnable_levels())
    kernel, decisions = harness.draw_schedule(seed, w, target)
    kernel = kernel if seed % 2 else w.generic
    harness.run_on_cpu(case, kernel, target, decisions or {}, tmp_path, threads=rng.choice((1, 2, 3, 7)))


@pytest.mark.parametrize("seed", range(12))
def test_a_definition_runs_as_written_under_stock_tvm(seed):
    from tvmpatch import compiler  # isort: skip
    import tvm

    case = cases.draw(seed, cases.KINDS[seed % 6], "float32", style="small")
    function = compiler.define(case.op)
    buffers = [parameter for parameter in function.params if tvm.tirx.is_buffer_var(parameter)]
    words = {
        name: tvm.tirx.const(word % 2**32, "uint64")
        for name, word in zip(function.params[len(buffers) :], case.op.words)
    }
    arrays = [
        tvm.runtime.tensor(x.view(str(buffer.dtype)).reshape([int(n) for n in buffer.ty.shape]))
        for x, buffer in zip((*case.inputs, harness.poisoned(case.op.output)), buffers)
    ]
    tvm.compile(function.specialize(words), "llvm")(*arrays)
    case.check(arrays[-1].numpy().view(np.float32))


def test_a_wrong_or_unwritten_element_is_caught():
    case = cases.draw(1, "combine", "float32")
    case.check(case.expected.astype(np.float32))
    for value in (np.nan, case.expected.flat[-1] + 0.01):
        wrong = case.expected.astype(np.float32, order="C")
        wrong.flat[-1] = value
        with pytest.raises(AssertionError):
            case.check(wrong)


@given(
    seeds, st.integers(1, 3), st.permutations("ncko"), st.sampled_from(["zeros", *oracle.NUMPY_MODES]), st.booleans()
)
def test_combine_is_the_adjoint_of_extract(seed, rank, order, pad_mode, channels_last):
    rng = random.Random(seed)
    size, kernel, window = cases.draw_window(rng, rank)
    options = {**window, "order": "".join(order), "pad_mode": pad_mode, "channels_last": channels_last}
    x = cases.values(rng, (2, *size, 3) if channels_last else (2, 3, *size), "float64").round()  # for exact sums
    patches = tvmpatch.extract(x, kernel, **options)
    np.testing.assert_array_equal(patches, oracle.extract(x, kernel, **options))
    y = cases.values(rng, patches.shape, "float64").round()
    assert np.vdot(patches, y) == np.vdot(x, tvmpatch.combine(y, size, **options))


@given(seeds, st.sampled_from(["bool", "uint8", "int16", "int64", "uint64"]), st.integers(1, 5), st.integers(1, 5))
def test_the_mean_inverts_extract_exactly(seed, dtype, kernel, stride):
    x = cases.values(random.Random(seed), (1, 2, 7, 17), dtype, full_range=True)
    window = {"stride": min(stride, kernel), "padding": "cover"}
    back = tvmpatch.combine(tvmpatch.extract(x, kernel, **window), (7, 17), reduce="mean", **window)
    np.testing.assert_array_equal(back, x, strict=True)


@pytest.mark.parametrize(
    ("dtype", "total", "product"),
    [("bool", "int64", "float32"), ("uint8", "uint64", "float32"), ("int32", "int64", "float64"), ("float16",) * 3],
)
def test_result_types(dtype, total, product):
    x = np.ones((1, 1, 4), dtype)
    patches = tvmpatch.extract(x, 2)
    assert tvmpatch.combine(patches, 4).dtype == total
    assert tvmpatch.combine(patches, 4, weights=[1, 2]).dtype == product
    assert tvmpatch.cost_volume(x, x, [range(2)]).dtype == product


def test_half_types_accumulate_in_float32():
    ones = np.ones((1, 3000, 2), np.float16)  # float16 would stop counting at 2048
    assert tvmpatch.cost_volume(ones, ones, [range(1)]).ravel().tolist() == [3000, 3000]


def test_extract_keeps_the_bits_of_a_nan():
    bits = np.array([[[0x7FA00001, 0xFFC12345, 0x80000000]]], np.uint32)
    assert tvmpatch.extract(bits.view(np.float32), 1).tobytes() == bits.tobytes()


def test_bits_do_not_depend_on_the_thread_count(python):
    script = """
        import hashlib, numpy as np, tvmpatch
        x = np.random.default_rng(0).standard_normal((2, 24, 50, 70), np.float32)
        results = tvmpatch.correlation(x, x, 1, 3, padding=3), tvmpatch.fold(tvmpatch.unfold(x, 3), (50, 70), 3)
        print(hashlib.sha256(b"".join(map(bytes, results))).hexdigest())
    """
    assert len({python(script, OMP_NUM_THREADS=threads) for threads in (1, 2, 7)}) == 1


@pytest.mark.parametrize("level", range(3))
def test_vector_width_comes_from_the_target(level):
    from tvmpatch import compiler

    case = cases.planned("correlation", {"max_displacement": 1}, data1=(x := np.ones((1, 8, 8, 66), "f")), data2=x)
    assembly = compiler.listing(case.exact, processors.X86_LEVELS[level], {})
    assert ["zmm" in assembly, "ymm" in assembly or level == 0, "mulps" in assembly or level < 2] == [
        level == 0,
        level < 2,
        True,
    ]
