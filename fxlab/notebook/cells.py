"""Follow a notebook's cells, to show each message once and to keep what an interrupted cell had finished."""

import functools
import sys
from typing import Any

from IPython import get_ipython

from ..pages.notes import note
from ..results import Result
from .progress import Progress

_this_cell: list[Result] = []
labs: list[Any] = []  # the notebook's lab, once it is whole


@functools.cache  # a set-up cell may be run again
def follow() -> None:
    """Show progress in slow cells, and after an interrupt leave what had finished in `lab.finished`."""
    if shell := get_ipython():
        Progress(shell)
        shell.events.register("post_run_cell", _ended)


def _ended(cell: Any) -> None:
    if labs and cell and isinstance(cell.error_in_exec, KeyboardInterrupt):
        labs[-1].finished = labs[-1].gather(_this_cell)
        note(f"Interrupted. `lab.finished` has the {len(_this_cell)} experiments that had ended.", False)
    _this_cell.clear()


def _failure(result: Result) -> tuple[object, object]:
    return result.get("remedy"), result.get("detail")


def add(result: Result) -> None:
    """Note a finished `result`. If the reader's own remedy raised or hung in a new way, show where."""
    hung = result.get("outcome") == "hang" and "hazard" in result and "printed" in result
    if (hung or result.get("remedy_raised")) and _failure(result) not in map(_failure, _this_cell):
        what = f"hung in `{result.hazard}`" if hung else "raised an error of its own, so it was not tested"
        note(f"The remedy `{result.remedy}` {what}:", ok=False)
        print(*result.tracebacks.values(), sep="\n", file=sys.stderr)
    _this_cell.append(result)
