"""The kernel cache, the limits, and being a good guest in someone else's program."""

import ctypes
import importlib
import mmap
import os
import resource
import stat
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tvmpatch
from tests.support import oracle
from tvmpatch import jit
from tvmpatch.backends import cpu
from tvmpatch.backends.cuda import driver
from tvmpatch.runtime import cache, toolchain

X = np.random.default_rng(0).random((2, 8, 40, 50), np.float32)
CALL = """
import sys, numpy as np, tvmpatch
x = np.random.default_rng(0).random((2, 8, 40, 50), np.float32)
def check(kernel=3):
    windows = np.lib.stride_tricks.sliding_window_view(x, (kernel, kernel), (2, 3))
    assert np.array_equal(tvmpatch.sliding_window(x, kernel), windows)
"""


def check(x=X):
    np.testing.assert_array_equal(tvmpatch.sliding_window(x, 3), oracle.extract(x, 3, order="ncok"))


def test_a_cached_kernel_needs_no_compiler_and_no_torch(fresh, python):
    check()
    assert python(CALL + "check(); print({'tvm', 'tvm_ffi', 'torch'} & set(sys.modules))", PATH="") == "set()"


def test_a_missing_c_compiler_is_explained(fresh, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(RuntimeError, match=r"apt install gcc.*`cc` extra"):
        check()


@pytest.mark.parametrize("libgomp", ["libgomp.so.1", "missing.so"])
@pytest.mark.breadth
def test_the_cc_extra_needs_no_system_compiler(libgomp, fresh, python):
    script = """
        import tvmpatch.compiler
        from tvmpatch.runtime import toolchain
        toolchain.FLAGS.append(f'-DLIBGOMP="{sys.argv[1]}"')
        check()
        assert tvmpatch.fold(np.ones((8, 900, 400), np.float16), (22, 22), 3).max() == 9
        print(toolchain.c_compiler(tvmpatch.backends.HOST.target.machine)[1])
    """
    assert python(CALL + textwrap.dedent(script), libgomp, PATH="", CC="") == "cc"


@pytest.mark.parametrize("has_a_cache", [True, False])
def test_the_cc_extra_needs_no_home_folder(has_a_cache, tmp_path, python):
    """Not even root can make a folder in /proc."""
    ours = tmp_path / "cache" if has_a_cache else ""
    python(CALL + "check()", PATH="", CC="", HOME="/proc/none", XDG_CACHE_HOME="", TVMPATCH_CACHE_DIR=ours)
    assert has_a_cache == any(tmp_path.glob("cache/kernels-compiler/*"))


def test_a_user_with_no_home_folder_at_all(python, tmp_path):
    script = """
        import os, pwd
        pwd.getpwuid = {}.__getitem__
        for name in ("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "TVMPATCH_CACHE_DIR", "TVMPATCH_LOGS"):
            os.environ.pop(name, None)
        check()
    """
    python(CALL + textwrap.dedent(script))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("lack", ["del os.sched_getaffinity", "sys.modules['fcntl'] = None"])
def test_another_system_is_told_that_it_needs_linux(lack, python):
    script = f"""
        import os, sys
        {lack}
        try:
            import tvmpatch
        except ImportError as error:
            print(error)
    """
    assert "runs on Linux only" in python(script)


def test_the_key_covers_the_processor_the_tools_and_the_source(fresh, monkeypatch):
    check()
    kernel, target, _ = fresh[0]
    jit.load(kernel, target)
    assert len(fresh) == 1
    jit.load(kernel, target._replace(features=()))
    monkeypatch.setattr(cache, "versions", lambda: "newer")
    jit.load(kernel, target)
    monkeypatch.setattr(cache, "source_digest", lambda: "edited")
    jit.load(kernel, target)
    assert len(fresh) == 4


def test_changing_sizes_stop_compiling(fresh):
    for batch in (1, 2, 5):
        check(X[:1].repeat(batch, 0))
    assert len(fresh) == 1
    for width in range(3, 303):
        x = np.resize(X, (1, 2, 6, width))
        window = {"stride": 2, "padding": "same"}
        patches = tvmpatch.extract(x, 3, **window)
        np.testing.assert_array_equal(patches, oracle.extract(x, 3, **window))
        np.testing.assert_allclose(tvmpatch.combine(patches, (6, width), reduce="mean", **window), x, 1e-6)
    assert len(fresh) == 1 + 2 * 4


def test_changing_constants_compile_nothing(fresh):
    shifts = [range(-1, 2)] * 2
    for value in (0, 1.5, -0.0, -3.4028235e38, np.inf, np.nan):
        expected = oracle.extract(X, 3, padding=1, pad_value=value)
        assert tvmpatch.extract(X, 3, padding=1, pad_value=value).tobytes() == expected.tobytes()
        assert tvmpatch.cost_volume(X, X, shifts, fill=value).ravel()[0].tobytes() == np.float32(value).tobytes()
    assert len(fresh) == 2


@pytest.mark.parametrize(
    "damage", [lambda content: content[:5000], lambda content: b"", lambda content: content[:-1] + b"?!"]
)
def test_a_damaged_library_is_rebuilt(fresh, python, damage):
    check()
    (library,) = cache.libraries()
    content = library.read_bytes()
    library.unlink()
    library.write_bytes(damage(content))
    jit.forget()
    check()
    assert len(fresh) == 2
    assert python(CALL + "check(); print('loaded')", PATH="") == "loaded"


def test_the_cache_is_private(fresh):
    check()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache.folder(), *cache.libraries())] == [0o700, 0o600]
    cache.folder().chmod(0o777)
    jit.forget()
    check()
    assert len(fresh) == 2  # what others could have written is not loaded


