"""Ctrl-C, forks and threads, and the process that compiles."""

import pytest

START = """
import os, signal, sys, threading, time, numpy as np, tvmpatch
x = np.random.default_rng(0).random((2, 8, 40, 50), np.float32)
def check(kernel=3, wrap=np.asarray):
    windows = np.lib.stride_tricks.sliding_window_view(x, (kernel, kernel), (2, 3))
    assert np.array_equal(tvmpatch.sliding_window(wrap(x), kernel), windows)
def forked(work):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(120)
        work()
        os._exit(0)
    return child
def threads():
    return len(os.listdir("/proc/self/task"))
"""
WRAPS = {"NumPy": "wrap = np.asarray\n", "tensor": "from torch import from_numpy as wrap\n"}


@pytest.mark.parametrize("library", WRAPS)
def test_ctrl_c_at_any_moment_of_the_first_call(library, fresh, python):
    script = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
for interrupts in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.0005 * 1.3**interrupts)
        check(3, wrap)
        signal.setitimer(signal.ITIMER_REAL, 0)
        break
    except KeyboardInterrupt:
        pass
check(3, wrap), check(2, wrap)
assert interrupts > 10, interrupts
assert not {"torch._dynamo", "sympy", "tvm"} & set(sys.modules)
"""
    python(START + WRAPS[library] + script)


@pytest.mark.breadth
def test_no_command_lets_z3_take_ctrl_c(fresh, python):
    """Z3 puts the handler back after each proof, but with SA_RESTART, which gives it away."""
    script = """
import ctypes
from tvmpatch.cli import app
def has_proved():
    ctypes.CDLL(None).sigaction(signal.SIGINT, None, action := (ctypes.c_int * 64)())
    return bool(action[34] & 0x10000000)
signal.signal(signal.SIGINT, signal.default_int_handler)
call = ["correlation", "--shape", "1,16,24,40", "max_displacement=2", "padding=2"]
target = ["--target", '{"kind": "llvm"}']
for command, *options in (
    ["info", "--tir", "--asm", *target],
    ["compile", *target],
    ["export", "-o", "bundle", *target],
    ["kit", "-o", "kit", "--candidates", "2", *target],
    ["tune", "--trials", "2"],
):
    app([command, *call, *options], standalone_mode=False)
    assert not has_proved(), command
from tvmpatch import compiler
from tvmpatch.cli.options import target, workloads
compiler.decide(workloads([call[0], *call[3:]], call[2])[0].op, target("cpu"), {})
assert has_proved()
"""
    python(START + script)


def test_a_signal_that_does_not_wake_the_caller_still_ends_its_wait(python):
    """As one that arrives just before the wait. The work here ends only after the caller has noticed."""
    script = """
from tvmpatch.runtime import background
signal.signal(signal.SIGINT, signal.default_int_handler)
noticed, ended = threading.Event(), []
def work():
    time.sleep(0.2)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    ended.append(noticed.wait(20))
try:
    background.run(work)
except KeyboardInterrupt:
    print(ended)
noticed.set()
"""
    assert python(START + script) == "[]"


def test_ctrl_c_at_each_step_of_background_work_arrives_and_the_work_is_done_once(python):
    script = """
import itertools
from tvmpatch.runtime import background
for step in itertools.count():
    def interrupt(frame, event, _, steps=itertools.count()):
        if event in ("call", "c_return") and next(steps) == step:  # where Python looks for signals
            sent.append(step)
            raise KeyboardInterrupt
    sent, done = [], []
    work = background.Work(lambda: (time.sleep(0.002), done.append(1)))
    try:
        sys.setprofile(interrupt)
        work.begin().result()
        sys.setprofile(None)
        assert not sent
        break
    except KeyboardInterrupt:
        assert os.waitpid(forked(lambda: work.begin().result()), 0)[1] == 0
        work.begin().result()
        assert done == [1]
assert step > 8
"""
    python(START + script)


@pytest.mark.parametrize("library", WRAPS)
def test_freeing_a_result_runs_nothing_that_could_swallow_ctrl_c(library, python):
    script = """
result, called = tvmpatch.unfold(wrap(x), 3), []
sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame))
del result
sys.setprofile(None)
assert not called, called
"""
    python(START + WRAPS[library] + script)


@pytest.mark.parametrize("library", WRAPS)
def test_forks_during_another_threads_first_call(library, fresh, python):
    script = """
(thread := threading.Thread(target=check, args=(3, wrap))).start()
children = [forked(lambda: check(3, wrap)) for pause in (0, 0.002, 0.05, 1) if not time.sleep(pause)]
thread.join()
assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
"""
    python(START + WRAPS[library] + script)


def test_a_fork_while_another_thread_takes_its_kernel(python):
    script = """
