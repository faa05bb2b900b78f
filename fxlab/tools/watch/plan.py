"""What `fxlab exec` is to do in a process, and how that reaches the Pythons which the job starts."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import FxlabError, file_errors

PLAN_VARIABLE = "FXLAB_EXEC"
HOLD_VARIABLE = "FXLAB_HOLD"  # set by `fxlab check`, to a folder's path, which marks the run's processes
BOOT = str(Path(__file__).parent.parent / "exec" / "boot")

unreached: list[str] = []  # the commands of the Pythons that the plan could not reach


class Plan(NamedTuple):
    guarded: bool = False
    record: str | None = None  # the first process's
    run: str = ""  # tells this run's records from older ones
    options: dict[str, Any] = {}  # noqa: RUF012 - never changed; for the guard's install()
    unguarded_mark: str | None = None  # a file, which the first process to get the guard deletes

    @classmethod
    def inherited(cls) -> Plan:
        """Return the plan of the `fxlab exec` that this process runs under, or else one to do nothing."""
        return cls(*json.loads(os.environ.get(PLAN_VARIABLE, "[]")))

    def pass_on(self) -> None:
        if self.guarded or self.record:
            os.environ[PLAN_VARIABLE] = json.dumps(self)
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [BOOT, os.environ.get("PYTHONPATH")]))


def own_file(wanted: Path) -> str:
    """This process's own record. Only an empty file or an earlier record may be written over."""
    path = wanted.absolute()
    rank = os.environ.get("RANK", "")
    if rank.isdigit() and os.environ.get("WORLD_SIZE", "1") != "1":  # torchrun gives all ranks one command
        path = path.parent / f"{path.stem}.rank{rank}{path.suffix}"
    with file_errors(f"cannot use {path} for the record"):
        if path.exists() and not (path.is_file() and _is_empty_or_a_record(path)):
            raise FxlabError(f"--record would overwrite {path}, which is not a watch record; name a new file")
    return str(path)


def _is_empty_or_a_record(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(40)
    return not head or (head.startswith(b'{"format": ') and b'"kind": "watch"' in head)
