"""Turn a module's globals into per-thread values.

`global x; x = 1` writes straight into the module's dict, and no object, proxy or `__getattr__` can
intercept that. So the functions that use the name are compiled again from torch's own source, with
`x` read as `_per_thread.x`, and given the new code in place. References taken earlier see the change,
and tracebacks keep their line numbers.
"""

from __future__ import annotations

import ast
import importlib
import inspect
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .edits import CannotApply, Edits

STORE = "_per_thread"


def localise(edits: Edits, module: ModuleType, initial: Mapping[str, Callable[[], object]]) -> None:
    """Give each thread its own copy of each named global, starting from initial[name]()."""

    class Store(threading.local):
        def __init__(self) -> None:
            vars(self).update({name: make() for name, make in initial.items()})

    store = Store()
    edits.add(module, STORE, store)
    for function, code in _recompiled(module, initial):
        edits.replace(function, "__code__", code)
    # Other modules write `module.name = value`; a property on the module's class catches that.
    members: dict[str, object] = {name: _forward(store, name) for name in initial}
    # cloudpickle knows modules by their exact type.
    members["__reduce__"] = lambda self: (importlib.import_module, (self.__name__,))
    edits.replace(module, "__class__", type("module", (type(module),), members))


def _forward(store: threading.local, name: str) -> property:
    return property(lambda _: getattr(store, name), lambda _, value: setattr(store, name, value))


def _recompiled(module: ModuleType, names: Collection[str]) -> Iterator[tuple[FunctionType, CodeType]]:
    try:
        source = inspect.getsource(module)
    except OSError as error:
        raise CannotApply(f"the source of {module.__name__} is not installed") from error
    as_written = _code_by_name(module, ast.parse(source))
    rewritten = _code_by_name(module, _ReadFromStore(names).visit(ast.parse(source)))
    for qualname, code in rewritten.items():
        if code != as_written[qualname]:
            yield _running(module, as_written[qualname]), code


def _code_by_name(module: ModuleType, tree: ast.Module) -> dict[str, CodeType]:
    """The code of every function and method in the tree."""
    found = {}
    scopes = [compile(ast.fix_missing_locations(tree), str(module.__file__), "exec", dont_inherit=True)]
    while scopes:
        for constant in scopes.pop().co_consts:
            if isinstance(constant, CodeType) and constant.co_flags & inspect.CO_NEWLOCALS:
                found[constant.co_qualname] = constant
            elif isinstance(constant, CodeType):
                scopes.append(constant)
    return found


def _running(module: ModuleType, code: CodeType) -> FunctionType:
    """The live function that runs this code, under whatever decorators."""
    found: Any = module
    for part in code.co_qualname.split("."):
        found = getattr(found, part)
    function = inspect.unwrap(found, stop=lambda f: getattr(f, "__code__", None) == code)
    if getattr(function, "__code__", None) != code:
        raise CannotApply(f"{module.__name__}.{code.co_qualname} does not match its source; already patched?")
    return function


class _ReadFromStore(ast.NodeTransformer):
    def __init__(self, names: Collection[str]) -> None:
        self.names = names

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self.names:
            return node
        return ast.copy_location(ast.Attribute(ast.Name(STORE, ast.Load()), node.id, node.ctx), node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        node.simple = int(node.simple and isinstance(node.target, ast.Name))
        return node
