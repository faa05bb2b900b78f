"""What `fxlab exec` is to do in a process, and how that reaches the Pythons which the job starts."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

PLAN_VARIABLE = "FXLAB_EXEC"
HOLD_VARIABLE = "FXLAB_HOLD"  # set by `fxlab check`
BOOT = str(Path(__file__).parent / "boot")


class Plan(NamedTuple):
    guarded: bool
    record: str | None  # the first process's
    run: str  # tells this run's records from older ones
    own_rng: bool = False
    release_gil: bool = False

    def pass_on(self) -> None:
        if self.guarded or self.record:
            os.environ[PLAN_VARIABLE] = json.dumps(self)
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [BOOT, os.environ.get("PYTHONPATH")]))
