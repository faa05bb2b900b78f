"""Reversible changes to objects that belong to someone else."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any


class NotNeeded(Exception):
    """This torch does not have the fault that the patch is for."""


class CannotApply(Exception):
    """Torch has changed under the patch."""


class Edits:
    """A list of changes that can be taken back, last first."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo.append(step)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def replace(self, owner: Any, name: str, value: object) -> None:
        """Change an attribute that must already exist."""
        before = getattr(owner, name)
        setattr(owner, name, value)
        self.on_undo(lambda: setattr(owner, name, before))

    def add(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute that the owner itself may not have."""
        if name in vars(owner):
            self.replace(owner, name, value)
        else:
            setattr(owner, name, value)
            self.on_undo(lambda: delattr(owner, name))


def functions_in(module: ModuleType) -> Iterator[FunctionType]:
    """The live functions of a module and of its classes, under whatever decorators and wrappers."""
    pending, seen = list(vars(module).values()), set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) is FunctionType:
            yield item
            pending.append(vars(item).get("__wrapped__"))
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    pending.append(cell.cell_contents)
        elif issubclass(type(item), type) and vars(item).get("__module__") == module.__name__:
            pending += vars(item).values()
        elif type(item) is property:
            pending += [item.fget, item.fset]
        elif hasattr(type(item), "__get__"):  # staticmethod, functools.cache, a tracing library's proxy
            pending.append(getattr(item, "__wrapped__", None))
