"""A trace's patches on nn.Module affect only the threads that take part in that trace."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch.fx import Proxy, _symbolic_trace

from .edits import Edits, hidden_from_dynamo


def apply(edits: Edits) -> None:
    def scoped(patch_method: Callable[..., None]) -> Callable[..., None]:
        def patch_for_this_thread(
            patcher: Any, cls: type, name: str, new_fn: Any, *args: Any, **kw: Any
        ) -> None:
            trace = vars(patcher).setdefault("_participants", threading.local())
            trace.joined = True
            patch_method(patcher, cls, name, _dispatcher(trace, new_fn, getattr(cls, name)), *args, **kw)

        return patch_for_this_thread

    hidden_from_dynamo(_holds_proxy)
    edits.wrap(_symbolic_trace._Patcher, "patch_method", scoped)


def _dispatcher(trace: threading.local, traced: Any, plain: Any) -> Callable[..., Any]:
    @functools.wraps(traced)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if getattr(trace, "joined", False):
            return traced(*args, **kwargs)
        if not _holds_proxy((args, kwargs)):
            return plain(*args, **kwargs)
        # Only the traced code can hand a thread a Proxy, as nn.DataParallel does.
        trace.joined = True
        try:
            return traced(*args, **kwargs)
        finally:
            trace.joined = False

    return hidden_from_dynamo(dispatch)


def _holds_proxy(value: object) -> bool:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Proxy):
            return True
        if isinstance(item, (tuple, list, dict)) and id(item) not in seen:
            seen.add(id(item))
            pending.extend(item.values() if isinstance(item, dict) else item)
    return False
