"""Find the line of the user's code that a thread is running."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Sequence
from traceback import FrameSummary, StackSummary
from types import FrameType

from ...paths import PACKAGE

TORCH = f"{os.sep}torch{os.sep}"
LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib/python3\.\d+/")
# By name, because the package is also reached through links.
OURS = tuple(f"/fxlab/{path.name}" for path in PACKAGE.iterdir() if path.name != "data")
# Where a file of a copy of the guard has a neighbour with a name of ours: now, and in release 0.4.
GUARDS_FILES = ("../editing/import_hook.py", "editing/import_hook.py", "turn_lock.py")


class _Task(threading.local):
    submitted_at: str | None = None  # while this thread runs a pool's task


task = _Task()


def own_stack(top: FrameType | None = None) -> list[FrameSummary]:
    """This thread's frames, or those up to `top`: outermost first, without fxlab's and its `with` blocks'."""
    stack = StackSummary.extract(traceback.walk_stack(top or sys._getframe()), lookup_lines=False)
    return [f for f in stack[::-1] if not (is_fxlabs(f.filename) or f.filename == contextlib.__file__)]


def own_line(below: Sequence[FrameSummary] = ()) -> str | None:
    """This thread's line of the user's code. `below` are the frames of an error that has come up to here.

    A pool that is handed a compiled function runs no such line, so name where that was done, or the function.
    """
    callers = traceback.walk_stack(sys._getframe())
    compiled = (frame.f_locals.get("fn") for frame, _ in callers if frame.f_code.co_name == "compile_wrapper")
    codes = (getattr(getattr(function, "forward", function), "__code__", None) for function in compiled)
    definitions = (
        FrameSummary(code.co_filename, code.co_firstlineno, code.co_name) for code in codes if code
    )
    return users_line([*own_stack(), *below]) or task.submitted_at or users_line([*definitions])


def users_line(stack: Sequence[FrameSummary]) -> str | None:
    """The innermost line outside libraries; or else, outside torch and Python's own."""
    stack = [frame for frame in stack if not is_fxlabs(frame.filename)]
    own = [frame for frame in stack if not LIBRARY.search(frame.filename)]
    installed = [frame for frame in stack if "-packages/" in frame.filename and TORCH not in frame.filename]
    for frame in (own or installed)[-1:]:
        folder, name = os.path.split(frame.filename)
        code = linecache.getline(frame.filename, frame.lineno or 0).strip()
        return f"{name if folder == os.getcwd() else frame.filename}:{frame.lineno}: {code}"
    return None


@functools.cache
def is_fxlabs(path: str) -> bool:
    is_in_a_copy_of_the_guard = any(
        os.path.exists(f"{os.path.dirname(path)}/{name}") for name in GUARDS_FILES
    )
    return is_in_a_copy_of_the_guard or any(part in path for part in OURS)
