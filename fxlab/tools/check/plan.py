"""What `fxlab exec` is to do in a process, and how that reaches the Pythons which the job starts."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

PLAN_VARIABLE = "FXLAB_EXEC"
HOLD_VARIABLE = "FXLAB_HOLD"  # set by `fxlab check`, to a value that marks the run's processes
BOOT = str(Path(__file__).parent / "boot")


class Plan(NamedTuple):
    guarded: bool
    record: str | None  # the first process's
    run: str  # tells this run's records from older ones
    own_rng: bool = False
    release_gil: bool = False

    @classmethod
    def inherited(cls) -> Plan | None:
        return cls(*json.loads(os.environ[PLAN_VARIABLE])) if PLAN_VARIABLE in os.environ else None

    def within(self, outer: Plan) -> Plan:
        """This plan, in a job that is already running under `outer`."""
        options = self.own_rng or outer.own_rng, self.release_gil or outer.release_gil
        return Plan(self.guarded or outer.guarded, outer.record, outer.run, *options)

    def pass_on(self) -> None:
        if self.guarded or self.record:
            os.environ[PLAN_VARIABLE] = json.dumps(self)
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [BOOT, os.environ.get("PYTHONPATH")]))
