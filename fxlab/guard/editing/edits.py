"""Every change that the guard makes has an owner: a patch, a service, or a tool that watches a job.

A function or an attribute keeps its original. What runs is built from that original and the edits that exist
now, in the alphabetical order of their owners. So any owner's edits can go, and the rest stay whole.
"""

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from . import hooks, templates
from .errors import CannotApply
from .functions import Function, Transform, functions_in, nested_code
from .import_hook import AfterImport

PACKAGE = __name__.removesuffix(".editing.edits")
ABSENT = object()


@dataclasses.dataclass
class Attribute:
    """An attribute of a module or a class. Each of its edits maps the value so far to a new one."""

    holder: Any
    name: str

    def __post_init__(self) -> None:
        self.original = vars(self.holder).get(self.name, ABSENT)

    def rebuild(self, changes: list[Transform]) -> None:
        value = self.original
        for change in changes:
            value = change(value)
        if value is not ABSENT:
            setattr(self.holder, self.name, value)
        elif self.name in vars(self.holder):
            delattr(self.holder, self.name)


class Edit(NamedTuple):
    place: Attribute | Function
    change: Transform


owners: dict[str, "Edits"] = {}


class Edits:
    """The edits of one owner.

    Args:
        name: the owner's, which decides the order of edits to one function.
        on_failure: hears why, once these edits have been undone because one of them did not fit.
    """

    def __init__(self, name: str, on_failure: Callable[[Exception], None] | None = None) -> None:
        self.name = name
        self.on_failure = on_failure  # a service has none: those that need it fail with it
        self.made: list[Edit] = []
        self.needed: set[str] = set()  # other owners, by name
        self.described: list[str] = []  # changes that are not edits, in words
        self._undo_steps: list[Callable[[], object]] = []
        owners[name] = self

    def run(self, apply: Callable[["Edits"], object]) -> None:
        """Call apply(self), once edited code can reach every file of the guard that is loaded."""
        for name in list(sys.modules):
            if name.startswith(f"{PACKAGE}."):
                _expose(sys.modules[name])
        apply(self)

    def needs(self, apply: Callable[["Edits"], object]) -> None:
        """Have a service's hooks in place for as long as this owner, or any other, needs them."""
        name = f"{apply.__module__}.{apply.__name__}"

        def let_go() -> None:
            self.needed.discard(name)
            if name in owners and not _those_that_need(name):
                owners[name].undo()

        self.on_undo(let_go)
        self.needed.add(name)
        if name not in owners:
            Edits(name).run(apply)

    def rewrite(self, module: ModuleType | str, function: str, *changes: templates.Change) -> None:
        """Make `changes` in a `function` (see templates.py). A `module` given by name may load later."""
        if isinstance(module, str):
            self.once_imported(module, lambda found: self.rewrite(found, function, *changes))
            return
        outermost = function.partition(".<locals>.")[0]
        change = functools.partial(templates.make, changes, function.rpartition(".")[2])
        self.add(Function(module, outermost), change)

    def set(self, holder: Any, name: str, value: object) -> None:
        """Replace the attribute `name` of a module or a class, or add it."""
        self.add(Attribute(holder, name), lambda _: value)

    def add(self, place: Attribute | Function, change: Transform) -> None:
        """Make one edit: a `change` of the syntax of a function, or of the value of an attribute."""
        if earlier := edits_of(place):
            place = earlier[0].place  # it has the original

        def rebuild_without_it() -> None:
            with contextlib.suppress(CannotApply):  # someone else has put code of their own there since
                _rebuild(place)

        self.on_undo(rebuild_without_it)
        self.listen(self.made, Edit(place, change))
        _rebuild(place)

    def listen(self, listeners: list[Any], listener: object) -> None:
        """Keep a `listener` in a list, such as a service's, until undo()."""

        def leave() -> None:
            if listener in listeners:
                listeners.remove(listener)

        self.on_undo(leave)
        listeners.append(listener)

    def on_undo(self, step: Callable[[], object]) -> None:
        """Have undo() take this `step`. After a Ctrl-C it may take it twice."""
        self._undo_steps.append(step)

    def once_imported(self, module: str, patch: Callable[[Any], object]) -> None:
        """Call patch(the module) now, or as the `module` loads. A failure then undoes all of these edits."""
        if module in sys.modules:
            patch(importlib.import_module(module))  # this waits if another thread is still importing it
            return

        def patch_late() -> None:
            self.described.remove(waiting)
            try:
                patch(sys.modules[module])
            except Exception as why:
                self.fail(why)

        waiting = f"waits in sys.meta_path for {module} to be imported"
        self.described.append(waiting)
        self.on_undo(AfterImport(module, patch_late).cancel)

    def fail(self, why: Exception) -> None:
        """Undo these edits and those of every owner that needs them, and then tell each owner `why`."""
        failed = [self]
        for owner in failed:
            failed += [other for other in _those_that_need(owner.name) if other not in failed]
        for owner in reversed(failed):
            owner.undo()
        for owner in failed:
            if owner.on_failure:
                owner.on_failure(why)

    def undo(self) -> None:
        """Take these edits out, with the services that nobody needs any more.

        The owner stays listed until the end, so that a call which Ctrl-C cuts short can be made again.
        """
        while self._undo_steps:
            self._undo_steps[-1]()
            self._undo_steps.pop()
        owners.pop(self.name, None)


def _those_that_need(name: str) -> list[Edits]:
    return [owner for owner in owners.values() if name in owner.needed]


def edits_of(place: object) -> list[Edit]:
    """Return the edits that exist for a `place`, in the order in which they apply."""
    return [edit for name in sorted(owners) for edit in owners[name].made if edit.place == place]


def _rebuild(place: Attribute | Function) -> None:
    place.rebuild([edit.change for edit in edits_of(place)])


@functools.cache
def _expose(module: ModuleType) -> None:
    import torch._dynamo

    vars(hooks)[module.__name__.rpartition(".")[2]] = module
    vars(hooks)["in_dynamo"] = torch.compiler.is_dynamo_compiling
    # Otherwise dynamo would compile the guard's own functions, when compiled code happens to call them.
    for function in functions_in(module):
        for code in nested_code(function.__code__):
            torch._dynamo.eval_frame.skip_code(code)
