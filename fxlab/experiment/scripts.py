"""A plain torch script that exits 0 when all is well, as an experiment."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from ..errors import FxlabError
from ..paths import shipped
from ..processes.runner import runner_for
from ..results import Result
from .races import RemedyLike, remedy_name, sendable


def cases() -> dict[str, Path]:
    return {path.stem: path for path in sorted((shipped("data") / "cases").glob("*.py"))}


def run_script(
    script: str | os.PathLike[str],
    remedy: RemedyLike = "none",
    *,
    python: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    timeout: float = 60,
    remedy_options: dict[str, Any] | None = None,
    show_prints: bool = False,
) -> Result:
    """`script` is a path, or the text of a program, such as a notebook's cell."""
    if isinstance(script, str) and (re.fullmatch(r"[^\s#]+\.py", script) or os.path.isfile(script)):
        script = Path(script).expanduser()
    path, text = (None, script) if isinstance(script, str) else (os.path.abspath(script), None)
    if path and not os.path.isfile(path):
        raise FxlabError(f"cannot open {os.fspath(script)!r}: no such file")
    runner = runner_for(python=python)
    arguments = {
        "remedy": sendable(remedy, runner),
        "path": path,
        "text": text,
        "options": remedy_options or {},
    }
    found = runner.call(
        "experiment.harness.script:perform", arguments, timeout=timeout, fresh=fresh, show_prints=show_prints
    )
    name = Path(path).stem if path else "cell"
    return Result({"script": name, "remedy": remedy_name(remedy), **found, **_read_exit(found)})


def _read_exit(found: Result) -> dict[str, Any]:
    """A failed assertion or a bare exit status is the script's own check; any other error is a crash."""
    if "exit_status" not in found:
        return {}
    printed = found.tracebacks.pop("every thread")
    last_line = printed.strip().rpartition("\n")[2]
    errors = [event for event in found.timeline if event["kind"] == "error"]
    crashes = [event for event in errors if not event["own_check"]]
    if errors:
        outcome, detail = "crash" if crashes else "wrong", "{thread}: {what}".format(**(crashes or errors)[0])
    elif found.exit_status:
        outcome, detail = "wrong", last_line or f"the script exited with status {found.exit_status}"
    elif last_line.startswith("n/a: "):
        outcome, detail = "unavailable", last_line.removeprefix("n/a: ")
    else:
        outcome, detail = "ok", "the script exited with status 0"
    return {"outcome": outcome, "detail": detail, "printed": printed}
