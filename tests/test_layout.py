"""Imports go only downward, through the layers of docs/architecture.md."""

import ast
import graphlib
import importlib.util
import re
import sys

import pytest
from conftest import ROOT, run_python

from fxlab.experiment.studies import STUDIES

# A module belongs to the longest prefix of its name. Any other is a shared basic, below all of these.
LAYERS = [
    ("__main__", "cli"),
    ("notebook.older",),
    ("tools.check.page", "tools.check.display"),
    ("report",),
    ("notebook", "plots"),
    ("experiment",),
    ("tools.check.runs",),
    ("experiment.studies",),
    ("experiment.hazards", "experiment.dflash"),
    ("experiment.harness",),
    ("tools",),
    ("remedies",),
    ("guard",),
]
DEPTH = {f"fxlab.{name}.": depth for depth, layer in enumerate(LAYERS) for name in layer}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "fxlab").rglob("*.py")
}


def imported_by(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("fxlab."))
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.rpartition(".")[0]
            )
            for alias in node.names if base.startswith("fxlab") else ():
                names = (f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base, f"{base}.__init__")
                yield next(name for name in names if name in MODULES)


def depth(module):
    prefixes = [prefix for prefix in DEPTH if f"{module}.".startswith(prefix)]
    return DEPTH[max(prefixes, key=len)] if prefixes else len(LAYERS)


@pytest.mark.fast
def test_imports_go_only_downward_and_make_no_circle():
    graph = {module: set(imported_by(module)) for module in MODULES}
    upward = [(module, other) for module in graph for other in graph[module] if depth(other) < depth(module)]
    assert upward == []
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.fast
def test_a_notebook_loads_no_tool_and_nothing_for_older_notebooks():
    done = run_python(sys.executable, "-c", "import sys, fxlab.notebook.lab; print(*sys.modules)")
    assert "fxlab.notebook.lab" in done.stdout.split()
    assert re.findall(r"fxlab\.(?:tools|notebook\.older)\S*", done.stdout) == []


@pytest.mark.fast
def test_the_table_of_studies_names_every_study_and_nothing_else():
    studies = {
        name for name, path in MODULES.items() if ".studies." in name and "def perform(" in path.read_text()
    }
    assert {f"fxlab.experiment.studies.{name.partition(':')[0]}" for name in STUDIES} == studies