def test_an_unusable_or_full_cache_does_not_stop_a_call(fresh, monkeypatch, tmp_path):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        check()
    assert not list(cache.folder().iterdir())
    (tmp_path / "file").touch()
    monkeypatch.setenv("TVMPATCH_CACHE_DIR", str(tmp_path / "file" / "cache"))
    jit.forget()
    check()


def test_the_cache_has_a_size_limit(fresh, monkeypatch, cli):
    check()
    (first,) = cache.libraries()
    monkeypatch.setattr(cache, "LIMIT", int(2.5 * first.stat().st_size))
    (cache.folder() / "notes.txt").touch()
    for kernel in (1, 2, 4):
        tvmpatch.unfold(X, kernel)
    assert not first.exists() and sum(path.stat().st_size for path in cache.libraries()) <= cache.LIMIT
    assert cache.libraries()[0].name in cli("cache")
    cli("cache", "clear")
    assert [path.name for path in cache.folder().iterdir()] == ["notes.txt"]


def test_a_kill_while_publishing_leaves_nothing_harmful(fresh):
    script = CALL + "import os; os.replace = lambda *_: os.kill(os.getpid(), 9); check()"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert not cache.libraries()
    check()


def test_eight_threads_make_the_same_first_call(fresh):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, [X] * 8))
    assert len(fresh) == 1


def test_eight_processes_make_the_same_first_call(fresh, python):
    python(
        CALL
        + """
import multiprocessing, tvmpatch.compiler
workers = [multiprocessing.get_context("fork").Process(target=check) for _ in range(8)]
[worker.start() for worker in workers], [worker.join(200) for worker in workers]
assert [worker.exitcode for worker in workers] == [0] * 8
"""
    )
    assert len(list(cache.folder().iterdir())) == 1


def test_a_forked_child_runs_old_and_new_kernels(python):
    script = """
import os, signal
check()
if not (child := os.fork()):
    signal.alarm(60)
    check(), check(2)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    python(CALL + script, OMP_NUM_THREADS=2)


def test_the_host_program_is_left_as_it_was(fresh, python):
    script = """
import logging, os, signal
def state():
    root = logging.getLogger()
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    process = os.sched_getaffinity(0), dict(os.environ), os.getcwd()
    return process, sys.excepthook, root.level, root.handlers[:], handlers
before = state()
check()
tvmpatch.export([{"name": "k", "op": "unfold", "shape": [1, 1, 3, 3], "kernel_size": 2}], "cache/bundle", "cpu")
assert state() == before and os.listdir() == ["cache"] and not {"tvm", "tvm_ffi", "torch"} & set(sys.modules)
import psutil; assert not psutil.Process().children()
"""
    python(CALL + script)


def test_the_gil_is_released_while_a_kernel_runs():
    """The other thread sees the result half written, which it could not if the kernel held the GIL."""
    x = np.ones((1, 64, 256, 256), np.float32)
    out, seen, done = tvmpatch.correlation(x, x, 3, 4, padding=5), [], threading.Event()
    flat = out.reshape(-1)

    def watch():
        while not done.is_set():
            seen.append(np.isnan(flat[:: flat.size // 50]).mean())

    out[...] = np.nan
    watcher = threading.Thread(target=watch)
    watcher.start()
    tvmpatch.correlation(x, x, 3, 4, padding=5, out=out)
    done.set()
    watcher.join()
    assert any(0 < share < 1 for share in seen)


def test_huge_results_are_refused_under_a_memory_cap(fresh, python):
    script = f"""
