"""Turn a module's globals into per-thread values.

`global x; x = 1` writes straight into the module's dict, and no object, proxy or `__getattr__` can
intercept that. So torch's functions that use the name are rewritten to go through a Variable. The global
stays, and shows the latest value, so code that we did not rewrite works as it does in plain torch.
"""

import ast
import functools
import importlib
import re
from importlib.machinery import SourceFileLoader
from inspect import CO_OPTIMIZED
from threading import get_ident
from types import ModuleType
from typing import Any

from ..editing import hooks
from ..editing.edits import Edits
from ..editing.functions import Function, nested_code
from ..editing.templates import fill, transform_children
from .scopes import in_forked_child
from .trace_threads import thread_served
from .waits import Holding, TimedLock

# Torch restores a global with a plain assignment. Ours is a call, and Ctrl-C can land in a call.
RESTORING = """\
_before{name} = None if _guard.in_dynamo() else _guard.{name}.value
try: ...
except KeyboardInterrupt:
    _guard.{name}.value = _before{name}
    raise"""

_writing = TimedLock("another thread's change to one of torch's globals", seconds=5)


class Variable(dict[int, object]):
    """By thread, the values that differ from the idle one. While there is none, torch reads the global."""

    def __init__(self, module: ModuleType, name: str, idle: object) -> None:
        self.space = vars(module)
        self.name = name
        self.idle = idle
        self.shown = getattr(module, name)

    @property
    def value(self) -> object:
        if self.space[self.name] is not self.shown:  # someone else has written the global, for all threads
            return self.space[self.name]
        return self._own()

    @value.setter
    def value(self, value: object) -> None:
        Holding(_writing).run(self._write, value)

    def _write(self, value: object) -> None:
        if self.space[self.name] is not self.shown:
            self.clear()
        # Readers go to the global while this dict is empty. So a value enters the dict before the
        # global shows it, and leaves the dict only after the global has stopped showing it.
        if value is self._inherited():
            others = [theirs for thread, theirs in self.copy().items() if thread != get_ident()]
            self._show(others[-1] if others else value)
            self.pop(get_ident(), None)
        else:
            self[get_ident()] = value
            self._show(value)

    def _show(self, value: object) -> None:
        # Readers take no lock, and compare these two. CPython switches threads only at a call or a loop's
        # end, and this statement has neither, so a reader sees both writes or none.
        self.shown = self.space[self.name] = value

    def _own(self) -> object:
        return self.get(get_ident(), self._inherited())

    def _inherited(self) -> object:
        return self.get(thread_served(), self.idle)


class Container(Variable):
    """For a value that torch changes in place. The first thread to ask keeps it; others get a new one."""

    def _own(self) -> object:
        thread = thread_served() or get_ident()
        if thread not in self:
            self[thread] = type(self.idle)() if self else self.shown
        self._show(self[thread])
        return self[thread]

    @Variable.value.setter  # type: ignore[attr-defined]
    def value(self, value: object) -> None:
        self[thread_served() or get_ident()] = value
        self._show(value)


def localise(
    edits: Edits, module: ModuleType, idle: dict[str, Any], *users: str, own: Any = Variable
) -> None:
    """Give each thread its own value of some globals.

    Args:
        edits: those of the patch.
        module: the one that has the globals.
        idle: by the name of each global, its value in a thread that has not set it.
        users: the other modules that read or write them, by name.
        own: the class that holds the values.
    """
    variables = {name: own(module, name, value) for name, value in idle.items()}
    vars(hooks).update(variables)
    for user in (module, *map(importlib.import_module, users)):
        for function in _functions_that_use(set(idle), user):
            edits.add(Function(user, function), functools.partial(_redirect, variables))


def _functions_that_use(names: set[str], module: ModuleType) -> list[str]:
    """This reads the module's file, so that a function which someone has replaced is not overlooked."""
    whole: Any = SourceFileLoader("", str(module.__file__)).get_code("")
    users = [code for code in nested_code(whole) if code.co_flags & CO_OPTIMIZED and names & {*code.co_names}]
    return sorted({code.co_qualname.partition(".<locals>.")[0] for code in users})


def _redirect(variables: dict[str, Variable], node: Any) -> Any:
    """Dynamo, when it reads one of these functions, takes the branch that holds torch's own code."""
    change = functools.partial(_redirect, variables)
    if isinstance(node, ast.FunctionDef):
        text = ast.unparse(node)
        transform_children(node, change)
        for variable in variables:
            if re.search(rf"(?s)finally:.*\b{variable} = ", text):
                node.body = fill(RESTORING.format(name=variable), node.body)
        return node
    target = node.targets[0] if isinstance(node, ast.Assign) else node
    name = getattr(target, "id", None) or getattr(target, "attr", None)
    if name in variables and isinstance(node, ast.Assign):
        node.value = change(node.value)
        branches = fill(f"if _guard.in_dynamo(): ...\nelse: _guard.{name}.value = None", node)
        branches[0].orelse[0].value = node.value
        return branches
    if name in variables and isinstance(node.ctx, ast.Load):
        # Warm calls read the flags, so they skip an empty Variable. Dynamo must not even look at it.
        in_use = "" if isinstance(variables[name], Container) else f" and _guard.{name}"
        return fill(f"_guard.{name}.value if not _guard.in_dynamo(){in_use} else ...", node)
    return transform_children(node, change)


def _forget_other_threads() -> None:
    """A forked child has only the thread that forked, and its new threads reuse the others' ids."""
    for variable in vars(hooks).values():
        if isinstance(variable, Variable) and variable and not isinstance(variable, Container):
            for thread in variable.keys() - {get_ident()}:
                del variable[thread]
            variable._show(variable.get(get_ident(), variable.idle))


in_forked_child(_forget_other_threads)
