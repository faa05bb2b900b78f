"""The two ways in which the watcher gets into torch."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from torch._dynamo.eval_frame import skip_code
from torch._dynamo.types import FrameAction, FrameExecStrategy

from ..guard.edits import CannotApply, Edits
from ..guard.import_hook import after_import
from ..guard.rewriting import rewrite, trees


def wrap(owner: Any, name: str, listener: Callable[..., Any]) -> None:
    """Calls go to listener(original, ...). The guard can still patch what is underneath."""
    original = getattr(owner, name)
    through = lambda *args, **kwargs: listener(original, *args, **kwargs)  # noqa: E731
    skip_code(through.__code__)
    hidden(listener)
    setattr(owner, name, functools.wraps(original)(through))


def insert(module: str, function: str, changes: dict[str, str], **hooks: Any) -> None:
    """In place, with no frame added. Where the guard patches the same function, its fix is what stays."""

    def apply() -> None:
        with contextlib.suppress(CannotApply):
            try:
                rewrite(Edits(), sys.modules[module], function, changes, **hooks)
            finally:
                trees.clear()

    for hook in hooks.values():
        hidden(hook)
    after_import(module, apply)


def hidden(function: Any) -> None:
    """Compiled code reaches some listeners. Dynamo must compile neither them nor what they call."""
    if code := getattr(function, "__code__", None):
        never = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        sys.modules["torch._C._dynamo.eval_frame"].set_code_exec_strategy(code, never)
