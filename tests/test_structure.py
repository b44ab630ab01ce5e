"""The source's shape: its layers, and the rules that keep it readable."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each layer may import these of the project, and of the heavy libraries.
BELOW = {"core", "ops", "runtime", "backends", "jit", "frontends", "api", "workloads"}
LAYERS = {
    "core": set(),
    "ops": {"core"},
    "runtime": set(),
    "schedules": {"core", "ops", "tvm"},
    "lowering": {"core", "schedules", "tvm"},
    "backends": {"core", "ops", "runtime", "schedules", "lowering", "tvm", "PyTorch"},
    "compiler": {"core", "ops", "runtime", "schedules", "lowering", "backends", "tvm"},
    "jit": {"core", "runtime", "backends", "compiler"},
    "frontends": {"core", "ops", "runtime", "backends", "jit", "PyTorch"},
    "api": {"core", "ops", "backends", "frontends"},
    "torch": {"frontends", "api", "PyTorch"},
    "tiling": {"core", "ops", "runtime", "jit", "frontends", "api", "PyTorch"},
    "workloads": {"core", "ops", "runtime", "jit", "api"},
    "te": {"core", "ops", "api", "compiler", "tvm"},
    "relax": {"core", "backends", "jit", "frontends", "compiler", "tvm"},
    "deploy": BELOW | {"compiler"},
    "measure": BELOW | {"PyTorch"},
    "bench": BELOW | {"deploy", "measure", "PyTorch"},
    "tuning": BELOW | {"deploy", "measure", "compiler", "tvm"},
    "cli": BELOW | {"deploy", "measure", "bench", "tuning", "compiler"},
}


def module_of(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "tvmpatch" else ("tvmpatch", *parts)).removesuffix(".__init__")


FILES = {module_of(file): file for folder in ("tvmpatch", "schedules") for file in (ROOT / folder).rglob("*.py")}
TREES = {module: ast.parse(file.read_text()) for module, file in FILES.items()}


def imports(module):
    """The modules that one imports, at any depth, or names in a string such as "tvmpatch.compiler:build"."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{source}.{alias.name}") in FILES else source for alias in node.names)
        elif isinstance(node, ast.Call) and not ast.unparse(node.func).endswith("find_spec"):
            texts = (each.value for each in node.args if isinstance(each, ast.Constant))
            yield from (text.partition(":")[0] for text in texts if re.fullmatch(r"tvmpatch\.[\w.:]+", str(text)))


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    modules, used = [module for module in FILES if module.split(".")[1:2] == [layer]], set()
    for name in (name for module in modules for name in imports(module) if name in FILES or "tvmpatch" not in name):
        top, *rest = name.split(".")
        used.add(rest[0] if top == "tvmpatch" else {"tvm": "tvm", "torch": "PyTorch"}.get(top, layer))
    assert modules and used - {layer} <= LAYERS[layer]


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imports(module)) & set(FILES) for module in FILES}
    assert "tvmpatch.compiler" in graph["tvmpatch.jit"]
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(FILES)


def code_of(module):
    """Its source without comments and docstrings."""
    return re.sub(r'(?s)""".*?"""', "", ast.unparse(TREES[module]))


def test_few_files_ask_which_kind_of_device_they_have():
    asks = r"is_cuda|is_cpu|on_gpu|(is|is not|[=!]=) (CPU|CUDA|HOST|'cpu'|'cuda')|startswith\('cuda'\)"
    asking = [module for module in FILES if re.search(asks, code_of(module))]
    assert 0 < len(asking) <= 8, asking


def test_pytorchs_private_names_are_in_one_file():
    using = [module for module in FILES if re.search(r"\btorch(\.\w+)*[.:]_[a-zA-Z]", code_of(module))]
    assert using == ["tvmpatch.frontends.torch.private"]


def branches(function):
    """McCabe's count, in which each `and`, `or`, and clause of a comprehension is a branch too."""
    count = 1
    for node in ast.walk(function):
        if isinstance(node, ast.If | ast.IfExp | ast.For | ast.While | ast.ExceptHandler):
            count += 1
        elif isinstance(node, ast.BoolOp):
            count += len(node.values) - 1
        elif isinstance(node, ast.comprehension):
            count += 1 + len(node.ifs)
    return count


SCHEDULES = [module for module in FILES if module.startswith("tvmpatch.schedules")]


def test_no_schedule_is_a_large_decision_tree():
    functions = ((module, node) for module in SCHEDULES for node in ast.walk(TREES[module]))
    counts = {
        f"{module}.{node.name}": branches(node) for module, node in functions if isinstance(node, ast.FunctionDef)
    }
    assert counts and {name: count for name, count in counts.items() if count > 15} == {}


def test_no_schedule_parses_a_name():
    parses = r"(stage|name|each|last|axis)(\[0\]|\.(startswith|endswith|partition|removesuffix))|\bre\."
    assert SCHEDULES and [module for module in SCHEDULES if re.search(parses, code_of(module))] == []


def test_no_assignment_hides_in_an_expression():
    hiding = [
        module for module, tree in TREES.items() if any(isinstance(node, ast.NamedExpr) for node in ast.walk(tree))
    ]
    assert hiding == []
