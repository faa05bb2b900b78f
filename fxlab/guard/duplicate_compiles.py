"""A thread that waited for a compile uses its result, where torch would compile the same graph again.

Dynamo looks in its cache before it takes its lock, and not after. Each duplicate counts towards the
recompile limit, past which new shapes silently run in eager mode.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch._dynamo.convert_frame import CatchErrorsWrapper, ConvertFrameAssert
from torch._dynamo.eval_frame import _debug_get_cache_entry_list as _cache_entries
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.types import GuardedCode, wrap_guarded_code

from .edits import Edits


class _Compiled(NamedTuple):
    original: object  # the code that was compiled
    backend: object
    guarded: Any  # has code, guard_manager, compile_id and trace_annotation


def apply(edits: Edits) -> None:
    # By thread: the compiles that ended while it waited, which may not have reached the cache yet.
    inboxes: dict[int, list[_Compiled]] = {}
    _never_matching()  # fail now, and not in the middle of a compile, if this torch cannot build one

    def listening(callback: Callable[..., Any]) -> Callable[..., Any]:
        def before_lock(*args: Any, **kwargs: Any) -> Any:
            inboxes[threading.get_ident()] = []
            try:
                return callback(*args, **kwargs)
            finally:
                inboxes.pop(threading.get_ident(), None)

        return before_lock

    def reusing(convert: Callable[..., Any]) -> Callable[..., Any]:
        def under_lock(converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
            if converter._export:
                return convert(converter, frame, *args, **kwargs)
            backend = _innermost(converter)
            cached = [_Compiled(frame.f_code, entry.backend, entry) for entry in _cache_entries(frame.f_code)]
            for original, made_by, done in inboxes.pop(threading.get_ident(), []) + cached:
                if (
                    original is frame.f_code
                    and made_by == backend
                    and done.guard_manager.check(frame.f_locals)
                ):
                    once = GuardedCode(done.code, _never_matching(), done.compile_id, done.trace_annotation)
                    return wrap_guarded_code(once)
            result = convert(converter, frame, *args, **kwargs)
            if result.guarded_code is not None:
                for inbox in list(inboxes.values()):
                    inbox.append(_Compiled(frame.f_code, backend, result.guarded_code))
            return result

        return under_lock

    edits.wrap(CatchErrorsWrapper, "__call__", listening)
    edits.wrap(ConvertFrameAssert, "__call__", reusing)


def _innermost(backend: Any) -> Any:
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


def _never_matching() -> Any:
    """Dynamo caches whatever a compile returns, so reused code comes with guards that never pass."""
    guards = GuardManagerWrapper()
    guards.root.add_lambda_guard(lambda _: False, ["fxlab.guard: reused another thread's compile"], None)
    guards.global_scope, guards.closure_vars = {"G": {}}, {}
    guards.diff_guard_root = guards.root
    # An entry tied to an object that the frame lacks does not count towards recompile_limit.
    guards.id_matched_objs = {"<reused>": weakref.ref(_Compiled)}
    return guards
