"""Imports go only downward, through the layers of docs/architecture.md."""

import ast
import graphlib
import importlib.util

import pytest
from conftest import ROOT

LAYERS = [
    ("__main__",),
    ("cli",),
    ("__init__",),
    ("report",),
    ("notebook", "plots"),
    ("experiment",),
    ("studies",),
    ("hazards", "dflash"),
    ("rig",),
    ("isolation",),
    ("live", "tracebacks"),
    ("remedies",),
    ("guard",),
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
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


@pytest.mark.fast
def test_imports_go_only_downward_and_make_no_circle():
    graph = {module: set(imported_by(module)) for module in MODULES}
    assert {name.split(".")[1] for name in MODULES if name.count(".") > 1} <= DEPTH.keys()
    upward = []
    for module, imports in graph.items():
        for other in imports:
            here, there = module.split(".")[1], other.split(".")[1]
            if DEPTH.get(there, len(LAYERS)) < DEPTH.get(here, len(LAYERS)):
                upward.append(f"{module} imports {other}")
    assert upward == []
    graphlib.TopologicalSorter(graph).prepare()
