"""Reversible changes to objects that belong to someone else."""

from collections.abc import Callable
from typing import Any, NamedTuple


class NotNeeded(Exception):
    """This torch does not have the fault that the patch is for."""


class CannotApply(RuntimeError):
    """This torch's code is not what the patch expects."""


class Rewrite(NamedTuple):
    """One change to the code of a function."""

    module: Any
    name: str
    before: bytes  # its syntax, pickled
    after: Any


class Edits:
    """One patch's changes, which can be listed and taken back. `fail` hears of a failure after install()."""

    def __init__(self, fail: Callable[[Exception], None] = lambda why: None) -> None:
        self.fail = fail
        self.rewritten: list[Rewrite] = []
        self.described: list[str] = []  # every other change, in words
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo.append(step)

    def undo(self) -> None:
        self.rewritten, self.described = [], []
        while self._undo:
            self._undo.pop()()

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute of a module or a class, or add one."""
        had, before = name in vars(owner), vars(owner).get(name)
        setattr(owner, name, value)
        self.on_undo(lambda: setattr(owner, name, before) if had else delattr(owner, name))
        named = value if hasattr(value, "__qualname__") else type(value)
        place = ".".join(filter(None, (getattr(owner, "__module__", None), owner.__name__, name)))
        if name.startswith("_guard_"):  # for rewritten code to use; the diff shows where
            place = name
        if value is not before:
            verb = f"replaces {place} with" if had else f"adds {place} ="
            self.described.append(f"{verb} {named.__module__}.{named.__qualname__}")
