"""What `fxlab exec` is to do in a process, and how that reaches the Pythons which the job starts."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

PLAN_VARIABLE = "FXLAB_EXEC"
HOLD_VARIABLE = "FXLAB_HOLD"  # set by `fxlab check`, to a value that marks the run's processes
BOOT = str(Path(__file__).parent.parent / "exec" / "boot")


class Plan(NamedTuple):
    guarded: bool
    record: str | None  # the first process's
    run: str  # tells this run's records from older ones
    options: dict[str, Any]  # for the guard's install()
    unguarded_mark: str | None = None  # a file, which the first process to get the guard deletes

    @classmethod
    def inherited(cls) -> Plan | None:
        return cls(*json.loads(os.environ[PLAN_VARIABLE])) if PLAN_VARIABLE in os.environ else None

    def within(self, outer: Plan) -> Plan:
        """This plan, in a job that is already running under `outer`."""
        return outer._replace(guarded=self.guarded or outer.guarded, options=outer.options | self.options)

    def pass_on(self) -> None:
        if self.guarded or self.record:
            os.environ[PLAN_VARIABLE] = json.dumps(self)
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [BOOT, os.environ.get("PYTHONPATH")]))
