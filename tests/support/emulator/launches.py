"""Public calls on the emulated driver. test_cuda.py runs these in a process that finds it as libcuda."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmpatch
from tests.support import emulator, oracle
from tests.support.emulator.arrays import (
    DRIVER,
    MANAGED,
    LikeCuPy,
    Standard,
    call,
    context_of,
    made,
    side_stream,
    synchronize,
)
from tvmpatch import jit
from tvmpatch.backends.cuda import driver, nvrtc
from tvmpatch.runtime.library import Library

X = np.random.default_rng(0).random((2, 3, 8, 8), np.float32)
PATCHES = oracle.extract(X, 2)
WEIGHTS = [[1, 2], [3, 4]]
VERSION, QUERIES, HAS_POOLS = (
    ctypes.c_int.in_dll(DRIVER, f"emulator_{name}") for name in ("version", "pointer_queries", "has_pools")
)


@pytest.fixture(autouse=True)
def compiler():
    with (found := emulator.Compiler()).installed():
        yield found
    VERSION.value, HAS_POOLS.value = 13000, 1


def current():
    return made("cuCtxGetCurrent").value


def test_the_second_gpu_leaves_the_first_without_a_context():
    result = tvmpatch.extract(LikeCuPy.of(X, 1), 2)
    np.testing.assert_array_equal(result.get(), PATCHES)
    assert result.number == 1 and not DRIVER.emulator_has_context(0) and current() is None


@pytest.mark.parametrize("kind", [LikeCuPy, Standard])
def test_a_gpu_other_than_the_current_one(kind):
    with context_of(0):
        before, result = current(), tvmpatch.extract(kind.of(X[..., ::-1], 1)[..., ::-1], 2)
        assert current() == before and DRIVER.emulator_queued(None) == 0
    assert type(result) is kind and result.number == 1
    np.testing.assert_array_equal(result.get(), PATCHES)


def test_the_callers_own_context_is_used():
    x = LikeCuPy.of(X)
    made("cuCtxCreate_v2", 0, 0)
    result = tvmpatch.extract(x, 2)
    assert DRIVER.emulator_queued(None) == 1
    call("cuStreamSynchronize", None)
    made("cuCtxPopCurrent_v2")
    np.testing.assert_array_equal(result.host, PATCHES)


def test_a_thread_with_no_context():
    with ThreadPoolExecutor() as pool:
        np.testing.assert_array_equal(pool.submit(tvmpatch.extract, LikeCuPy.of(X), 2).result().get(), PATCHES)


@pytest.mark.parametrize("number", [0, 1])
def test_a_side_stream_with_no_waiting_and_no_queries(number):
    with side_stream(number) as stream:
        before, result = QUERIES.value, tvmpatch.extract(LikeCuPy.of(X, number), 2)
        assert DRIVER.emulator_queued(stream) == 1 and np.isnan(result.host).all() and QUERIES.value == before
        np.testing.assert_array_equal(result.get(), PATCHES)


def test_managed_memory_stays_in_its_streams_order():
    """The first kernel has not run when the second is called."""
    patches = LikeCuPy.empty(PATCHES.shape, "float32", 0, MANAGED)
    tvmpatch.extract(LikeCuPy.of(X, 0, MANAGED), 2, out=patches)
    np.testing.assert_allclose(tvmpatch.combine(patches, (8, 8), reduce="mean").get(), X, 1e-6)


@pytest.mark.parametrize("weights", [WEIGHTS, np.float32(WEIGHTS)])
def test_a_graph_with_weights_from_the_host(weights):
    patches, expected = LikeCuPy.of(0 * PATCHES), oracle.combine(PATCHES, (8, 8), weights=np.float32(WEIGHTS))
    with side_stream(0) as stream:
        tvmpatch.combine(patches, (8, 8), weights=weights)
        assert DRIVER.emulator_queued(stream) == 3  # the copy, its conversion, and the kernel
        synchronize(0)
        DRIVER.emulator_capture(stream, 1)
        result = tvmpatch.combine(patches, (8, 8), weights=weights)
        DRIVER.emulator_capture(stream, 0)
    patches.host[...] = PATCHES
    DRIVER.emulator_replay(stream)
    np.testing.assert_allclose(result.host, expected, 1e-6)


def test_images_of_their_own_sizes():
    rows, offsets = tvmpatch.im2sequence(LikeCuPy.of(X), 2, real_sizes=[[3, 4], [8, 5]])
    assert offsets.tolist() == [0, 6, 34]
    np.testing.assert_array_equal(rows.get()[:6].ravel(), oracle.extract(X[:1, :, :3, :4], 2, order="nock").ravel())


def test_refusals():
    x = LikeCuPy.of(X)
    with pytest.raises(ValueError, match="one device"):
        tvmpatch.correlation(x, LikeCuPy.of(X, 1))
    with pytest.raises(TypeError, match="alike"):
        tvmpatch.correlation(x, X)
    with pytest.raises(ValueError, match="overlap"):
        tvmpatch.correlation(x[:1, :1, ::-1], x[1:, :1], max_displacement=0, out=x[:1, :1])


def test_a_bundle(tmp_path):
    entry = {"name": "cut", "op": "extract", "shape": [None, 3, 8, 8], "kernel_size": 2}
    cut = tvmpatch.load(tvmpatch.export([entry], tmp_path / "gpu", "cuda:sm_80"))["cut"]
    with context_of(0):
        before, result = QUERIES.value, cut(LikeCuPy.of(X, 1))
    assert QUERIES.value == before + 1
    np.testing.assert_array_equal(result.get(), PATCHES)
    with pytest.raises(RuntimeError, match="is for sm_80, which this GPU cannot run"):
        cut(LikeCuPy.of(X, 0))
    function = Library(tmp_path / "gpu/libtvmpatch_gpu.so", "tvmpatch_gpu_last_error").function("tvmpatch_gpu_cut")
    with pytest.raises(ValueError, match="not in GPU memory"):
        function(X.ctypes.data, (host := np.empty(PATCHES.shape, "f")).ctypes.data, len(host), 0)


def test_a_gpu_with_no_memory_pools(tmp_path):
    """These sums are float32 in scratch memory. A call takes that from its arrays' library, and so need not wait."""
    values, positions = X.astype("float16"), np.zeros((2, 1, 1, 2, 8, 8), np.float32)
    entry = {"name": "spread", "op": "splat", "shape": X.shape, "dtype": "float16", "reduce": "sum"}
    spread = tvmpatch.load(tvmpatch.export([entry], tmp_path / "gpu", "cuda:sm_90"))["spread"]
    HAS_POOLS.value = 0
    with side_stream(0) as stream:
        called = tvmpatch.splat(LikeCuPy.of(values), LikeCuPy.of(positions), (8, 8))
        assert DRIVER.emulator_queued(stream) == 3
        for result in (called, spread(LikeCuPy.of(values), LikeCuPy.of(positions))):
            np.testing.assert_allclose(result.get()[..., 0, 0], X.sum((2, 3)), 2e-3)


