"""Act on a module as soon as it has been imported.

Some parts of torch are slow to import, and importing Inductor can spoil CUDA for forked children.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class AfterImport:
    """Calls an action when a module that is not yet loaded has run."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action, self.searching = name, action, False
        sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        # Removing in place would make an import on another thread skip one of Python's own finders.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None
        loader, execute = spec.loader, spec.loader.exec_module

        # A spec may be looked up and never loaded, so the finder stays until the module really runs.
        def execute_then_act(module: Any) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if self in sys.meta_path:
                self.cancel()
                self.action()

        loader.exec_module = execute_then_act
        return spec
