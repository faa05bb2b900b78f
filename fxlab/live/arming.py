"""Carry out a plan in this process."""

from __future__ import annotations

import json
import os
import sys
from typing import TYPE_CHECKING

from ..guard.import_hook import after_import
from .plan import HOLD_VARIABLE, PLAN_VARIABLE, Plan

if TYPE_CHECKING:
    from .watcher import Watcher


def watch(plan: Plan, command: list[str], is_child: bool) -> Watcher | None:
    if plan.record is None:
        return None
    from .watcher import Watcher

    return Watcher(plan, command, is_child)


def patch_torch(plan: Plan, watcher: Watcher | None) -> None:
    if plan.guarded:
        from .. import guard

        guard.install()
    if watcher:
        from .probes import attach

        attach(watcher, holding=HOLD_VARIABLE in os.environ)


def join_as_child() -> None:
    """A child that never imports torch is left alone, and so is one that is itself an fxlab command."""
    plan, command = Plan(*json.loads(os.environ[PLAN_VARIABLE])), sys.orig_argv[1:]
    if not any(os.path.basename(word) == "fxlab" or word.startswith("fxlab.") for word in command[:3]):
        after_import("torch", lambda: patch_torch(plan, watch(plan, command, is_child=True)))
