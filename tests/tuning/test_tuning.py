import contextlib
import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmpatch
from tests.support import oracle
from tvmpatch import compiler, jit
from tvmpatch.backends.cpu import processors
from tvmpatch.backends.cuda import driver
from tvmpatch.bench import suites
from tvmpatch.cli.tune import NEEDS
from tvmpatch.jit import records, worker
from tvmpatch.measure import contest, data
from tvmpatch.runtime.library import Library
from tvmpatch.tuning import candidates, drawing, laboratory, search, tuner
from tvmpatch.tuning.keeping import keep
from tvmpatch.tuning.remote import Remote
from tvmpatch.tuning.workers import Workers
from tvmpatch.workloads import entries

FIELDS = {"name": "small", "op": "unfold", "shape": [1, 4, 20, 20], "kernel_size": 3}
INLINE = ["correlation", "--shape", "1,16,24,40", "max_displacement=2", "padding=2"]
ENTRY, HOST = entries.parse(FIELDS), processors.host()
SHIPPED = sorted(records.shipped_folder().glob("*/*.json"))


def record(decisions, seconds=1.0, workload=ENTRY.op):
    return records.Record(workload, HOST.name, decisions, seconds, 2.0, "a test's made-up machine")


def call(size=20):
    x = data.sample((2, 4, size, size), "float32")
    np.testing.assert_array_equal(tvmpatch.unfold(x, 3).ravel(), oracle.extract(x, 3).ravel())


def trials(logs):
    return [json.loads(line) for file in logs.glob("*/trials/*.jsonl") for line in file.read_text().split("\n")[1:]]


def until(condition):
    end = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.1)


@pytest.mark.breadth
def test_tuning_and_carrying_on(cli, fresh, tmp_path):
    assert "default ms" in cli("tune", *INLINE, "--trials", 10, "--plot", tmp_path / "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    cli("tune", *INLINE, "--trials", 3)
    measured = trials(tmp_path / "logs")
    assert len({json.dumps(trial["decisions"]) for trial in measured}) == 13 and all(
        trial["ratio"] for trial in measured
    )
    assert "tvm.s_tir.tensor_intrin" not in sys.modules


def pretend(monkeypatch, timing):
    """Have the worker give the times of `timing(decisions)`."""
    monkeypatch.setattr(
        candidates, "measure", lambda entry, target, field, rounds: [timing(each.decisions) for each in field]
    )


def test_a_winner_is_used_at_once_and_failures_lose_nothing(fresh, monkeypatch, tmp_path):
    def timing(decisions):
        if decisions["prefetch"] == 4096 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            ctypes.string_at(0)
        if decisions["prefetch"] == 8192 and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            time.sleep(600)
        return 1e-6 if decisions["pack"] else 2e-6

    pretend(monkeypatch, timing)
    monkeypatch.setattr(laboratory, "TIME_LIMIT", 3)
    call()
    run = tuner.Tuner([ENTRY], HOST, records.user_folder())
    run.run(40)
    errors = sorted(trial["error"].split("(")[0] for trial in trials(tmp_path / "logs") if trial["error"])
    assert errors == ["ChildProcessError", "TimeoutError"] and run.tasks[0].outcome == "new record"
    call()
    assert [decisions.get("pack") for _, _, decisions in fresh] == [None, 1]


def test_a_workers_start_is_not_part_of_a_time_limit(monkeypatch):
    monkeypatch.setattr("tvmpatch.jit.worker.MAIN", "import time; time.sleep(3)" + worker.MAIN)
    with contextlib.closing(Workers(1)) as workers:
        assert workers.submit(2.5, abs, -1).result() == 1
    with pytest.raises(ChildProcessError):
        workers.submit(2.5, abs, -1).result()


def test_a_job_that_hangs_ends_with_a_tuner_that_is_killed(tmp_path):
    script = """
import fcntl, os, time
from tvmpatch.tuning.workers import Workers
def hang():
    fcntl.flock(os.open("held", os.O_CREAT), fcntl.LOCK_EX)
    open("hanging", "w").close()
    time.sleep(300)
Workers(1).submit(300, hang).result()
"""
    process = subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stderr=subprocess.PIPE)
    until(lambda: (tmp_path / "hanging").exists() or process.poll() is not None)
    process.kill()
    assert process.communicate(timeout=60)[1] == b""
    subprocess.run(["flock", "--wait", "60", tmp_path / "held", "true"], check=True)  # the worker's end releases it