from tvmpatch import jit
check()
(loading,) = jit._kernels.values()
(thread := threading.Thread(target=loading._unfinished.acquire)).start()
thread.join()
x = x[:1]
assert os.waitpid(forked(lambda: (signal.alarm(20), check())), 0)[1] == 0
"""
    python(START + script)


def test_a_forked_child_may_use_openmp_itself(python):
    script = """
check()
assert os.waitpid(forked(lambda: __import__("torch").ones(2000, 2000).exp()), 0)[1] == 0
check()
"""
    python(START + script, OMP_NUM_THREADS=2)


@pytest.mark.parametrize("count", [1, 5])
def test_pytorchs_number_of_threads_holds_in_every_thread(count, python):
    script = """
import torch
check(3, torch.from_numpy)
entry = {"name": "k", "op": "unfold", "shape": x.shape, "kernel_size": 3}
kernel = tvmpatch.load(tvmpatch.export([entry], "bundle", "cpu"))["k"]
torch.set_num_threads(int(sys.argv[1]))
def work(call):
    before = set(os.listdir("/proc/self/task"))
    call()
    print(1 + len(set(os.listdir("/proc/self/task")) - before))
for call in (check, lambda: check(3, torch.from_numpy), lambda: kernel(x)):
    (thread := threading.Thread(target=work, args=(call,))).start()
    thread.join()
"""
    assert python(START + script, count, OMP_NUM_THREADS=3).split() == [str(count)] * 3


def test_the_compilers_process_is_replaced_and_its_errors_arrive(fresh, python):
    script = """
from tvmpatch.jit import worker
check()
os.kill(worker.call("os:getpid"), signal.SIGKILL)
check(2)
for call in (lambda: worker.call("os:_exit", 1), lambda: tvmpatch.export([], "out", "tpu")):
    try:
        call()
    except (RuntimeError, ValueError) as error:
        print(error)
check(4)
"""
    ended, refused = python(START + script).splitlines()
    assert "ended with no answer" in ended and refused.startswith("a target is")


def test_gradients_compile_beside_the_forward_call_and_a_wait_is_explained_once(fresh, python):
    script = """
import logging, torch
from tvmpatch import jit
from tvmpatch.runtime import cache
logging.basicConfig(stream=sys.stdout)
jit.PATIENCE, a = 0.01, torch.tensor(x, requires_grad=True)
result = tvmpatch.correlation(a, a)
os.waitpid(forked(lambda: None), 0)  # a fork waits for the compilations
assert len(cache.libraries()) == 3
check()
"""
    (line,) = python(START + script).splitlines()
    assert line.startswith("WARNING:tvmpatch:") and "compiling" in line


ODD_PROCESSES = {
    "a module that hides Python's": """
os.mkdir("own")
for name in ("logging", "numpy", "tvm"):
    open(f"own/{name}.py", "w").write("raise ImportError('not this one')")
import importlib.metadata, platformdirs
sys.path.insert(0, "own")
""",
    "a deleted working directory": """
os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
""",
    "a timeout for sockets": """
__import__("socket").setdefaulttimeout(5)
""",
    "closed streams": """
os.close(0), os.close(1)
""",
}


@pytest.mark.parametrize("oddity", ODD_PROCESSES)
def test_a_first_call_in_an_odd_process(oddity, fresh, python):
    python(START + ODD_PROCESSES[oddity] + "check(); check(2)")


def test_a_workers_death_is_reported_with_its_own_error(python):
    script = """
from tvmpatch.jit import worker
def reason(*call):
    try:
        worker.call(*call)
    except RuntimeError as error:
        return str(error)
assert "Fatal Python error: Aborted" in reason("os:abort")
worker.MAIN = worker.MAIN.replace("tvmpatch.compiler", "a_missing_package")
assert "No module named 'a_missing_package'" in reason("os:getpid")
"""
    python(START + script)


def test_a_generic_kernel_in_the_cache_serves_a_data_loaders_workers(fresh, python):
    script = """
import torch
from tvmpatch.jit import worker
from tvmpatch.runtime import cache
def cut(sizes):
    image = np.random.rand(1, 2, *sizes)
    assert np.array_equal(tvmpatch.sliding_window(image, 3)[..., 0, 0], image[..., :-2, :-2])
    return len(worker._idle)
def epoch(first):
    sizes = [(first + i, 2 * first - i) for i in range(6)]
    return max(torch.utils.data.DataLoader(sizes, None, num_workers=1, collate_fn=cut))
assert epoch(10) == 1 and len(cache.libraries()) == 4
assert epoch(20) == epoch(90) == 0 and len(cache.libraries()) == 4
assert cut((33, 33)) == 1 and len(cache.libraries()) == 5  # the program itself still gets a size's own kernel
"""
    python(START + script)
