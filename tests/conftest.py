import gc
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # the test processes share the cores
os.environ.pop("TVMPATCH_RECORD", None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all of PyTorch, JAX and TVM
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    run = tmp_path_factory.getbasetemp()  # this process's folder, within the whole run's if there are several
    shared = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run
    os.environ["TVMPATCH_CACHE_DIR"] = str(shared / "cache")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(shared / "inductor")  # or an earlier run's graphs would hide a fault
    os.environ["TVMPATCH_LOGS"] = str(tmp_path_factory.mktemp("logs"))


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """An empty cache and no records of the user's. Gives the list of kernels compiled since."""
    from tvmpatch import compiler, jit

    monkeypatch.setenv("TVMPATCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TVMPATCH_LOGS", str(tmp_path / "logs"))
    built, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *arguments: built.append(arguments[:3]) or build(*arguments))
    jit.forget()
    yield built
    jit.forget()


@pytest.fixture
def root():
    return Path(__file__).parents[1]


@pytest.fixture
def python(tmp_path):
    """Run a script in a new process, away from the checkout, and give its output."""

    def run(script, *arguments, **environment):
        command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    return run


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process, and give its output; or with `fails`, its one-line error."""
    from tvmpatch import jit
    from tvmpatch.cli import main
    from tvmpatch.measure import timing

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["tvmpatch", *map(str, arguments)])
        monkeypatch.setattr(jit, "use_records", True)
        monkeypatch.setattr(timing, "keep_freed_pages", lambda: None)  # it would hold for all later tests
        with pytest.raises(SystemExit) as stop:
            main()
        output = capsys.readouterr()
        if fails:
            assert isinstance(stop.value.code, str) and "\n" not in stop.value.code
            return stop.value.code
        assert not stop.value.code, output
        return output.out

    return run


@pytest.fixture
def needs():
    """Skip without these programs; in CI, fail."""

    def check(*programs):
        for program in programs:
            if not shutil.which(program):
                (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")

    return check
