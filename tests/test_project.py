"""The installed package, the docs and the examples."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tvmpatch.runtime.toolchain import execute

ROOT = Path(__file__).parents[1]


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
        from tvmpatch.jit import records
        from tvmpatch.bench import suites
        from tvmpatch.backends.cpu.processors import X86_LEVELS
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
        quoted = re.match(r"# (\S+\.py)\n", snippet)  # A quotation starts with its file's name, and must be up to date.
        if quoted:
            for part in snippet[quoted.end() :].split("\n\n\n"):
                assert part in (ROOT / quoted[1]).read_text(), f"{quoted[1]} has changed since {page.name} quoted it"
        else:
            exec(compile(snippet, str(page), "exec"), namespace)


def test_no_front_end_is_imported_unasked(python):
    script = """
        import sys, torch, tvmpatch.torch
        tvmpatch.unfold(torch.ones(1, 1, 3, 3, requires_grad=True), 2).sum().backward()
        print({"jax", "onnx", "onnxscript", "tvm", "torch._dynamo"} & set(sys.modules))
    """
    assert python(script) == "set()"


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]

    links = []
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        links += [(page, *link) for link in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", prose)]
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)
    assert links


def test_the_files_that_the_docs_name_exist():
    named = {name for page in PAGES for name in re.findall(r"`([\w./]+/[\w.]+\.(?:py|c|h))`", page.read_text())}
    assert (
        named and [name for name in named if not any((top / name).exists() for top in (ROOT, ROOT / "tvmpatch"))] == []
    )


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
