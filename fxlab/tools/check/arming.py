"""Carry out a plan in this process."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...guard.import_hook import AfterImport
from .plan import HOLD_VARIABLE, Plan

if TYPE_CHECKING:
    from .watcher import Watcher


def watch(plan: Plan, command: list[str], is_child: bool) -> Watcher | None:
    if plan.record is None:
        return None
    from .watcher import Watcher

    return Watcher(plan, command, is_child)


def patch_torch(plan: Plan, watcher: Watcher | None) -> None:
    if plan.guarded:
        from ... import guard

        guard.install(own_rng=plan.own_rng, release_gil=plan.release_gil)
    if watcher:
        from .probes import attach

        attach(watcher, holding=HOLD_VARIABLE in os.environ)


def once_torch_is_imported(action: Callable[[], object]) -> None:
    """The action imports more of torch, so it must not hold up a thread that is doing the same."""

    def act_without_the_import_lock() -> None:
        bootstrap: Any = importlib._bootstrap  # Python has no public hook for after an import
        lock = bootstrap._get_module_lock("torch")
        if is_held := lock.owner == threading.get_ident():
            lock.release()
        try:
            action()
        except RuntimeError as error:
            if not threading._SHUTTING_DOWN:  # type: ignore[attr-defined]
                raise
            # Dynamo cannot be imported once the main thread has returned, but eager torch still works.
            print(f"fxlab: this process runs unguarded and unwatched: {error}", file=sys.stderr)
        finally:
            if is_held:
                lock.acquire()

    if "torch" in sys.modules:
        action()
    else:
        AfterImport("torch", act_without_the_import_lock)


def join_as_child() -> None:
    """A child that never imports torch is left alone, and so is one that is itself an fxlab command."""
    plan, command = Plan.inherited(), sys.orig_argv[1:]
    if plan and not any(
        os.path.basename(word) == "fxlab" or word.startswith("fxlab.") for word in command[:3]
    ):
        once_torch_is_imported(lambda: patch_torch(plan, watch(plan, command, is_child=True)))
