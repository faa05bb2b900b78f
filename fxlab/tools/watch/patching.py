"""The two ways in which the watcher attaches a listener to torch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.types import FrameAction, FrameExecStrategy

from ...guard.editing.edits import Attribute, Edits
from ...guard.editing.errors import CannotApply
from .record import unattached

COMPILE_WRAPPER = "torch._dynamo.eval_frame", "_TorchDynamoContext.__call__.<locals>.compile_wrapper"

_numbers = itertools.count()


def attach(what: str, apply: Callable[[Edits], object]) -> None:
    """Call apply(edits) with edits of their own, so that a listener which does not fit takes no other out."""
    edits = Edits(f"{__name__} {next(_numbers):04}", lambda why: unattached.append(what))
    try:
        edits.run(apply)
    except (CannotApply, OSError) as why:
        edits.fail(why)


def wrap(owner: Any, name: str, listener: Callable[..., Any]) -> None:
    """Calls go to listener(original, ...). The guard can still patch what is underneath."""
    change = functools.partial(wrapped, listener)
    attach(f"{owner.__name__}.{name}", lambda edits: edits.add(Attribute(owner, name), change))


def wrapped(listener: Callable[..., Any], original: Any) -> Any:
    """Return a function like the `original` whose calls go to listener(original, ...)."""
    if not callable(original):
        raise CannotApply("there is no such function")

    def through(*args: Any, **kwargs: Any) -> Any:
        return listener(original, *args, **kwargs)

    skip_code(through.__code__)
    hidden(listener)
    return functools.wraps(original)(through)


def insert(module: str, function: str, code: str, at: str = "", **hooks: Any) -> None:
    """Put a listener into one of torch's functions, in place.

    The `code` replaces what `at` finds, or else the whole body, as in guard/editing/templates.py. The `hooks`
    become globals of the `module`.
    """

    def apply(edits: Edits) -> None:
        def once_imported(found: Any) -> None:
            vars(found).update(hooks)
            edits.rewrite(found, function, {at: code} if at else code)

        edits.once_imported(module, once_imported)

    for hook in hooks.values():
        hidden(hook)
    attach(f"{module}.{function}", apply)


def hidden(function: Any) -> None:
    """Compiled code reaches some listeners. Dynamo must compile neither them nor what they call."""
    if code := getattr(getattr(function, "func", function), "__code__", None):  # a partial has a `func`
        never = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        set_code_exec_strategy(code, never)