def test_a_stored_kernel_needs_no_compiler(fresh, monkeypatch):
    tvmpatch.extract(LikeCuPy.of(X), 2)
    jit.forget()
    monkeypatch.setattr(nvrtc, "installed", list)
    np.testing.assert_array_equal(tvmpatch.extract(LikeCuPy.of(X), 2).get(), PATCHES)
    with pytest.raises(RuntimeError, match=r"needs NVRTC 12 or 13.*`cuda` extra"):
        tvmpatch.extract(LikeCuPy.of(X), 3)


def test_a_driver_that_is_too_old(compiler, fresh, tmp_path):
    compiler.major, compiler.minor = 13, 1
    tvmpatch.extract(LikeCuPy.of(X), 2)
    bundle = tvmpatch.export(
        [{"name": "k", "op": "unfold", "shape": X.shape, "kernel_size": 2}], tmp_path / "old", "cuda"
    )
    jit.forget()
    VERSION.value = 12040
    with pytest.raises(RuntimeError, match=r"for CUDA 12\.4, and too old for NVRTC 13\.1.*nvidia-cuda-nvrtc-cu12"):
        tvmpatch.extract(LikeCuPy.of(X), 2)
    with pytest.raises(RuntimeError, match=r"for CUDA 12\.4, and this kernel was built with CUDA 13\.1"):
        tvmpatch.load(bundle)["k"](LikeCuPy.of(X))
    compiler.major, compiler.minor = 12, 9  # the stored kernel is passed over, and a later minor version runs
    np.testing.assert_array_equal(tvmpatch.extract(LikeCuPy.of(X), 2).get(), PATCHES)


def test_what_the_driver_tells(cli):
    assert [driver.target(number).name for number in (0, 1)] == ["cuda-sm_90", "cuda-sm_80"]
    assert "GPU: Emulator 0 (cuda-sm_90)" in cli("info")
    with pytest.raises(RuntimeError, match="no GPU with the number 2"):
        driver.target(2)
