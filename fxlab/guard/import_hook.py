"""Run a function as soon as a module has been imported."""

from __future__ import annotations

import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .edits import CannotApply, Edits


def after_import(name: str, action: Callable[[], object]) -> Callable[[], object]:
    """Call action() now if `name` is loaded; else as it loads. Returns a function that cancels the wait."""
    finder = _Finder(name, action)
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, finder)
    return lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None


def once_imported(edits: Edits, name: str, patch: Callable[[Edits, Any], object]) -> None:
    """For a part of torch that is slow to import, or whose import spoils CUDA for forked children."""
    is_late = name not in sys.modules

    def apply() -> None:
        try:
            patch(edits, sys.modules[name])
        except (CannotApply, AttributeError) as why:
            if not is_late:
                raise
            warnings.warn(f"fxlab.guard cannot patch {name}: {why}", RuntimeWarning, stacklevel=1)

    edits.on_undo(after_import(name, apply))


class _Finder:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        # A spec may be looked up and never loaded, so the finder stays until the module really runs.
        def execute_then_act(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            sys.meta_path.remove(self)
            self.action()

        loader.exec_module = execute_then_act
        return spec
