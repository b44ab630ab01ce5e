"""The layers, the installed package, the docs and the examples."""

import ast
import importlib.util
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tvmpatch.runtime.toolchain import execute

ROOT = Path(__file__).parents[1]
# What each layer may import of the project and of the heavy libraries.
BELOW = {"core", "ops", "runtime", "frontends", "api", "workloads"}
LAYERS = {
    "core": set(),
    "ops": {"core"},
    "runtime": {"core"},
    "schedules": {"core", "ops", "tvm"},
    "compiler": {"core", "ops", "schedules", "runtime", "tvm"},
    "frontends": {"core", "ops", "runtime", "PyTorch"},
    "api": {"core", "ops", "frontends"},
    "torch": {"frontends", "api", "PyTorch"},
    "tiling": {"core", "ops", "runtime", "frontends", "api", "PyTorch"},
    "workloads": {"core", "runtime", "api"},
    "te": {"core", "ops", "api", "compiler", "tvm"},
    "relax": {"core", "runtime", "frontends", "compiler", "tvm"},
    "deploy": BELOW,
    "measure": BELOW | {"PyTorch"},
    "bench": BELOW | {"deploy", "measure", "PyTorch"},
    "tuning": BELOW | {"deploy", "measure", "compiler", "tvm"},
    "cli": BELOW | {"deploy", "measure", "bench", "tuning"},
}


def imports(file, package):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    base = ROOT if layer == "schedules" else ROOT / "tvmpatch"
    files, used = [*base.glob(f"{layer}.py"), *base.glob(f"{layer}/**/*.py")], set()
    for file in files:
        for name in imports(file, ".".join(["tvmpatch", *file.relative_to(base).parts[:-1]])):
            top, *rest = name.split(".")
            used.add(rest[0] if top == "tvmpatch" else {"tvm": "tvm", "torch": "PyTorch"}.get(top, layer))
    assert files and used - {layer} <= LAYERS[layer]


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_an_install_works_outside_the_checkout(source, tmp_path, python, needs):
    needs("git")
    unwanted = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "conformance")
    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=unwanted)
    if source == "sdist":
        execute(sys.executable, "-m", "build", "--no-isolation", copy)  # the wheel is built from the sdist
        (package,) = copy.glob("dist/*.whl")
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "."],
        ):
            execute("git", *command, cwd=copy)
        package = f"git+{copy.as_uri()}"
    site = tmp_path / "site"
    execute(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"tvmpatch", "bin"}
    script = """
        import sys, numpy as np, tvmpatch
        from tvmpatch.runtime import records
        from tvmpatch.bench import suites
        from tvmpatch.core.targets import X86_LEVELS
        assert tvmpatch.unfold(np.ones((1, 1, 3, 3)), 2).sum() == 16 and suites.shipped()
        tvmpatch.export([{"name": "k", "op": "unfold", "shape": [1, 1, 3, 3], "kernel_size": 2}], "out", "cpu")
        paths = [module.__file__ for name, module in sys.modules.items() if name.startswith("tvmpatch")]
        paths += [str(records.in_use(X86_LEVELS[0])[0].path)]
        assert all(path.startswith(sys.argv[1]) for path in paths), paths
    """
    python(script, site, PYTHONPATH=site, TVMPATCH_CACHE_DIR=tmp_path / "cache")


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_a_pages_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(snippet, str(page), "exec"), namespace)


def test_no_front_end_is_imported_unasked(python):
    script = """
        import sys, torch, tvmpatch.torch
        tvmpatch.unfold(torch.ones(1, 1, 3, 3, requires_grad=True), 2).sum().backward()
        print({"jax", "onnx", "onnxscript", "tvm", "torch._dynamo"} & set(sys.modules))
    """
    assert python(script) == "set()"


def test_links_between_pages_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\w\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("example", "arguments", "expected"),
    [
        ("stereo.py", ["--trials", "2"], r"default ms.*Median error 0\.\d+ px.*Saved disparity.png"),
        ("refine_stereo.py", [], r"Before: median error 0\.[34].*After: median error 0\.[12]"),
        ("train_flow.py", [], "The error fell"),
        ("filter_tiles.py", [], "blended"),
        ("local_attention.py", [], "the same as"),
    ],
)
def test_an_example_runs(example, arguments, expected, fresh, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [example, *arguments])
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    assert re.search(expected, capfd.readouterr().out, re.DOTALL)
