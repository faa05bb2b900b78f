"""Reversible changes to objects that belong to someone else."""

from __future__ import annotations

import functools
from collections.abc import Callable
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

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
        """Replace a function with make(function), keeping its name and signature."""
        original = getattr(owner, name)
        self.replace(owner, name, hidden_from_dynamo(functools.wraps(original)(make(original))))


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Stop dynamo from compiling one of our functions when compiled code happens to call it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function
