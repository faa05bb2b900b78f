"""Follow a notebook's cells, to show each message once and to keep what an interrupted cell had finished."""

import sys
from collections.abc import Callable
from typing import Any

from IPython import get_ipython

from ..pages.notes import note
from ..results import Result
from .progress import Progress

_this_cell: list[Result] = []
_keepers: list[Callable[[list[Result]], None]] = []


def follow(keep: Callable[[list[Result]], None]) -> None:
    """Show progress in slow cells, and after an interrupt hand what had finished to `keep`."""
    if not _keepers and (shell := get_ipython()):
        Progress(shell)
        shell.events.register("post_run_cell", _ended)
    _keepers[:] = [keep]


def _ended(cell: Any) -> None:
    if cell and isinstance(cell.error_in_exec, KeyboardInterrupt):
        _keepers[0](_this_cell)
        note(f"Interrupted. `lab.finished` has the {len(_this_cell)} experiments that had ended.", False)
    _this_cell.clear()


def add(result: Result) -> None:
    """Note a finished `result`, and show what the reader's own remedy printed or raised, if that is new."""
    printed = result.get("printed") if "hazard" in result else None
    if printed and printed not in (earlier.get("printed") for earlier in _this_cell):
        print(printed, end="")
    if result.get("remedy_raised") and result.detail not in (earlier.detail for earlier in _this_cell):
        note(f"The remedy `{result.remedy}` raised an error of its own, so it was not tested:", ok=False)
        print(*result.tracebacks.values(), sep="\n", file=sys.stderr)
    _this_cell.append(result)
