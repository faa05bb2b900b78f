"""What `fxlab exec` is to do in a process, and how that reaches the Pythons which the job starts."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..guard.import_hook import after_import

if TYPE_CHECKING:
    from .watcher import Watcher

PLAN_VARIABLE = "FXLAB_EXEC"
HOLD_VARIABLE = "FXLAB_HOLD"  # set by `fxlab check`
BOOT = str(Path(__file__).parent / "boot")


class Plan(NamedTuple):
    guarded: bool
    record: str | None  # the first process's
    run: str  # tells this run's records from older ones

    def pass_on(self) -> None:
        if self.guarded or self.record:
            os.environ[PLAN_VARIABLE] = json.dumps(self)
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [BOOT, os.environ.get("PYTHONPATH")]))

    def watch(self, command: list[str], is_child: bool) -> Watcher | None:
        if self.record is None:
            return None
        from .watcher import Watcher

        return Watcher(self, command, is_child)

    def patch_torch(self, watcher: Watcher | None) -> None:
        if self.guarded:
            from .. import guard

            guard.install()
        if watcher:
            from .probes import attach

            attach(watcher, holding=HOLD_VARIABLE in os.environ)


def join_as_child() -> None:
    """A child that never imports torch is left alone, and so is one that is itself an fxlab command."""
    plan, command = Plan(*json.loads(os.environ[PLAN_VARIABLE])), sys.orig_argv[1:]
    if not any(os.path.basename(word) == "fxlab" or word.startswith("fxlab.") for word in command[:3]):
        after_import("torch", lambda: plan.patch_torch(plan.watch(command, is_child=True)))
