"""What the strategies that go for the flag have in common."""

import sys
from collections.abc import Callable
from types import ModuleType

from ..guard.editing.import_hook import AfterImport
from ..results.outcomes import Unavailable

NAME = "torch.fx._symbolic_trace"
FLAG = "_is_fx_tracing_flag"


def once_loaded(change: Callable[[ModuleType], None]) -> None:
    """Change the module now or, if torch is not imported yet, before any other code has seen it."""

    def change_if_shared() -> None:
        if FLAG not in vars(sys.modules[NAME]):
            raise Unavailable(f"this torch has no global {FLAG} to replace")
        change(sys.modules[NAME])

    change_if_shared() if NAME in sys.modules else AfterImport(NAME, change_if_shared)


def swap(stand_in: ModuleType, rebind_parent: bool) -> None:
    """`import` looks in sys.modules, but `torch.fx._symbolic_trace.x` goes through the parent package."""
    sys.modules[NAME] = stand_in
    if rebind_parent:
        vars(sys.modules["torch.fx"])["_symbolic_trace"] = stand_in
