"""The two ways in which the watcher attaches a listener to torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch._dynamo.eval_frame import skip_code
from torch._dynamo.types import FrameAction, FrameExecStrategy

from ...guard.edits import CannotApply, Edits
from ...guard.import_hook import rewrite_later

unattached: list[str] = []  # the functions that a listener could not get into


def wrap(owner: Any, name: str, listener: Callable[..., Any]) -> None:
    """Calls go to listener(original, ...). The guard can still patch what is underneath."""
    if (original := getattr(owner, name, None)) is None:
        return unattached.append(f"{owner.__name__}.{name}")
    through = lambda *args, **kwargs: listener(original, *args, **kwargs)  # noqa: E731
    skip_code(through.__code__)
    hidden(listener)
    setattr(owner, name, functools.wraps(original)(through))


def insert(module: str, function: str, changes: dict[str, str], **hooks: Any) -> None:
    """Put a listener into one of torch's functions, in place, with no frame added."""

    def failed(why: Exception) -> None:
        unattached.append(f"{module}.{function}")

    for hook in hooks.values():
        hidden(hook)
    try:
        rewrite_later(Edits(failed), module, function, changes, **hooks)
    except (CannotApply, OSError) as why:
        failed(why)


def hidden(function: Any) -> None:
    """Compiled code reaches some listeners. Dynamo must compile neither them nor what they call."""
    if code := getattr(function, "__code__", None):
        never = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        sys.modules["torch._C._dynamo.eval_frame"].set_code_exec_strategy(code, never)