def test_nothing_is_kept_unless_it_beats_the_default_and_time_goes_where_it_is_spent(fresh, monkeypatch):
    pretend(monkeypatch, lambda decisions: 1e-6)
    listed = entries.parse_all([FIELDS | {"calls": 1}, FIELDS | {"name": "hot", "kernel_size": 2, "calls": 100}], "")
    run = tuner.Tuner(listed, HOST, records.user_folder())
    run.run(12)
    assert [task.trials for task in run.tasks] == [0, 12] and not list(records.user_folder().glob("*/*.json"))


def test_a_candidate_that_leaves_an_element_unwritten_is_refused():
    right = contest.entrant(jit.load(ENTRY.kernel, HOST), ENTRY.op, ENTRY.kernel)

    def lazy(inputs, results):
        run, last = right(inputs, results), results[0].flat[-1]
        return lambda: (run(), results[0].put(-1, last))

    posed, machine = contest.problem(ENTRY.op), contest.Machine()
    assert candidates.timed({0: right}, posed, machine, 1)[0] > 0
    with pytest.raises(ArithmeticError, match="wrong result"):
        candidates.timed({0: right, 1: lazy}, posed, machine, 1)


def test_the_model_sees_every_decision():
    spaces = drawing.draw(ENTRY.op, HOST, [], [], 40, 0)
    drawn = [search.candidate(compiler.define(ENTRY.op), 0, decisions) for decisions in spaces]
    assert (
        len({each.numpy().tobytes() for each in search.Features()._inst.extract_from(None, drawn)}) == len(spaces) > 20
    )


def test_the_report_says_where_the_time_is(cli, fresh, monkeypatch, tmp_path):
    pretend(monkeypatch, lambda decisions: 1e-3)
    monkeypatch.setattr("tvmpatch.cli.tune.QUIET", 0)
    listed = [FIELDS | {"calls": 1, "program_seconds": 10}, FIELDS | {"name": "hot", "kernel_size": 2, "calls": 999}]
    (tmp_path / "calls.json").write_text(json.dumps(listed))
    output = cli("tune", tmp_path / "calls.json", "--trials", 1)
    rows = r"hot +unfold 1x4x20x20 +99.9% +2 .*1.00x +the default is best\s+small .* 0.1% +0 .* - +not tried"
    assert re.search(rf"at most 10.0% of its time.*2 trials done.*{rows}", output, re.DOTALL), output


