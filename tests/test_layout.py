"""Each folder stands on one layer of docs/architecture.md, and imports go only downward."""

import ast
import graphlib
import importlib.util
import re
import sys

import pytest
from conftest import ROOT, run_python

from fxlab import guard
from fxlab.experiment.studies import STUDIES

# Top first. A folder within one of these, such as experiment/hazards, stands with it.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"notebook", "report"},
    {"experiment"},
    {"tools.check"},
    {"tools.exec"},
    {"tools.watch"},
    {"tools.triage"},
    {"plots", "remedies", "pages"},
    {"processes"},
    {"source", "intervals", "ledger"},
    {"results", "guard"},
    {"errors", "files", "paths", "tools.__init__", "__init__"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "fxlab").rglob("*.py")
}


def module_called(*candidates):
    names = (name for candidate in candidates for name in (candidate, f"{candidate}.__init__"))
    return next((name for name in names if name in MODULES), None)


def imported_by(module):
    """A string that names a module counts too, since it is there to be imported."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (module_called(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            yield from (module_called(f"{base}.{alias.name}", base) for alias in node.names)
        elif isinstance(node, ast.Constant) and module != "fxlab.__init__":
            name = str(node.value).partition(":")[0]
            if "." in name and not module.startswith("fxlab.guard."):  # its warnings begin with its name
                yield module_called(name, f"fxlab.{name}")


def folder(module):
    [name] = [name for name in DEPTH if f"{module}.".startswith(f"fxlab.{name}.")]
    return name


@pytest.mark.fast
def test_imports_go_only_downward_and_make_no_circle():
    graph = {module: set(imported_by(module)) - {None, module} for module in MODULES}
    not_downward = [
        (module, other)
        for module in graph
        for other in graph[module]
        if folder(other) != folder(module) and DEPTH[folder(other)] <= DEPTH[folder(module)]
    ]
    assert not_downward == []
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.fast
def test_the_guard_has_a_file_for_each_patch_and_its_imports_go_only_downward():
    may_import = {
        "patches": {"services", "editing"},
        "services": {"services", "editing"},
        "editing": {"editing"},
    }
    files = {module: module.split(".")[2:] for module in MODULES if module.startswith("fxlab.guard.")}
    patches = {parts[1] for parts in files.values() if parts[0] == "patches"}
    assert patches == {*guard.status(), "own_rng", "release_gil", "__init__"}
    del files["fxlab.guard.__init__"]
    for module, (room, _) in files.items():
        assert {files[other][0] for other in imported_by(module) if other} <= may_import[room], module


@pytest.mark.fast
def test_a_notebook_loads_no_tool_until_it_uses_one():
    done = run_python(sys.executable, "-c", "import sys, fxlab.notebook.lab; print(*sys.modules)")
    assert "fxlab.notebook.lab" in done.stdout.split()
    assert re.findall(r"fxlab\.tools\S*", done.stdout) == []


@pytest.mark.fast
def test_the_table_of_studies_names_every_study_and_nothing_else():
    studies = {
        name for name, path in MODULES.items() if ".studies." in name and "def perform(" in path.read_text()
    }
    assert {f"fxlab.experiment.studies.{name.partition(':')[0]}" for name in STUDIES} == studies
