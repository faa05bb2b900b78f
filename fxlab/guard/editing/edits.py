"""Every change that the guard makes has an owner: a patch, a service, or a tool that watches a job.

A function or an attribute keeps its original. What runs is built from that original and the edits that exist
now, in the alphabetical order of their owners. So any owner's edits can go, and the rest stay whole.
"""

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from . import functions, hooks, templates
from .errors import CannotApply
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

    def rebuild(self, changes: list[Callable[[Any], Any]]) -> None:
        value = self.original
        for change in changes:
            value = change(value)
        if value is not ABSENT:
            setattr(self.holder, self.name, value)
        elif self.name in vars(self.holder):
            delattr(self.holder, self.name)


class Edit(NamedTuple):
    place: Attribute | functions.Function
    change: Callable[[Any], Any]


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
        self.is_leaving = False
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
        self.needed.add(name)
        if name not in owners:
            Edits(name).run(apply)

    def rewrite(self, module: ModuleType | str, function: str, changes: Mapping[str, str]) -> None:
        """Change a `function` as templates.py describes. A `module` given by name may be imported later."""
        outer, _, inner = function.partition(".<locals>.")
        change = functools.partial(templates.replace, changes, inner)

        def edit(found: ModuleType) -> None:
            self.add(functions.Function(found, outer), change)

        if isinstance(module, str):
            self.once_imported(module, edit)
        else:
            edit(module)

    def set(self, holder: Any, name: str, value: object) -> None:
        """Replace the attribute `name` of a module or a class, or add it."""
        self.add(Attribute(holder, name), lambda _: value)

    def add(self, place: Attribute | functions.Function, change: Callable[[Any], Any]) -> None:
        """Make one edit: a `change` of the syntax of a function, or of the value of an attribute."""
        if earlier := edits_of(place):
            place = earlier[0].place  # it has the original
        self.made.append(Edit(place, change))
        _rebuild(place)

    def listen(self, listeners: list[Any], listener: object) -> None:
        """Keep a `listener` in one of a service's lists."""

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
            failed += [
                other for other in owners.values() if owner.name in other.needed and other not in failed
            ]
        for owner in reversed(failed):
            owner.undo()
        for owner in failed:
            if owner.on_failure:
                owner.on_failure(why)

    def undo(self) -> None:
        """Take these edits out, with the services that nobody needs any more.

        The owner stays listed until the end, so that a call which Ctrl-C cuts short can be made again.
        """
        self.is_leaving = True
        for edit in self.made:
            with contextlib.suppress(CannotApply):  # someone else has put code of their own there since
                _rebuild(edit.place)
        while self._undo_steps:
            self._undo_steps[-1]()
            self._undo_steps.pop()
        for name in sorted(self.needed):
            is_needed = any(name in owner.needed and not owner.is_leaving for owner in owners.values())
            if name in owners and not owners[name].on_failure and not is_needed:
                owners[name].undo()
        if owners.get(self.name) is self:
            del owners[self.name]


def edits_of(place: object) -> list[Edit]:
    """Return the edits that exist for a `place`, in the order in which they apply."""
    staying = [owner for _, owner in sorted(owners.items()) if not owner.is_leaving]
    return [edit for owner in staying for edit in owner.made if edit.place == place]


def _rebuild(place: Attribute | functions.Function) -> None:
    place.rebuild([edit.change for edit in edits_of(place)])


@functools.cache
def _expose(module: ModuleType) -> None:
    import torch._dynamo

    vars(hooks)[module.__name__.rpartition(".")[2]] = module
    vars(hooks)["in_dynamo"] = torch.compiler.is_dynamo_compiling
    # Otherwise dynamo would compile the guard's own functions, when compiled code happens to call them.
    for function in functions.functions_in(module):
        for code in functions.nested_code(function.__code__):
            torch._dynamo.eval_frame.skip_code(code)