@pytest.mark.breadth
def test_ctrl_c_keeps_what_was_measured(fresh, tmp_path):
    main = "import signal, tvmpatch.cli; signal.signal(signal.SIGINT, signal.default_int_handler); tvmpatch.cli.main()"
    command = [sys.executable, "-c", main, "tune", *INLINE, "--minutes", "5"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    until(lambda: len(trials(tmp_path / "logs")) >= 2 or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=200)[0]
    assert (
        process.returncode == 130 and "Interrupted" in output and "default ms" in output and "Traceback" not in output
    )


def test_a_slower_record_never_replaces_a_faster_one(tmp_path):
    assert [keep(record({"pack": 1}, seconds), tmp_path) for seconds in (1.0, 1.5, 0.5)] == [True, False, True]
    assert records.find(ENTRY.kernel, HOST, tmp_path).seconds == 0.5


def test_a_record_guides_nearby_shapes_and_exports(fresh, cli, tmp_path):
    keep(record({"pack": 1}), records.user_folder())
    for size in (20, 23, 60):
        call(size)
    assert [decisions for _, _, decisions in fresh] == [{"pack": 1}, {"pack": 1}, {}]
    assert "nearby 1x4x20x20" in cli("info", "unfold", "--shape", "1,4,23,23", "kernel_size=3")
    assert str(records.user_folder()) in cli("info").splitlines()[-len(records.in_use(HOST))]
    manifest = tvmpatch.export([FIELDS], tmp_path / "out", "cpu") / "manifest.json"
    assert json.loads(manifest.read_text())["kernels"]["small"]["decisions"] == [{"pack": 1}]


@pytest.mark.parametrize(
    "damage",
    [
        lambda fields: json.dumps(fields)[:50],
        lambda fields: "[]",
        lambda fields: json.dumps(fields | {"format": 99}),
        lambda fields: json.dumps(fields | {"schedule_version": 0}),
        lambda fields: json.dumps(fields | {"workload": {"axes": 3}}),
        lambda fields: json.dumps(fields | {"decisions": {"pack": 1, "merge": [7]}}),
    ],
)
def test_an_unusable_record_is_skipped_with_one_warning(damage, fresh):
    keep(record({"pack": 1}), records.user_folder())
    (path,) = records.user_folder().glob("*/*.json")
    path.write_text(damage(json.loads(path.read_text())))
    with pytest.warns(UserWarning, match="skipping the tuning record") as caught:
        call()
        jit.forget()
        call()
    assert len(caught) == 1 and fresh[0][2] == {}


@pytest.mark.parametrize(("batch", "offered"), [(1, {32}), (4, {20, 32}), (8, {0, 32})])
def test_the_search_changes_streaming_only_where_it_would_notice(batch, offered):
    w = entries.parse({"name": "7MB", "op": "unfold", "shape": [batch, 64, 58, 58], "kernel_size": 3}).op
    drawn = (compiler.schedule(w, processors.X86_LEVELS[0], {"stream_mib": mib}).decisions for mib in (0, 20, 32))
    assert {decisions["stream_mib"] for decisions in drawn} == offered


def test_a_record_leaves_each_processor_its_own_prefetching():
    kernel = entries.parse(FIELDS | {"op": "fold"}).kernel
    own, other = (processors.X86_LEVELS[0]._replace(prefetch_level=each) for each in (1, 2))
    winner = compiler.decide(kernel, own, {"unroll": 4, "stores_ahead": 0})
    kept = drawing.to_record(kernel, own, winner)
    assert compiler.decide(kernel, own, kept) == winner and winner["loads_ahead"] == 4
    assert compiler.decide(kernel, other, kept) == winner | {"loads_ahead": 16}


def test_records_are_shipped_for_the_benchmark():
    benchmark = {entry.kernel for entry in suites.shipped()["model layers"]}
    tuned = {stored.target for stored in map(records.read, SHIPPED) if stored.workload.exact in benchmark}
    assert tuned == {"x86-64-avx2", "x86-64-avx512", "cuda-sm_90"}


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.stem}")
@pytest.mark.breadth
def test_a_shipped_record_replays(path, tmp_path):
    stored = records.read(path)
    (target,) = (each for each in (*processors.X86_LEVELS, driver.target_for("sm_90")) if each.name == path.parent.name)
    w, kernel = stored.workload, stored.workload.exact
    assert (
        path == records.path_for(w, target.name, records.shipped_folder()) and stored.seconds < stored.default_seconds
    )
    assert compiler.decide(kernel, target, stored.decisions).items() >= stored.decisions.items()
    if target.tvm["kind"] == "cuda":  # the tuner checked its result on the GPU, and it is too large to emulate
        assert jit.decisions_for(kernel, target, records.find(kernel, target)) == stored.decisions
        assert b"sm_90" in compiler.build(kernel, target, stored.decisions, tmp_path).read_bytes()
        return
    if not set(target.features) <= set(HOST.features):
        pytest.skip(f"this processor cannot run {target.name}")
    function = Library(compiler.build(kernel, target, stored.decisions, tmp_path)).function()
    assert not contest.qualify({0: contest.entrant(function, w, kernel)}, contest.problem(w), contest.Machine())[1]


@pytest.mark.breadth
def test_tuning_through_a_tracker_survives_a_server_stopping(fresh, tmp_path):
    from tvm.rpc import Server, tracker

    hub = tracker.Tracker("127.0.0.1", 9190, 9290, silent=True)
    servers = [
        Server("127.0.0.1", 9300, 9400, tracker_addr=("127.0.0.1", hub.port), key="board", silent=True)
        for _ in range(2)
    ]
    try:
        remote = Remote.parse(f"127.0.0.1:{hub.port}/board")
        until(lambda: servers_of(remote) == 2)
        with pytest.raises(ConnectionError, match="no server with the key 'other'"):
            remote._replace(key="other").servers()
        run = tuner.Tuner([ENTRY], HOST, records.user_folder(), remote)
        assert run.workers == 2
        run.run(8, on_trial=lambda task: task.trials == 1 and servers[0].terminate())
        assert [bool(trial["ratio"]) for trial in trials(tmp_path / "logs")] == [True] * 8
        assert remote.servers() == 1
    finally:
        for process in (*servers, hub):
            process.terminate()


