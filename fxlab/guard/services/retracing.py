"""Trace again when something that a compile depends on has changed under it.

The patches that notice such a change report it here. If the change keeps coming, no graph is kept. The call
then runs uncompiled and counts towards the recompile limit, as a new value would in plain torch.

An attempt `is_beside_threads` if a thread other than the main one was alive at any moment of it, even an idle
one. That may be the compiling thread itself. Torch's own helper threads do not count.
"""

import weakref
from types import CodeType
from typing import Any

from torch._dynamo import convert_frame, guards
from torch._dynamo.types import GuardedCode, wrap_guarded_code

from ..editing.edits import Edits
from . import compiles
from .warning import warn_once

ATTEMPTS = 3
RETRYING = """\
for attempt in _guard.retracing.attempts(self, frame):
    with attempt: ...
return attempt.without_a_graph(compile_id)"""

# Functions that have used up their attempts once. They get one from then on, so that no thread stalls.
_restless: weakref.WeakSet[CodeType] = weakref.WeakSet()


def apply(edits: Edits) -> None:
    edits.needs(compiles.apply)
    settling = {"_compile(": "attempt.settle(...)"}
    edits.rewrite(convert_frame, "ConvertFrameAssert.__call__", settling, RETRYING)
    # Dynamo asserts that a new graph's guards pass, which they need not once something has changed.
    excused = {"self.guard_manager.check(": "... or _guard.retracing.has_changed()"}
    edits.rewrite(guards, "CheckFunctionManager.__init__", excused)


class _Changed(Exception):
    pass


class Attempt(compiles.Compile):
    """One try at a compile. Leaving the block with an error, after a change, leads to the next try."""

    def __init__(self, converter: Any, frame: Any, is_last: bool) -> None:
        super().__init__()
        self.code = frame.f_code
        self.is_last = is_last
        self.changed_values: set[str] = set()  # in words, for the warning
        self.is_export = converter._export  # an export stores no graph, and cannot trace twice
        self.must_compile = converter._one_graph  # fullgraph=True

    @property
    def changed(self) -> set[str]:
        return self.changed_values | ({"a process-wide setting"} if self.changed_settings else set())

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.end()  # if Ctrl-C skips this, the compile around it ends it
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
            f"something keeps changing {min(self.changed)} while {self.code.co_name} compiles, so its "
            "graph is not kept. Change it before your threads start, or pass it in as a tensor."
        )
        return wrap_guarded_code(GuardedCode(code, compiles.never_matching(), compile_id))


def attempts(converter: Any, frame: Any) -> list[Attempt]:
    count = 1 if frame.f_code in _restless else ATTEMPTS
    return [Attempt(converter, frame, is_last=number == count) for number in range(1, count + 1)]


def has_changed() -> bool:
    attempt = Attempt.mine()
    return attempt is not None and bool(attempt.changed)
