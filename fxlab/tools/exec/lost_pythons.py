"""Notice a Python of the job that fxlab cannot reach, and that therefore has no guard."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from ...processes.usage import family
from ...results.privacy import without_escape_codes
from ...results.showing import say
from ..watch.plan import BOOT, PLAN_VARIABLE, unreached

HOW_IT_IS_LOST = (
    "fxlab reaches a Python 3.11 or later through PYTHONPATH, when it imports torch. In a launch script, "
    "write `PYTHONPATH=$PWD:$PYTHONPATH`, and start Python without -E, -I or -S."
)
INDUCTORS_HELPERS = re.compile(r"torch[/.]_inductor[/.]|cdll\.LoadLibrary")  # they run no code of the job's

_judged: set[int] = set()


def _found(command: str) -> None:
    if command[:200] not in unreached and not INDUCTORS_HELPERS.search(command):
        unreached.append(command[:200])
        say(f"this Python runs without the guard: {without_escape_codes(unreached[-1])}. {HOW_IT_IS_LOST}")


@functools.cache  # which also keeps the mark alive
def mark_as_reached() -> mmap.mmap:
    """Mark this process for look_below(), and hear of each Python that it starts out of our reach.

    The mark is this file, mapped into memory. Like the guard, it survives a fork and is lost in an exec.
    """
    start = subprocess.Popen._execute_child  # type: ignore[attr-defined]

    def start_child(child: Any, command: Any, *options: Any) -> None:
        text = " ".join(map(str, command)) if isinstance(command, list | tuple) else str(command)
        variables = os.environ if options[5] is None else options[5]
        python = re.match(r"\S*python[\d.]*( (-\w+ )*-\w*[EIS])?(?!\S)", text)
        is_reached = PLAN_VARIABLE in variables and BOOT in str(variables.get("PYTHONPATH"))
        if python and (python[1] or not is_reached):
            _found(text)
        start(child, command, *options)

    subprocess.Popen._execute_child = start_child  # type: ignore[attr-defined]
    with open(__file__, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def look_below(pid: int) -> None:
    """On Linux, find the processes under `pid` that have loaded torch, and lack the mark."""
    for child in family(pid).keys() - _judged:
        with contextlib.suppress(OSError):
            mapped = Path(f"/proc/{child}/maps").read_bytes()
            if b"libtorch_python" in mapped:
                _judged.add(child)
                command = os.fsdecode(Path(f"/proc/{child}/cmdline").read_bytes()).replace("\0", " ").strip()
                if command and b"lost_pythons.py" not in mapped:
                    _found(command)