@pytest.mark.breadth
def test_the_documented_server_measures_with_all_its_threads(tmp_path):
    import psutil
    from tvm.rpc import tracker

    entry = entries.parse(FIELDS | {"shape": [4, 16, 40, 40]})
    built = candidates.build(entry, HOST, {}, tmp_path / "built", served=True)
    hub = tracker.Tracker("127.0.0.1", 9500, 9600, silent=True)
    command = [
        "-m",
        "tvm.exec.rpc_server",
        "--host",
        "127.0.0.1",
        "--tracker",
        f"127.0.0.1:{hub.port}",
        "--key",
        "board",
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "23", "MKL_DYNAMIC": "FALSE", "OPENBLAS_NUM_THREADS": "1"}
    server, most = psutil.Popen([sys.executable, *command], env=environment, start_new_session=True), 0
    try:
        remote = Remote("127.0.0.1", hub.port, "board")
        until(lambda: servers_of(remote) or server.poll() is not None)
        with ThreadPoolExecutor(1) as pool:
            measured = pool.submit(remote.measure, entry, HOST, [built], 100)
            while not measured.done():
                with contextlib.suppress(psutil.NoSuchProcess):
                    most = max([most, *(process.num_threads() for process in server.children(recursive=True))])
                time.sleep(0.02)
        assert measured.result()[0] > 0 and most >= 23
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        hub.terminate()


def servers_of(remote):
    with contextlib.suppress(ConnectionError):
        return remote.servers()
    return 0


def test_only_the_tuner_needs_its_packages(root, cli, monkeypatch):
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    assert not any("xgboost" in package for package in project["dependencies"])
    assert set(project["optional-dependencies"]["tune"]) == set(NEEDS.values())
    monkeypatch.setitem(sys.modules, "xgboost", None)
    assert cli("tune", *INLINE, fails=True).endswith("pip install xgboost-cpu")


def test_one_record_serves_every_constant(tmp_path):
    first, second = (ENTRY.op.replace(pad_value=value) for value in ("1.5", "inf"))
    assert keep(record({"pack": 0}, 1.0, first), tmp_path) and keep(record({"pack": 1}, 0.5, second), tmp_path)
    assert records.find(ENTRY.kernel, HOST, tmp_path).decisions == {"pack": 1}
    assert len(list(tmp_path.glob("*/*.json"))) == 1


def test_an_unreachable_tracker_and_an_unrunnable_target(cli, fresh):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot reach an RPC tracker" in cli(
            "tune", *INLINE, "--rpc", f"127.0.0.1:{closed.getsockname()[1]}/k", fails=True
        )
    assert "HOST:PORT/KEY" in cli("tune", *INLINE, "--rpc", "nonsense", fails=True)
    if HOST.machine == "x86_64":
        assert "--rpc" in cli("tune", *INLINE, "--target", "aarch64", fails=True)


@pytest.mark.breadth
def test_a_kit_runs_with_no_compiler_and_its_report_is_adopted(cli, fresh, python, root, tmp_path):
    options = ["--candidates", 3, "--conformance", root / "tests/conformance", "--cases", 8]
    cli("kit", *INLINE, "-o", tmp_path / "kit", "--target", "cpu", *options)
    script = """
        import runpy, sys
        sys.modules.update(dict.fromkeys("tvm tvm_ffi torch xgboost typer rich platformdirs filelock".split()))
        runpy.run_path("kit", run_name="__main__")
    """
    assert "conformance: 8 of 8 right" in python(script, PATH="")
    with_gradients = python(script.replace(" torch", "").replace(" filelock", ""), PATH="")
    assert "conformance: 8 of 8 right" in with_gradients and "over the fastest baseline" in with_gradients
    assert "3 of 3 right" in python(script, "--check", PATH="")
    report = json.loads((tmp_path / "report.json").read_text())
    (row,) = report["workloads"]
    assert len(row["seconds"]) > 5 and not row["wrong"] and row["speed"]["over the fastest baseline"] > 0
    row["default_and_best"].append({"decisions": {"rows": 2}, "seconds": 0.0})  # so that there is a winner to adopt
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert "Kept 1 record" in cli("adopt", tmp_path / "report.json")
    assert "rows=2" in cli("info", *INLINE)
    (tmp_path / "report.json").write_text(json.dumps(report | {"failed": ["fold_c001"]}))
    assert "wrong results" in cli("adopt", tmp_path / "report.json", fails=True)


@pytest.mark.breadth
def test_the_kernels_of_map_tiles_tune_from_a_recording(python, cli, fresh, tmp_path):
    script = "import numpy, tvmpatch; tvmpatch.map_tiles(abs, numpy.ones((1, 2, 8, 8)), 8, 4, weights=None)"
    python(script, TVMPATCH_RECORD="calls.json")
    output = cli("tune", tmp_path / "calls.json", "--trials", 3)
    assert "blend-1" in output and "cut-1" in output and "not tried" not in output
    assert all(trial["ratio"] for trial in trials(tmp_path / "logs"))