import resource
resource.setrlimit({resource.RLIMIT_AS}, (2**31, 2**31))
for padding in (3000, 10**5, 10**9):
    try:
        tvmpatch.unfold(x, 3, padding=padding)
    except ValueError as error:
        print(error)
"""
    errors = python(CALL + script).splitlines()
    assert len(errors) == 3 and all(error.startswith("unfold: ") for error in errors) and not cache.libraries()


def test_many_calls_leak_nothing_and_scratch_is_small(python):
    script = """
def kib(name): return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1])
small = x[:1, :2, :8, :8].copy()
def calls(count):
    for _ in range(count // 2):
        tvmpatch.unfold(small, 3, padding=1, pad_mode="reflect"), tvmpatch.correlation(small, small)
calls(2000)
before = kib("VmRSS")
calls(100_000)
assert kib("VmRSS") - before < 500

big = np.ones((40, 64, 100, 100), np.float32)
columns = tvmpatch.unfold(big, 2, 1, 1, 2, pad_mode="reflect")
tvmpatch.fold(columns, 100, 2, 1, 1, 2, reduce="mean", out=big)
open("/proc/self/clear_refs", "w").write("5")
before = kib("VmRSS")
tvmpatch.unfold(big, 2, 1, 1, 2, pad_mode="reflect", out=columns)
tvmpatch.fold(columns, 100, 2, 1, 1, 2, reduce="mean", out=big)
assert kib("VmHWM") - before < 2000
"""
    python(CALL + script)


def test_threadpoolctl_sees_the_launcher(python):
    script = """
import os, threadpoolctl
tvmpatch.unfold(x[:1, :1, :4, :4], 2)
with threadpoolctl.threadpool_limits(1, "openmp"):
    check()
before = set(os.listdir("/proc/self/task"))
with threadpoolctl.threadpool_limits(5, "openmp"):
    tvmpatch.unfold(x[:1, :1, :4, :4], 2)
    assert set(os.listdir("/proc/self/task")) <= before  # a small input skips the launcher
    check()
assert len(set(os.listdir("/proc/self/task")) - before) == 4
"""
    python(CALL + script)


def test_a_team_that_is_smaller_than_was_asked_does_all_the_work(python):
    python(CALL + "check()", OMP_NUM_THREADS=5, OMP_THREAD_LIMIT=2)


def test_no_gpu_is_explained(monkeypatch, cli):
    import ctypes

    def missing(name):
        raise OSError(name)

    importlib.import_module("tvmpatch.compiler")  # so that this process looks for the driver
    driver.target.cache_clear()
    driver._driver.cache_clear()
    monkeypatch.setattr(ctypes, "CDLL", missing)
    assert "no GPU" in cli("bench", "--target", "cuda", fails=True)


def test_only_large_aligned_results_with_their_pages_are_streamed(tmp_path):
    (tmp_path / "probe.c").write_text(
        '#include "launcher.c"\nint probe(char* result, long bytes) { return tvmpatch_streams(result, bytes, 4096); }'
    )
    includes = [f"-I{toolchain.RUNTIME}", f"-I{Path(cpu.__file__).parent}"]
    toolchain.execute("gcc", "-shared", "-fPIC", "-fopenmp", *includes, "probe.c", cwd=tmp_path)
    probe, pages = ctypes.CDLL(tmp_path / "a.out").probe, np.frombuffer(mmap.mmap(-1, 2**16), np.uint8)
    probe.argtypes = ctypes.c_void_p, ctypes.c_long
    assert not probe(pages.ctypes.data, 2**15)
    pages[:] = 1
    assert probe(pages.ctypes.data, 2**15)
    assert not probe(pages.ctypes.data + 4, 2**15)
    assert not probe(pages.ctypes.data, 1024)
