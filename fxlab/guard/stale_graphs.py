"""A graph is kept only if dynamo's guards for it were built from the values that it was traced with.

Torch: dynamo traces, runs the backend, and only then builds its guards, from the values as they are by then.
Fails: another thread calls model.eval() meanwhile. The training graph is stored as the one for eval mode,
    so dropout stays on for good. Any flag, number, function, submodule or container does the same.
Change: note each value as it is traced, and compare it when its guard is built. If one differs, and another
    thread has lived during the compile, trace again.
Assumes: dynamo has a guard for the value. One that it never checks, such as a new hook, is not seen.
"""

import threading

import torch
from torch._dynamo import guards

from . import retracing, traced_values
from .edits import Edits
from .rewriting import BODY, rewrite

STARTING = """\
if not _guard_in_dynamo():
    for attempt in _guard_attempts[:]:
        attempt.has_company = True
..."""


def apply(edits: Edits) -> None:
    retracing.enable(edits)
    traced_values.listen(edits, _trace_again)
    # Some guards hold facts from the trace, such as a tensor's shape. They fail at once if those changed.
    failing = {"self.guard_manager.check(": "... or _guard_trace_again('a value')"}
    rewrite(edits, guards, "CheckFunctionManager.__init__", failing, _guard_trace_again=_trace_again)
    # A thread may start, make its change and end, all within one compile.
    hooks = {"_guard_attempts": retracing.under_way, "_guard_in_dynamo": torch.compiler.is_dynamo_compiling}
    rewrite(edits, threading, "Thread.start", {BODY: STARTING}, **hooks)


def _trace_again(what: str) -> None:
    """In a program with one thread the change is the compile's own doing, and torch's result stands."""
    attempt = retracing.current()
    if attempt and attempt.has_company:
        attempt.changed.add(what)
