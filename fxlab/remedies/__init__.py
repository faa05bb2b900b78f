"""Things a user might try. Each is a module here that defines any of:

patch(**options)        change the process
enter_thread()          run first in every thread (dynamo's config is per thread from torch 2.12)
wrap(compiled, plain)   what to call in place of a compiled function
WARM                    "process" or "cache": compile the first shape before the threads start
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ..results.outcomes import Invalid, Outcome, summary

STRATEGIES = (
    "local-wrapper",
    "disable-check",
    "module-getattr",
    "module-replace",
    "patch-trace",
    "module-proxy",
)
WORKAROUNDS = (
    "first-call-lock",
    "warm-up",
    "warm-cache",
    "lock-every-call",
    "force-compile",
    "ignore-nested",
    "eager",
)
REMEDIES = ("none", *STRATEGIES, *WORKAROUNDS, "guard")
MOMENTS = ("before-import", "after-import", "after-wrap")


def unwrapped(compiled: Any, plain: Any) -> Any:
    return compiled


class Remedy:
    """A remedy's hooks, with its patch landing at the chosen moment."""

    def __init__(self, hooks: Any, when: str, options: dict[str, Any]) -> None:
        self._patch: Callable[..., object] = getattr(hooks, "patch", lambda: None)
        self.enter_thread: Callable[[], None] = getattr(hooks, "enter_thread", lambda: None)
        self.wrap: Callable[[Any, Any], Any] = getattr(hooks, "wrap", unwrapped)
        self.warm: str | None = getattr(hooks, "WARM", None)
        self._when, self._options, self.applied = when, options, False

    def reach(self, moment: str) -> None:
        if moment != self._when or self.applied:
            return
        self.applied = True
        try:
            self._patch(**self._options)
        except Outcome:
            raise
        except (Exception, SystemExit) as error:
            raise Invalid(f"the remedy did not take: {summary(error)}") from error


def load(remedy: str | bytes, when: str, options: dict[str, Any]) -> Remedy:
    """By id, from the path of a file that has an install(), or from a pickled function."""
    if remedy in REMEDIES:
        return Remedy(importlib.import_module(f"{__name__}.{remedy}".replace("-", "_")), when, options)
    # The user's code may import torch, so it is loaded only when its moment has come.
    return Remedy(SimpleNamespace(patch=lambda **given: _users_function(remedy)(**given)), when, options)


def _users_function(remedy: str | bytes) -> Callable[..., object]:
    if isinstance(remedy, bytes):
        from ..processes.pickling import receive  # only a function needs cloudpickle

        return receive(remedy)
    sys.path.append(os.path.dirname(remedy))  # it may import the files beside it
    spec: Any = importlib.util.spec_from_file_location("remedy_file", remedy)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.install
