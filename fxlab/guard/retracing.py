"""Trace again when something that a compile depends on has changed under it.

The patches that notice such a change report it here. If the change keeps coming, no graph is kept. The call
then runs uncompiled and counts towards the recompile limit, as a new value would in plain torch.
"""

import threading
import weakref
from types import CodeType
from typing import Any

from torch._dynamo import convert_frame, guards
from torch._dynamo.types import GuardedCode, wrap_guarded_code

from .duplicate_compiles import never_matching
from .edits import Edits
from .rewriting import BODY, rewrite
from .warning import warn_once

ATTEMPTS = 3
RETRYING = """\
for attempt in _guard_attempts(self, frame):
    with attempt: ...
return attempt.without_a_graph(compile_id)"""

under_way: list["Attempt"] = []  # on every thread, the outermost first
# Functions that have used up their attempts once. They get one from then on, so that no thread stalls.
_restless: weakref.WeakSet[CodeType] = weakref.WeakSet()


def enable(edits: Edits) -> None:
    """Rewrite dynamo to make several attempts, unless another patch's `edits` already have."""
    if vars(convert_frame).get("_guard_attempts") is _attempts:
        return
    retrying = {BODY: RETRYING, "_compile(": "attempt.settle(...)"}
    rewrite(edits, convert_frame, "ConvertFrameAssert.__call__", retrying, _guard_attempts=_attempts)
    # Dynamo asserts that a new graph's guards pass, which they need not once something has changed.
    excused = {"self.guard_manager.check(": "... or _guard_has_changed()"}
    rewrite(edits, guards, "CheckFunctionManager.__init__", excused, _guard_has_changed=_has_changed)


def current() -> "Attempt | None":
    """Return this thread's innermost compile, if it has one."""
    mine = [attempt for attempt in under_way.copy() if attempt.thread == threading.get_ident()]
    return mine[-1] if mine else None


class _Changed(Exception):
    pass


class Attempt:
    """One try at a compile. Leaving the block with an error, after a change, leads to the next try."""

    def __init__(self, converter: Any, frame: Any, is_last: bool) -> None:
        self.thread, self.code, self.is_last = threading.get_ident(), frame.f_code, is_last
        self.changed: set[str] = set()  # in words, for the warning
        self.has_company = False  # whether another thread has lived during this try
        self.is_export = converter._export  # an export stores no graph, and cannot trace twice
        self.must_compile = converter._one_graph  # fullgraph=True

    def __enter__(self) -> None:
        under_way.append(self)
        self.has_company |= threading.active_count() > 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        under_way.remove(self)
        if self.is_export or (self.is_last and self.must_compile):
            return False
        return isinstance(error, Exception) and bool(self.changed)

    def settle(self, result: Any) -> Any:
        """Return dynamo's `result` if it can be kept."""
        if result.guarded_code is None or not self.changed or self.is_export:
            return result
        if self.is_last and self.must_compile:
            return self._for_one_call(result.guarded_code.code, result.guarded_code.compile_id)
        raise _Changed

    def without_a_graph(self, compile_id: Any) -> Any:
        """Return a result that runs the function's own code, for this one call."""
        copy = self.code.replace()
        convert_frame.orig_code_map[copy] = self.code  # dynamo looks up each cached code there
        return self._for_one_call(copy, compile_id)

    def _for_one_call(self, code: CodeType, compile_id: Any) -> Any:
        _restless.add(self.code)
        warn_once(
            f"another thread keeps changing {min(self.changed)} while {self.code.co_name} compiles, so its "
            "graph is not kept. Change it before your threads start, or pass it in as a tensor."
        )
        return wrap_guarded_code(GuardedCode(code, never_matching(), compile_id))


def _attempts(converter: Any, frame: Any) -> list[Attempt]:
    count = 1 if frame.f_code in _restless else ATTEMPTS
    return [Attempt(converter, frame, is_last=number == count) for number in range(1, count + 1)]


def _has_changed() -> bool:
    attempt = current()
    return attempt is not None and bool(attempt.changed)
