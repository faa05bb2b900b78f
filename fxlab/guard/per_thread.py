"""Turn a module's globals into per-thread values.

`global x; x = 1` writes straight into the module's dict, and no object, proxy or `__getattr__` can
intercept that. So torch's functions that use the name are rewritten to go through a Variable. The global
stays, and shows the latest value, so code that we did not rewrite works as it does in plain torch.
"""

import ast
import importlib
import re
from collections.abc import Callable
from threading import get_ident
from types import ModuleType
from typing import Any

import torch

from .edits import Edits
from .rewriting import fill, recompile, transform_children
from .trace_threads import thread_served
from .waits import TimedLock, in_forked_child

_writing = TimedLock("another thread's change to one of torch's globals", seconds=5)


class Variable(dict[int, object]):
    """By thread, the values that differ from the idle one. While there is none, torch reads the global."""

    def __init__(self, module: ModuleType, name: str, idle: object) -> None:
        self.space, self.name, self.idle, self.shown = vars(module), name, idle, vars(module)[name]
        in_forked_child(self._forget_other_threads)

    @property
    def value(self) -> object:
        if self.space[self.name] is not self.shown:  # someone else has written the global, for all threads
            return self.space[self.name]
        return self._own()

    @value.setter
    def value(self, value: object) -> None:
        with _writing.held():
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

    def _forget_other_threads(self) -> None:
        """A forked child has only the thread that forked, and its new threads reuse the others' ids."""
        if self and not isinstance(self, Container):
            for thread in self.keys() - {get_ident()}:
                del self[thread]
            self._show(self.get(get_ident(), self.idle))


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
) -> dict[str, Any]:
    """Give each thread its own value of these globals, in the module and in the other modules named."""
    variables = {name: own(module, name, value) for name, value in idle.items()}
    mention = re.compile(rf"\b({'|'.join(idle)})\b")
    for user in (module, *map(importlib.import_module, users)):
        for name, variable in variables.items():
            edits.set(user, f"_guard_{name}", variable)
        edits.set(user, "_guard_in_dynamo", torch.compiler.is_dynamo_compiling)
        recompile(edits, user, lambda _, text: bool(mention.search(text)), _redirect(variables))
    return variables


def _redirect(variables: dict[str, Variable]) -> Callable[[ast.FunctionDef], object]:
    """Dynamo, when it reads one of these functions, takes the branch that holds torch's own code."""

    def name_of(node: ast.AST) -> str | None:
        name = getattr(node, "id", None) or getattr(node, "attr", None)
        return name if name in variables else None

    def change(node: Any) -> Any:
        if isinstance(node, ast.Assign) and (name := name_of(node.targets[0])):
            node.value = change(node.value)
            branches = fill(f"if _guard_in_dynamo(): ...\nelse: _guard_{name}.value = None", node)
            branches[0].orelse[0].value = node.value
            return branches
        if (name := name_of(node)) and isinstance(node.ctx, ast.Load):
            # Warm calls read the flags, so an empty Variable must cost them next to nothing.
            in_use = "" if isinstance(variables[name], Container) else f"_guard_{name} and "
            return fill(f"_guard_{name}.value if {in_use}not _guard_in_dynamo() else ...", node)
        return transform_children(node, change)

    return change
